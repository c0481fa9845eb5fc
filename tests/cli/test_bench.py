import errno
import http.server
import io
import json
import os
import sys
import threading
from pathlib import Path

import pytest

from forest_jax.benchmark.categories import group_by_category
from forest_jax.benchmark.comparison import Workload, poisson_arrivals, summarize
from forest_jax.benchmark.harness import Span, Trial, loops
from forest_jax.cli import bench
from forest_jax.cli.bench_display import print_tables
from forest_jax.cli.main import main
from forest_jax.config.files import load_config
from tests.tiny import random_prompts, write_checkpoint


@pytest.fixture
def arguments(tmp_path, tiny, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = {"target": {"model": tiny}, "drafter": {"kind": "retrieval", "depth": 3}, "sampling": {"max_tokens": 40}}
    config["forest"] = {"budget": 15}
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    (tmp_path / "$a$.jsonl").write_text("".join(json.dumps({"prompt_token_ids": p}) + "\n" for p in random_prompts(4)))
    return ["bench", "--config", "run.yaml", "--prompts", "$a$.jsonl"]


@pytest.mark.warmed_up
def test_all_arms(arguments, tmp_path, capsys):
    assert main([*arguments, "--concurrency", "1,2", "--repeats", "2", "--nodes-per-request", "3"]) == 0
    rows = json.loads((tmp_path / "bench.json").read_text())["results"]
    arms = ["plain", "chain", "tree", "forest"]
    assert [(r["concurrency"], r["budget"], r["arm"]) for r in rows] == [
        (c, 3 * c, arm) for c in (1, 2) for arm in arms
    ]
    for row in rows:
        speculates = row["arm"] != "plain"
        assert (row["tokens_per_round"] > 1) == ("draft" in row["stage_milliseconds"]) == speculates
        assert (len(row["runs"]), row["same_as_plain"], row["compiles_after_warmup"]) == (2, 1, 0)
        assert speculates or row["ratio_to_plain"] == 1
    assert rows[2]["tokens_per_round"] == rows[3]["tokens_per_round"]  # one request has nobody to share with
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")
    assert "ratio to plain" in capsys.readouterr().out


def test_without_matplotlib_there_is_no_picture_and_one_cannot_be_asked_for(arguments, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    arguments = [*arguments, "--arms=plain", "--concurrency=1", "--repeats=1"]
    assert main([*arguments, "--plot=speed.svg"]) == 2
    assert "--plot needs matplotlib" in capsys.readouterr().err
    assert not (tmp_path / "bench.json").exists()

    assert main(arguments) == 0
    assert "extra [plot]" in capsys.readouterr().err
    assert [path.name for path in tmp_path.glob("bench.*")] == ["bench.json"]


def test_other_configs_as_arms(arguments, tmp_path):
    (tmp_path / "deep.yaml").write_text("drafter: {kind: retrieval, depth: 3}\nforest: {budget: 3}")
    (tmp_path / "idle.yaml").write_text("drafter: {kind: retrieval, depth: 3}\nforest: {budget: 3, threshold: 1}")
    assert main([*arguments, "--with=deep.yaml,idle.yaml", "--repeats=1", "sampling.frequency_penalty=-9"]) == 0
    report = json.loads((tmp_path / "bench.json").read_text())
    plain, deep, idle = report["results"]
    assert [row["arm"] for row in report["results"]] == ["plain", "deep.yaml", "idle.yaml"]
    assert deep["tokens_per_round"] > 2 > idle["tokens_per_round"] == plain["tokens_per_round"]
    assert (deep["budget"], deep["looping_answers"], deep["tokens_per_round_without_loops"]) == (3, 4, None)
    assert load_config(report["config"]) == load_config("run.yaml", ["sampling.frequency_penalty=-9"])
    assert report["with"]["idle.yaml"]["forest"]["threshold"] == 1


class Parrot(http.server.BaseHTTPRequestHandler):
    """Answers every prompt with three tokens, and says that those were four."""

    bodies = []  # noqa: RUF012

    def do_GET(self):
        self.reply(json.dumps({"data": [{"id": "parrot"}]} if self.path == "/v1/models" else {}))

    def do_POST(self):
        self.bodies.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
        chunks = [{"choices": [{"text": "a"}]}] * 3 + [{"choices": [], "usage": {"completion_tokens": 4}}]
        self.reply("".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n")

    def reply(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())


def test_peers_and_poisson_arrivals(arguments, tmp_path, capsys):
    pytest.importorskip("transformers")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Parrot) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        Parrot.bodies.clear()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        flags = ["--arms=plain", "--budgets=3", "--concurrency=2", "--repeats=1", "--rate=50", "--peer=transformers"]
        statuses = [main([*arguments, *flags, "--peer", base]) for base in (url, url[:-3])]
        server.shutdown()
    assert statuses == [0, 2]
    assert "should end in /v1" in capsys.readouterr().err
    rows = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert [(row["arm"], row["same_as_plain"]) for row in rows] == [
        ("plain", 1),
        ("budget 3", 1),
        (url, 0),
        ("transformers", 1),
    ]
    for row in rows:
        for key in ("first_token_milliseconds", "per_token_milliseconds"):
            assert 0 < row[key]["median"] <= row[key]["p99"]
    assert rows[2]["tokens_per_second"] < 4 * 4 / poisson_arrivals(50, 4)[-1]  # no request is sent before its time
    assert [path for path, _ in Parrot.bodies] == ["/v1/chat/completions"] * 2 + ["/v1/completions"] * 4
    assert {"model": "parrot", "temperature": 0, "max_tokens": 40}.items() <= Parrot.bodies[-1][1].items()


QUESTIONS = [
    {"question_id": 81, "category": "writing", "turns": ["a", "bb"]},
    {"question_id": 111, "category": "math", "turns": ["c", "d", "e"], "reference": ["1", "2"]},
    {"question_id": 321, "category": "qa", "turns": ["ffff"]},
]


def test_conversations_by_category(arguments, tmp_path, capsys):
    (tmp_path / "question.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    common = ["--config=run.yaml", "--prompts=question.jsonl", "sampling.max_tokens=6", "sampling.frequency_penalty=-9"]
    assert main(["decode", *common, "--output=out.jsonl"]) == 0
    decoded = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Parrot) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        Parrot.bodies.clear()
        peer = f"--peer=http://127.0.0.1:{server.server_port}/v1"
        status = main(["bench", *common, "--arms=plain,forest", "--repeats=1", peer])
        server.shutdown()
    assert status == 0
    _, forest, parrot = json.loads((tmp_path / "bench.json").read_text())["results"]
    for name, turns in {"mt_bench": decoded[0]["turns"] + decoded[1]["turns"], "qa": decoded[2:]}.items():
        assert forest["categories"][name]["tokens_per_round"] == 6 * len(turns) / sum(turn["rounds"] for turn in turns)
    assert [each["prompts"] for each in (*parrot["categories"].values(), parrot["overall"])] == [2, 1, 3]
    assert forest["same_as_plain"] == 1 < forest["overall"]["tokens_per_round"]
    assert [message["content"] for message in Parrot.bodies[-2][1]["messages"]] == ["c", "aaa", "d", "aaa", "e"]
    printed = capsys.readouterr().out
    assert "mt_bench (2)" in printed
    assert "One repeat shows no spread" in printed


@pytest.mark.exhaustive
def test_transformers_holds_the_same_conversations(arguments, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "$a$.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    flags = ["--arms=plain", "--repeats=1", "--concurrency=2", "--peer=transformers", "sampling.max_tokens=4"]
    assert main([*arguments, *flags]) == 0
    assert json.loads((tmp_path / "bench.json").read_text())["results"][1]["same_as_plain"] == 1


def test_a_turn_that_does_not_fit_ends_the_run_unless_only_first_turns_are_timed(arguments, tmp_path, capsys):
    (tmp_path / "$a$.jsonl").write_text('"a"\n' + json.dumps({"turns": ["a", "b" * 99]}))
    assert main([*arguments, "--arms=plain", "--repeats=1", "--first-turns"]) == 0
    assert main([*arguments, "--arms=plain", "--repeats=1"]) == 2
    assert "prompt 1 failed" in capsys.readouterr().err


def test_which_categories_are_one_task():
    later = [("b",), ("b",), ()]
    assert group_by_category(["math", "stem", "rag"], later) == {"mt_bench": [0, 1], "rag": [2]}
    assert group_by_category(["math", "stem", "mine"], later) == {"math": [0], "stem": [1], "mine": [2]}
    assert group_by_category(["math", "qa", "math"], [()] * 3) == {"math": [0, 2], "qa": [1]}
    assert group_by_category([None, 3, ["a"]], later) == {"(none)": [0], "3": [1], '["a"]': [2]}
    assert group_by_category([None] * 3, later) == {}


def test_the_figures_of_given_times_and_their_spread():
    def trial(slowness):
        """A conversation of 30 tokens in 3 s, and one of 30 in 1 s."""
        spans = [(0, 1, 10), (1, 3, 20), (3, 4, 30)]
        return Trial([], 4 * slowness, [Span(a * slowness, a * slowness, b * slowness, n, "") for a, b, n in spans])

    slowness = {"plain": [1, 2], "close": [1.25, 1], "fast": [0.25, 0.4]}
    workload = Workload(["a", "c"], [None] * 2, 1, None, [("b",), ()], {"long": [0], "short": [1]})
    rows = summarize({arm: list(map(trial, own)) for arm, own in slowness.items()}, workload)
    assert [row["within_spread_of"] for row in rows.values()] == [["close"], ["plain"], []]
    assert rows["fast"]["ratio_runs"] == pytest.approx([4, 5])
    plain = rows["plain"]
    assert [each["runs"][0] for each in (plain, *plain["categories"].values(), plain["overall"])] == [15, 10, 30, 20]

    print_tables(
        [{"prompts": "p", "concurrency": 1, "budget": 0} | row for row in rows.values()], file := io.StringIO()
    )
    for part in ("4.00-5.00", "~1.40x", " 4.50x", "between plain and close is within the spread"):
        assert part in file.getvalue()
    assert "and fast" not in file.getvalue()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], {"chain": (False, False), "forest": (True, True)}),
        (["--nodes-per-request=3"], {"chain": (False, False), "forest": (False, False)}),
        (["--nodes-per-request=3", "drafter.graft=true"], {"chain": (False, False), "forest": (True, False)}),
    ],
)
@pytest.mark.parametrize("kind", ["lm", "auto"])
def test_baselines_lack_what_the_automatic_budget_turns_on(arguments, tiny, monkeypatch, kind, flags, expected):
    seen = {}

    def note(config, arms, progress):
        seen.update({name: (arm.drafter.graft, arm.drafter.calibrate) for name, arm in arms.items()})
        raise KeyboardInterrupt

    monkeypatch.setattr(bench, "_load_models", note)
    drafter = [f"drafter.kind={kind}", f"drafter.model={tiny}"]
    main([*arguments, "--arms=chain,forest", *drafter, "forest.budget=auto", *flags])
    assert seen == expected


