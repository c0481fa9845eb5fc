"""Measures how far one caller can stall a server: `python -m tests.serving.stress`. It needs Linux.

It serves a tiny random model under a memory cap, and sends each large body while it keeps asking for /health. The exit
status is 1 if a refusal takes a second, /health takes half of one, or memory rises by 200 MB.
"""

import argparse
import json
import resource
import sys
import tempfile
import threading
import time
from pathlib import Path

from tests.serving import agent
from tests.serving.large_bodies import CHAT, HI, WRONG, wrong_body
from tests.serving.processes import Served

MOST_SECONDS, MOST_HEALTH_SECONDS, MOST_RISE = 1, 0.5, 200 * 10**6
CAP = 1 << 30  # on top of what the idle server has
LARGE_ANSWER = {"messages": HI, "n": 16, "max_tokens": 512, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}


def memory(process, key):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(f"{key}:"))


def measure(process, http, route, content):
    """A call's status and seconds, and meanwhile the slowest /health and the most resident memory."""
    done, waits, sizes = threading.Event(), [], []

    def watch():
        while not (waits and done.wait(0.01)):
            start = time.perf_counter()
            http.get("/health").raise_for_status()
            waits.append(time.perf_counter() - start)
            sizes.append(memory(process, "VmRSS"))

    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # the peak begins anew
    (watcher := threading.Thread(target=watch)).start()
    start = time.perf_counter()
    try:
        status = http.post(route, content=content).status_code
        seconds = time.perf_counter() - start
    finally:
        done.set()
        watcher.join()
    return status, seconds, max(waits), max(*sizes, memory(process, "VmHWM"))


def run(process, http):
    http.post(CHAT, json=LARGE_ANSWER | {"max_tokens": 2}).raise_for_status()  # it waits for the start
    resource.prlimit(process.pid, resource.RLIMIT_DATA, (memory(process, "VmData") + CAP,) * 2)
    idle, missed = memory(process, "VmRSS"), 0

    def report(name, route, content, wanted):
        status, seconds, health, peak = measure(process, http, route, content)
        is_quick = status == 200 or seconds < MOST_SECONDS
        is_met = status == wanted and is_quick and health < MOST_HEALTH_SECONDS and peak - idle < MOST_RISE
        figures = f"{status:6} {seconds:8.2f} {health:8.2f} {(peak - idle) / 1e6:8.0f}"
        print(f"{name:24}{figures}{'' if is_met else '  missed'}", flush=True)
        return not is_met

    print(f"{'body':24}status  seconds   health  MB more")
    for name in WRONG:
        route, _, content = wrong_body(name)
        missed += report(name, route, content, 400)
    for name, stream in (("a large answer", False), ("the same, streamed", True)):
        missed += report(name, CHAT, json.dumps(LARGE_ANSWER | {"stream": stream}), 200)
    return int(missed > 0)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        config = {"target": {"model": agent.write_model(Path(folder), 2048)}, "engine": {"max_concurrency": 4}}
        (path := Path(folder) / "run.yaml").write_text(json.dumps(config))
        with Served("--config", path, "--port", "0") as server, server.client() as http:
            return run(server.process, http)


if __name__ == "__main__":
    sys.exit(main())
