"""`forest-jax serve` as a process of its own, on loopback."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path

import httpx2

PATIENCE = 240  # seconds after which a test counts as hanging


class Served:
    """A running command and its log. `prelude` is Python that runs before the command."""

    def __init__(self, *arguments, prelude="", environment=None):
        program = f"{prelude}\nimport sys\nfrom forest_jax.cli.main import main\nsys.exit(main(sys.argv[1:]))"
        cheap = {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
        self.process = subprocess.Popen(
            [sys.executable, "-c", program, "serve", *map(str, arguments)],
            stderr=subprocess.PIPE,
            text=True,
            cwd=Path(__file__).parents[2],
            env=os.environ | cheap | (environment or {}),
        )
        self.log = ""
        self._grew = threading.Condition()
        self._has_ended = False
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.status()

    def _read(self):
        with self.process.stderr as lines:
            for line in lines:
                with self._grew:
                    self.log += line
                    self._grew.notify_all()
        with self._grew:
            self._has_ended = True
            self._grew.notify_all()

    def wait_for(self, pattern):
        with self._grew:
            self._grew.wait_for(lambda: re.search(pattern, self.log) or self._has_ended, PATIENCE)
        found = re.search(pattern, self.log)
        assert found, self.log
        return found

    def client(self):
        return plain_client(self.wait_for(r" at (http://\S+)/v1")[1])

    def status(self, patience=60):
        status = self.process.wait(patience)
        self._reader.join(patience)
        return status


def plain_client(url):
    return httpx2.Client(base_url=url, trust_env=False, timeout=PATIENCE)


@contextlib.contextmanager
def never_reading(port, body):
    """A call whose answer is never read, with as little room for it in the kernel as possible."""
    content = json.dumps(body).encode()
    with socket.socket() as caller:
        caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        caller.settimeout(PATIENCE)
        caller.connect(("127.0.0.1", port))
        caller.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % len(content) + content
        )
        yield caller