def results_of(arguments):
    assert main([*arguments, "--concurrency=1", "--repeats=1"]) == 0
    return json.loads(Path("bench.json").read_text())["results"]


@pytest.mark.parametrize(("arm", "asked"), [("forest", []), ("chain", ["drafter.graft=true"])])
@pytest.mark.exhaustive("chain*")
def test_a_baseline_accepts_what_it_would_without_grafts(arguments, tmp_path, arm, asked):
    stranger = write_checkpoint(tmp_path / "stranger", noise=3)
    drafter = ["drafter.kind=lm", f"drafter.model={stranger}", "drafter.depth=3", "forest.budget=auto"]
    arguments = [*arguments, f"--arms={arm}", "--nodes-per-request=7", *drafter]
    (baseline,) = results_of([*arguments, *asked])
    (bare,) = results_of([*arguments, "drafter.graft=false", "drafter.calibrate=false"])
    assert baseline["tokens_per_round"] == bare["tokens_per_round"]


@pytest.mark.parametrize(("repeats", "shown"), [(1, "One repeat shows no spread"), (2, "│   spread")])
def test_no_ratio_stands_without_its_spread(arguments, capsys, repeats, shown):
    assert main([*arguments, "--arms=plain,forest", f"--repeats={repeats}", "sampling.max_tokens=4"]) == 0
    assert shown in capsys.readouterr().out


