"""What surrounds every route: a call's id and its line in the log, and the gate that is open while serving."""

import logging
import re
import traceback
import uuid
from dataclasses import dataclass
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forest_jax.serving import probes
from forest_jax.serving.call_records import CURRENT_CALL, CallRecord
from forest_jax.serving.calls import Refusal
from forest_jax.serving.metrics import Metrics
from forest_jax.serving.routes import json_response

logger = logging.getLogger(__name__)

REQUEST_ID = "X-Request-Id"
_SAFE_ID = re.compile(r"[!-~]{1,128}")  # visible ASCII can neither end a header nor forge a field of the log
_MOST_LOGGED = 200  # characters of a method, a path or an address
_CLIENT_LEFT = 499
_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1", "Connection": "close"},  # so that the retry may reach another server
}


def refusal_response(refusal: Refusal) -> Response:
    """The answer to a call that is refused."""
    return json_response(refusal.body, refusal.status, _HEADERS_BY_STATUS.get(refusal.status))


@dataclass
class CallLog:
    """Gives each call an id, which its answer carries, counts refusals, and logs the call when it ends."""

    app: ASGIApp
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        given = Headers(scope=scope).get(REQUEST_ID, "")
        call = CallRecord(given if _SAFE_ID.fullmatch(given) else uuid.uuid4().hex)
        is_probe = scope["path"] in probes.PATHS
        route = f"{_logged(scope['method'])} {_logged(scope['path'])}"  # a query may hold a key or a text
        caller = f"id={call.id} client={_logged(scope['client'][0]) if scope.get('client') else '-'}"

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                call.status = message["status"]
                if message["status"] >= 400 and not is_probe:
                    self.metrics.observe_refusal(message["status"])
                headers = [*message.get("headers", ()), (REQUEST_ID.lower().encode(), call.id.encode())]
                message = {**message, "headers": headers}
            await send(message)

        if not is_probe:
            logger.debug("%s begins %s", route, caller)
        token = CURRENT_CALL.set(call)
        try:
            await self.app(scope, receive, send_with_id)
        except Exception as error:
            _log_fault(call, error)
            if call.status is None:
                fault = Refusal(500, f"the server failed; its log has the id {call.id}")
                await refusal_response(fault)(scope, receive, send_with_id)
        finally:
            CURRENT_CALL.reset(token)
            level = logging.DEBUG if is_probe else logging.INFO
            logger.log(level, "%s %d %s %s", route, call.status or _CLIENT_LEFT, caller, call.summary())


@dataclass
class Gate:
    """Holds calls until the server is ready, refuses them once it drains, and counts those under way."""

    app: ASGIApp
    lifecycle: probes.Lifecycle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in probes.PATHS:
            await self.app(scope, receive, send)
            return
        self.lifecycle.calls += 1
        try:
            await self.lifecycle.has_left_start.wait()
            if self.lifecycle.phase == "ok":
                await self.app(scope, receive, send)
            else:
                await refusal_response(Refusal(503, "the server is stopping", "server_stopping"))(scope, receive, send)
        finally:
            self.lifecycle.calls -= 1


def _logged(text: str) -> str:
    return quote(text[:_MOST_LOGGED], safe="/:", errors="replace")


def _log_fault(call: CallRecord, error: Exception) -> None:
    """An exception's message may quote the call, so only its kind and its place are logged."""
    frames = traceback.extract_tb(error.__traceback__)
    places = " < ".join(f"{frame.filename}:{frame.lineno}" for frame in frames[:-4:-1])
    logger.error("the call id=%s raised %s at %s", call.id, type(error).__name__, places)
