"""The routes of the protocol. To add one, write a function here and decorate it with `v1`, `guarded` or `unguarded`.

A parameter of the type `Served` gets the `Service`. To refuse a call, raise `InputError` for a 400, or else `Refusal`.
Bodies are described in `protocol.py` and read in `handlers.py`, and responses are made in `answers.py`.
"""

import functools
import json
import secrets
from collections.abc import Callable, Mapping
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import StreamingResponse

from forest_jax.serving.calls import Refusal
from forest_jax.serving.handlers import Job
from forest_jax.serving.json_text import Json
from forest_jax.serving.service import Service

_JSON = "application/json"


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
    service.handlers.check_model(name)
    return json_response(service.model_card)


@v1.post("/chat/completions")
async def chat_completions(request: Request, service: Served) -> Response:
    return await _generate(request, service, service.handlers.chat)


@v1.post("/completions")
async def completions(request: Request, service: Served) -> Response:
    return await _generate(request, service, service.handlers.completions)


@v1.post("/responses")
async def responses(request: Request, service: Served) -> Response:
    return await _generate(request, service, service.handlers.responses)


@v1.api_route("/responses/{rest:path}", methods=["GET", "POST", "DELETE"])
async def stored_response() -> Response:
    raise Refusal(404, "this server stores no responses, and has only POST /v1/responses")


@guarded.post("/tokenize")
async def tokenize(request: Request, service: Served) -> Response:
    return Response(await service.read(service.handlers.tokenize, request), media_type=_JSON)


@guarded.post("/detokenize")
async def detokenize(request: Request, service: Served) -> Response:
    return Response(await service.read(service.handlers.detokenize, request), media_type=_JSON)


@guarded.get("/tokenizer_info")
async def tokenizer_info(service: Served) -> Response:
    chat_format = service.input_processor.chat_format
    return json_response({**service.tokenizer.named_tokens, "chat_template": chat_format and chat_format.template})


def json_response(content: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Return JSON in ASCII, which can carry whatever a caller sent."""
    return Response(json.dumps(content), status, headers, _JSON)


async def _generate(request: Request, service: Service, handler: Callable[[bytes], Job]) -> Response:
    job = await service.read(handler, request)
    call = await service.start_call(job, functools.partial(_wait_for_disconnect, request))
    if not job.stream:
        return Response(await call.whole(), media_type=_JSON)
    return StreamingResponse(call.events(), headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")


async def _wait_for_disconnect(request: Request) -> None:
    """ASGI also reports a disconnect once the response is complete."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