def test_the_reported_config_can_be_piped_in_again(arguments, tmp_path, monkeypatch):
    (first,) = results_of([*arguments, "--arms=forest"])
    config = json.loads((tmp_path / "bench.json").read_text())["config"]
    (tmp_path / "again.json").write_text(json.dumps(config))
    assert main(["decode", "--config=again.json", "--prompt=Hi"]) == 0
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(json.dumps(config).encode())))
    (again,) = results_of([*arguments, "--arms=forest", "--config=-"])
    assert again["tokens_per_round"] == first["tokens_per_round"] > 1


@pytest.mark.parametrize("name", ["bench.json", "bench.png"])
def test_a_full_disk_names_the_file_and_the_figures_are_still_printed(arguments, tmp_path, monkeypatch, capsys, name):
    def fill_up(_):
        if list(tmp_path.glob(f".{name}.*")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fill_up)
    assert main([*arguments, "--arms=plain", "--repeats=1", "sampling.max_tokens=4"]) == 1
    out, err = capsys.readouterr()
    assert f"cannot write {tmp_path / name}: No space left" in err
    assert "tokens/s" in out


@pytest.mark.exhaustive
def test_a_model_alone(arguments, tiny, tmp_path):
    flags = ["--arms=plain,chain", "--repeats=2", "--nodes-per-request=3", "sampling.max_tokens=8"]
    assert main(["bench", "--model", tiny, *arguments[3:], *flags]) == 0
    report = json.loads((tmp_path / "bench.json").read_text())
    assert [(row["concurrency"], row["same_as_plain"]) for row in report["results"]] == [(1, 1), (1, 1)]
    assert load_config(report["config"]).drafter.kind == report["arms"]["chain"]["drafter"]["kind"] != "auto"


