"""Every route of the server. To add one, write a function here and decorate it with `v1` or `unguarded`.

A parameter of the type `Served` gets the `Service`. To refuse a call, raise `InputError` for a 400, or else `Refusal`.
The bodies of requests are described in `protocol.py`, and those of responses in `answers.py`.
"""

import functools
import json
import secrets
from collections.abc import Mapping
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from forest_jax.serving.answers import Json
from forest_jax.serving.calls import Refusal
from forest_jax.serving.protocol import ChatBody, CompletionBody, Settings, read_body
from forest_jax.serving.service import Service

_MOST_BYTES = 8 << 20


async def _service(request: Request) -> Service:
    return request.app.state.service


Served = Annotated[Service, Depends(_service)]


async def _check_key(request: Request, service: Served) -> None:
    wanted = service.options.api_key
    if wanted is None:
        return
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode("latin-1"), wanted.encode()):
        raise Refusal(401, "the API key is missing or wrong", "invalid_api_key")


unguarded = APIRouter()
guarded = APIRouter(dependencies=[Depends(_check_key)])
v1 = APIRouter(prefix="/v1", dependencies=[Depends(_check_key)])


@v1.get("/models")
async def list_models(service: Served) -> Response:
    return json_response({"object": "list", "data": [service.model_card]})


@v1.get("/models/{name:path}")
async def show_model(name: str, service: Served) -> Response:
    service.check_model(name)
    return json_response(service.model_card)


@v1.post("/chat/completions")
async def chat_completions(request: Request, service: Served) -> Response:
    body, settings = read_body(ChatBody, await _read_content(request))
    return await _generate(request, service, body, settings)


@v1.post("/completions")
async def completions(request: Request, service: Served) -> Response:
    body, settings = read_body(CompletionBody, await _read_content(request))
    return await _generate(request, service, body, settings)


def json_response(content: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Return JSON in ASCII, which can carry whatever a caller sent."""
    return Response(json.dumps(content), status, headers, "application/json")


async def _generate(
    request: Request, service: Service, body: ChatBody | CompletionBody, settings: Settings
) -> Response:
    call = await service.start_call(body, settings, functools.partial(_wait_for_disconnect, request))
    if not body.stream:
        return json_response(await call.whole())
    events = call.events(with_usage=body.stream_options.include_usage)
    return StreamingResponse(events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")


async def _read_content(request: Request) -> bytes:
    content = bytearray()
    try:
        async for piece in request.stream():
            content += piece
            if len(content) > _MOST_BYTES:
                raise Refusal(413, f"the body is larger than the limit of {_MOST_BYTES >> 20} MiB")
    except ClientDisconnect:
        raise Refusal(499, "the request was aborted") from None
    return bytes(content)


async def _wait_for_disconnect(request: Request) -> None:
    """ASGI also reports a disconnect once the response is complete."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
