"""Two processes over loopback, with two CPU devices each."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from forest_jax import Engine, InputError, SamplingParams, load_model
from forest_jax.config.sections import MeshConfig
from forest_jax.distributed.mesh import join_hosts
from tests.random_models import CONFIGS, write_model
from tests.tiny import random_prompts, token_ids

PROMPTS = random_prompts(4, vocab=99)
ENGINE = {"page_size": 4, "prefill_chunk": 16}
# Runs `decode` once for each list of arguments, so that the hosts meet only once.
HOST = """
import faulthandler, json, sys
import numpy as np
from forest_jax.cli.main import main
from forest_jax.engine.budget.cost_model import CostModel, Rates
faulthandler.dump_traceback_later(400, exit=True)  # hosts that fall out of step hang

# Left to itself, the first host would verify all that it can, and the second would never draft.
price = 1e3 * int(sys.argv[2]) + 1e-9
CostModel.rates = lambda self, bucket, *_: Rates(1 + price * np.arange(1 + bucket[1] - bucket[0]), price, 0)
print(json.dumps([main(arguments) for arguments in json.loads(sys.argv[1])]))
"""


def has_loopback():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as client:
        return client.connect_ex(server.getsockname()) == 0


def run_two_hosts(start):
    """The standard output and error of the processes that `start` makes for hosts 0 and 1."""
    hosts = [start(0), start(1)]
    try:
        return [host.communicate(timeout=600) for host in hosts]
    finally:
        for host in hosts:
            host.kill()


@pytest.mark.parametrize(("name", "data", "tensor"), [("dense", 2, 2), ("moe", 1, 4), ("hybrid", 1, 4)])
@pytest.mark.exhaustive("moe*", "hybrid*")
def test_two_hosts_give_the_tokens_of_one_device(tmp_path, name, data, tensor):
    """The hosts split the data axis, or the tensor axis."""
    if not has_loopback():
        pytest.skip("this process has no loopback")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    folder = write_model(tmp_path / name, CONFIGS[name])
    lines = [
        json.dumps({"prompt_token_ids": prompt, "temperature": i % 2, "seed": i}) for i, prompt in enumerate(PROMPTS)
    ]
    (tmp_path / "prompts.jsonl").write_text("\n".join(lines))
    config = {"engine": ENGINE, "sampling": {"max_tokens": 16}, "mesh": {"hosts": 2, "coordinator": address}}
    (tmp_path / "config.yaml").write_text(
        json.dumps(config | {"forest": {"budget": 15}, "drafter": {"kind": "retrieval", "depth": 3}})
    )

    def command(host, *more):
        files = {"config": "config.yaml", "prompts": "prompts.jsonl", "output": f"{name}-{host}.jsonl"}
        keys = {"mesh.host": host, "mesh.data": data, "mesh.tensor": tensor, "engine.max_concurrency": data}
        flags = [f"--{flag}={tmp_path / file}" for flag, file in files.items()]
        return ["decode", *flags, f"target.model={folder}", *(f"{k}={v}" for k, v in keys.items()), *more]

    def start(host):
        other = write_model(tmp_path / f"other-{host}", CONFIGS[name], noise=0.01 * host)
        differences = [
            [f"sampling.max_tokens={4 + host}"],
            [f"--trace={tmp_path / 'trace.html'}"] * host,  # would warm up other programs
            [f"target.model={other}"],
            ["drafter.kind=lm", f"drafter.model={other}"] * host,
        ]
        automatic = ["forest.budget=auto", "drafter.width=2", "drafter.children=2", "drafter.calibrate=false"]
        commands = [command(host, *more) for more in (automatic * (name == "dense"), *differences)]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": Path(__file__).parents[2]}
        environment = os.environ | {
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": "2",
            "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
            "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        return subprocess.Popen(
            [sys.executable, "-c", HOST, json.dumps(commands), str(host)], env=environment, **options
        )

    for output, errors in run_two_hosts(start):
        assert output.splitlines()[-1:] == ["[0, 2, 2, 2, 2]"], errors
        assert "the hosts differ in their prompts or sampling settings" in errors
        assert "the hosts differ in their weights" in errors
        assert "the hosts are not at the same step" in errors
    assert not list(tmp_path.glob("cache/*")), "a second start would load programs whose collectives are unordered"

    params = [SamplingParams(temperature=i % 2, seed=i, max_tokens=16) for i in range(len(PROMPTS))]
    expected = token_ids(Engine(load_model(folder), {"engine": ENGINE}).generate(PROMPTS, params))
    for host in (0, 1):
        written = (tmp_path / f"{name}-{host}.jsonl").read_text().splitlines()
        assert [json.loads(line)["token_ids"] for line in written] == expected
        assert name != "dense" or sum(json.loads(line)["rounds"] for line in written) < 16 * len(PROMPTS)


def test_the_hosts_programs_do_not_depend_on_who_traced_them(monkeypatch):
    def lowered():
        return jax.jit(lambda value: value + 1).lower(1).as_text(debug_info=True)

    def lowered_by_another_caller():
        return lowered()

    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    limit = jax.config.jax_traceback_in_locations_limit
    try:
        jax.config.update("jax_traceback_in_locations_limit", 10)
        assert lowered() != lowered_by_another_caller()
        join_hosts(MeshConfig(tensor=2, hosts=2))
        assert lowered() == lowered_by_another_caller()
    finally:
        jax.config.update("jax_traceback_in_locations_limit", limit)


def test_without_a_coordinator_jax_is_left_to_find_the_cluster(monkeypatch):
    def no_cluster():
        raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(jax.distributed, "initialize", no_cluster)
    with pytest.raises(InputError, match=r"outside a cluster, set mesh\.coordinator and mesh\.host"):
        Engine.from_config({"target": {"model": "unread"}, "mesh": {"tensor": 8, "hosts": 2}})
