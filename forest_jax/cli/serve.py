"""Serve a model through OpenAI's HTTP protocol."""

import argparse
import functools
import gc
import importlib
import ipaddress
import json
import logging
import math
import os
import re
import socket
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from forest_jax.cli import settings
from forest_jax.cli.failures import report_failure
from forest_jax.cli.server_log import LEVELS, ServerLog, logging_to
from forest_jax.cli.terminal import console
from forest_jax.config.sections import Config
from forest_jax.distributed.links import host_number
from forest_jax.engine.builder import load_engine
from forest_jax.engine.llm_engine import LLMEngine
from forest_jax.errors import InputError
from forest_jax.models.loading import downloads
from forest_jax.models.model import Progress

if TYPE_CHECKING:
    from forest_jax.serving.stopping import Ending

logger = logging.getLogger(__name__)

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of this command."""
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: 127.0.0.1, which only this machine can reach")
    add("--port", type=int, default=8000, help="default: 8000; 0 takes a free one")
    add("--api-key", metavar="KEY", help="that /v1 requires; default: FOREST_JAX_API_KEY, or none")
    add("--model-name", metavar="NAME", help="that clients ask for; default: the hub id, or the folder's name")
    add("--max-queue", type=int, default=256, metavar="N", help="requests that may wait; default: 256")
    add("--log-level", type=str.lower, choices=LEVELS, default="info", help="default: info, which has every call")
    add("--allowed-origins", type=_origins, action="extend", default=[], metavar="A,B", help="for CORS; default: none")
    add("--drain-timeout", type=float, default=25, metavar="S", help="for calls to end after SIGTERM; default: 25")
    add("--send-timeout", type=float, default=60, metavar="S", help="that a client may read nothing; default: 60")
    add("--tool-call-parser", metavar="NAME", help="sets chat.tool_parser; default: chosen from the chat template")
    add("--reasoning-parser", metavar="NAME", help="sets chat.reasoning_parser; default: chosen likewise")
    add("--enable-auto-tool-choice", action="store_true", help="as vLLM needs it; here it is always on")


def run(arguments: argparse.Namespace) -> int:
    """Serve until SIGTERM or Ctrl-C. After that no call is taken, and those under way are finished."""
    try:
        importlib.import_module("forest_jax.serving.server")
    except ModuleNotFoundError as error:
        raise InputError(f"serve needs {error.name}; install forest-jax with the extra [serve]") from None
    if arguments.api_key is None:
        arguments.api_key = os.environ.get("FOREST_JAX_API_KEY")
    _check_flags(arguments)
    parsers = {"tool_parser": arguments.tool_call_parser, "reasoning_parser": arguments.reasoning_parser}
    named = [f"chat.{key}={json.dumps(name)}" for key, name in parsers.items() if name is not None]
    arguments.overrides = [*named, *arguments.overrides]

    log = ServerLog()
    try:
        with logging_to(log, arguments.log_level):
            ending = _serve(arguments, settings.read_config(arguments), log)
    finally:
        is_log_read = log.finish()
    if not is_log_read:
        os._exit(1 if ending.failure else 0)  # one more word would block
    status = report_failure(ending.failure) if ending.failure else 0
    if ending.must_not_wait:
        _exit_now(status)
    return status


def _serve(arguments: argparse.Namespace, config: Config, log: ServerLog) -> "Ending":
    from forest_jax.serving.hosts import Follower
    from forest_jax.serving.reports import StartUpLog
    from forest_jax.serving.server import Operation, Server
    from forest_jax.serving.service import Options

    load = functools.partial(_load, arguments, config)
    if host_number(config.mesh) > 0:
        return Follower(config.mesh, functools.partial(load, StartUpLog())).run()

    if config.target is None:
        raise InputError("target.model: is required")
    name = arguments.model_name or _default_name(config.target.model)
    options = Options(name, arguments.api_key, arguments.max_queue)
    operation = Operation(arguments.allowed_origins, arguments.drain_timeout, arguments.send_timeout)
    with _listen(arguments.host, arguments.port) as listener:
        host, port = listener.getsockname()[:2]
        if arguments.api_key is None and not ipaddress.ip_address(host).is_loopback:
            logger.warning("other machines can reach %s, and there is no --api-key", host)
        url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
        logger.info("Listening at %s where calls wait until the model is ready", url)
        # Scripts wait for this line, so it has no time before it, and no level hides it.
        announce = functools.partial(log.say, f"Serving {name} at {url}")
        return Server(options, operation, config.mesh).run(listener, load, announce)


def _load(arguments: argparse.Namespace, config: Config, progress: Progress) -> LLMEngine:
    config = settings.settle(arguments, config)
    with downloads.shown_by(progress):
        engine = load_engine(config, progress)
    if logger.isEnabledFor(logging.INFO):
        settings.hint_at_a_drafter(config)
    gc.collect()
    gc.freeze()  # a full collection over all that tracing has made would stall every call
    return engine


def _exit_now(status: int) -> NoReturn:
    """Python's own exit would wait for a compiler's threads, or for hosts that have gone."""
    console.show_cursor()  # a download's bar may have hidden it
    sys.stderr.flush()
    os._exit(status)


def _check_flags(arguments: argparse.Namespace) -> None:
    if arguments.api_key is not None and not arguments.api_key.strip():
        raise InputError("the API key is empty; give one, or leave --api-key and FOREST_JAX_API_KEY out")
    if arguments.max_queue < 0:
        raise InputError(f"--max-queue must be 0 or more, not {arguments.max_queue}")
    if not 0 <= arguments.port < 65536:
        raise InputError(f"--port must be from 0 to 65535, not {arguments.port}")
    if not arguments.drain_timeout >= 0:
        raise InputError(f"--drain-timeout must be 0 or more seconds, or inf, not {arguments.drain_timeout:g}")
    if not 0 < arguments.send_timeout < math.inf:
        raise InputError(f"--send-timeout must be a number of seconds above 0, not {arguments.send_timeout:g}")


def _origins(text: str) -> list[str]:
    """Origins as browsers send them, from a list with commas, or from one in JSON as vLLM takes it."""
    try:
        given = json.loads(text) if text.lstrip().startswith("[") else text.split(",")
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} begins as a JSON list, but is none") from None
    origins = [str(origin).strip().lower().removesuffix("/") for origin in given]
    for origin in origins:
        if not _ORIGIN.fullmatch(origin):
            raise argparse.ArgumentTypeError(f"{origin!r} is neither * nor an origin such as https://example.com")
    return [re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin) for origin in origins]


def _default_name(model: str) -> str:
    folder = Path(model).expanduser()
    return folder.resolve().name if folder.is_dir() else model


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on --host {host} --port {port}: {error}") from None
    return listener
