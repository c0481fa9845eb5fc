"""Builds the ASGI app: the routes of `routes.py` over one `Service`, with errors in the protocol's form."""

import contextlib
import re
from collections.abc import AsyncIterator, Sequence

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from forest_jax.engine.leading import LeadingEngine
from forest_jax.engine.llm_engine import LLMEngine
from forest_jax.errors import InputError
from forest_jax.serving import probes, routes
from forest_jax.serving.calls import Refusal
from forest_jax.serving.metrics import Metrics
from forest_jax.serving.middleware import REQUEST_ID, CallLog, Gate, refusal_response
from forest_jax.serving.service import Options, Service
from forest_jax.serving.watched_engine import WatchedEngine


def make_app(engine: LLMEngine | None, options: Options, allowed_origins: Sequence[str] = ()) -> FastAPI:
    """Return an app that serves the engine, which belongs to it while it runs.

    Without an engine, only the probes answer, and other calls wait until `attach` has given it one.
    """

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with contextlib.nullcontext() if engine is None else app.state.service.engine:
            if engine is not None:
                lifecycle.move_to("ok")
            yield

    lifecycle = probes.Lifecycle()
    metrics = Metrics(options.model)
    middleware = [Middleware(CallLog, metrics), *_cors(allowed_origins), Middleware(Gate, lifecycle)]
    app = FastAPI(lifespan=lifespan, middleware=middleware, openapi_url=None)
    app.state.lifecycle = lifecycle
    app.state.metrics = metrics
    for router in (probes.router, routes.unguarded, routes.guarded, routes.v1):
        app.include_router(router)
    for kind in (Refusal, InputError, HTTPException):
        app.add_exception_handler(kind, _refuse)
    if engine is not None:
        attach(app, engine, options)
    return app


def attach(app: FastAPI, engine: LLMEngine, options: Options, leading: LeadingEngine | None = None) -> WatchedEngine:
    """Give an app its engine, and return what the routes will submit to. The caller opens that."""
    watched = WatchedEngine(leading or engine, app.state.metrics)
    app.state.service = Service(engine, options, watched)
    app.state.metrics.engine = engine
    return watched


def _cors(origins: Sequence[str]) -> list[Middleware]:
    """It stands outside the gate, so that a browser's preflight never waits, and a page can read a 503."""
    if not origins:
        return []
    exposed = [REQUEST_ID, "Retry-After"]
    anything = ["*"]
    return [Middleware(CORSMiddleware, origins, allow_methods=anything, allow_headers=anything, expose_headers=exposed)]


async def _refuse(request: Request, error: Exception) -> Response:
    return refusal_response(_as_refusal(error))


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, error.detail)
    option = re.match(r"([\w.]+): ", str(error))  # an InputError's message begins with the option that is wrong
    return Refusal(400, str(error), param=option[1] if option else None)