def test_the_config_in_the_report_loads_as_the_same_config(tmp_path):
    presets = [path.stem for path in Path(__file__).parents[2].glob("configs/**/*.yaml")]
    cases = [(preset, []) for preset in presets]
    cases += [("quickstart", [change]) for change in ("drafter.kind=none", "method=pctree", "sampling.stop=🦔")]
    for preset, overrides in cases:
        config = load_config(preset, overrides)
        (tmp_path / "again.yaml").write_text(json.dumps(bench._loadable(config), ensure_ascii=False))
        again = load_config(tmp_path / "again.yaml")
        assert again.model_dump() == config.model_dump()
        assert again.drafter.model_fields_set == config.drafter.model_fields_set


def test_what_counts_as_a_loop():
    assert loops([*range(60), *[1, 2, 3] * 20])
    assert not loops([*range(100), *range(20)])
    assert not loops([1, 1])


def test_few_prompts_lower_the_configs_concurrency(arguments, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main([*arguments, "--arms=plain", "--repeats=1", "engine.max_concurrency=8", "sampling.max_tokens=2"]) == 0
    assert [row["concurrency"] for row in json.loads((tmp_path / "bench.json").read_text())["results"]] == [4]


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("drafter.kind=none", "only --arms plain"),
        ("--concurrency=5", "too few"),
        ("drafter={kind: specblock, model: m, adapt: true, adapt_output: out}", "saves none"),
        ("--arms=bush", "unknown arm"),
        ("--with=pctree", "has another target.model"),
        ("--plot=a.x", "must end in"),
    ],
)
def test_refusals(arguments, capsys, argument, cause):
    assert main([*arguments, argument]) == 2
    assert cause in capsys.readouterr().err
