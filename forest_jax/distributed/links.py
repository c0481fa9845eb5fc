"""TCP connections between host 0 and each other host, which carry lines of JSON.

Collectives would not do for this. One that waits for a server's next call would time out, or keep a device spinning,
and none tells that the other side has died.
"""

import contextlib
import json
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax
from jax._src.distributed import global_state  # nothing public gives the coordinator's address, or its store

from forest_jax.config.sections import MeshConfig
from forest_jax.distributed.mesh import bind_address, join_hosts

_INVITATION = "forest_jax/links"  # a key in the coordinator's store
_SECONDS_TO_CONNECT = 120
_SECONDS_TO_GREET = 5
_TOKEN_CHARACTERS = 32
_NUMBER_CHARACTERS = 8
_IDLE_SECONDS_BEFORE_PROBE = 30  # clouds' firewalls forget a silent connection after some minutes


class HostError(ConnectionError):
    """Another host has failed, or cannot be reached. The message is one line."""


class Link:
    """One end of a connection. `host` is the number of the other end."""

    def __init__(self, connection: socket.socket, host: int) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _IDLE_SECONDS_BEFORE_PROBE)
        self.host = host
        self._connection = connection
        self._sending = threading.Lock()

    def send(self, *message: Any) -> None:
        """Send a list of JSON values, from any thread. A broken connection is for the reader to notice."""
        with self._sending, contextlib.suppress(OSError):
            self._connection.sendall(json.dumps(message).encode() + b"\n")

    def __iter__(self) -> Iterator[list[Any]]:
        """Yield the other end's messages, until its process ends."""
        with contextlib.suppress(OSError), self._connection.makefile("rb") as lines:
            for line in lines:
                if line.endswith(b"\n"):  # else the sender died in the middle of it
                    yield json.loads(line)


def host_number(settings: MeshConfig) -> int:
    """Return this host's number. If the cluster gives it, this waits for all hosts to start.

    Host 0 is the coordinator. On a TPU pod that is worker 0, whatever its `jax.process_index`.
    """
    if settings.hosts == 1 or settings.host is not None:
        return settings.host or 0
    _join(settings)
    return global_state.process_id


def link_to_others(settings: MeshConfig) -> list[Link]:
    """On host 0, wait for every other host to connect."""
    _join(settings)
    token = secrets.token_hex(_TOKEN_CHARACTERS // 2)
    links: list[Link] = []
    deadline = time.monotonic() + _SECONDS_TO_CONNECT
    with _listen(settings) as listener:
        port = listener.getsockname()[1]
        _store().key_value_set(_INVITATION, f"{port} {token}")
        while len(links) < settings.hosts - 1:
            listener.settimeout(max(deadline - time.monotonic(), 1e-3))
            try:
                connection, _ = listener.accept()
            except TimeoutError:
                missing = min(set(range(1, settings.hosts)) - {link.host for link in links})
                raise HostError(f"host {missing} did not connect to port {port}; every host must run serve") from None
            if (host := _greeter(connection, token)) is None:
                connection.close()
            else:
                links.append(Link(connection, host))
    return links


def link_to_first(settings: MeshConfig) -> Link:
    """On any other host, connect to host 0."""
    _join(settings)
    try:
        port, token = _store().blocking_key_value_get(_INVITATION, 1000 * _SECONDS_TO_CONNECT).split()
    except jax.errors.JaxRuntimeError:
        raise HostError("host 0 opened no port for the other hosts; every host must run serve") from None
    address = _host_of(global_state.coordinator_address or "")
    try:
        connection = socket.create_connection((address, int(port)), _SECONDS_TO_CONNECT)
        connection.sendall(f"{token}{global_state.process_id:{_NUMBER_CHARACTERS}}".encode())
    except OSError as error:
        raise HostError(f"cannot reach host 0 at {address}, port {port}: {error}") from None
    return Link(connection, 0)


def _join(settings: MeshConfig) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM for itself
    join_hosts(settings)


def _store() -> Any:
    return global_state.client


def _host_of(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def _listen(settings: MeshConfig) -> socket.socket:
    """Take a free port, on the interfaces that the coordinator listens on."""
    if settings.coordinator and bind_address(settings.coordinator):
        host = _host_of(settings.coordinator)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, 0), family=family, backlog=settings.hosts)
    has_both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_both else socket.AF_INET
    return socket.create_server(("", 0), family=family, backlog=settings.hosts, dualstack_ipv6=has_both)


def _greeter(connection: socket.socket, token: str) -> int | None:
    """The number of the host that has connected, or None for a stranger, such as a port scanner."""
    connection.settimeout(_SECONDS_TO_GREET)
    greeting = b""
    with contextlib.suppress(OSError, ValueError):
        while piece := connection.recv(_TOKEN_CHARACTERS + _NUMBER_CHARACTERS - len(greeting)):
            greeting += piece
            if len(greeting) == _TOKEN_CHARACTERS + _NUMBER_CHARACTERS:
                is_invited = secrets.compare_digest(greeting[:_TOKEN_CHARACTERS], token.encode())
                return int(greeting[_TOKEN_CHARACTERS:]) if is_invited else None
    return None
