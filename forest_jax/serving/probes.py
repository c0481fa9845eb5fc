"""The routes that watch a server. They need no key and no engine, and so answer through start-up and the drain."""

import asyncio
from typing import Literal

import prometheus_client
from fastapi import APIRouter, Request, Response

from forest_jax.serving.routes import json_response

PATHS = frozenset(["/live", "/health", "/metrics"])
Phase = Literal["starting", "ok", "draining"]


class Lifecycle:
    """Where a server is between its start and its end.

    Attributes:
        calls: how many are being answered, or wait for the start. Probes do not count.
        has_left_start: is set once the phase is no longer `starting`.
    """

    def __init__(self) -> None:
        self.phase: Phase = "starting"
        self.calls = 0
        self.has_left_start = asyncio.Event()

    def move_to(self, phase: Literal["ok", "draining"]) -> None:
        """Change the phase, and wake the calls that came early."""
        self.phase = phase
        self.has_left_start.set()


router = APIRouter()


@router.api_route("/live", methods=["GET", "HEAD"])
async def live(request: Request) -> Response:
    return json_response({"status": request.app.state.lifecycle.phase})


@router.api_route("/health", methods=["GET", "HEAD"])
async def health(request: Request) -> Response:
    phase = request.app.state.lifecycle.phase
    return json_response({"status": phase}, 200 if phase == "ok" else 503)


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    text = prometheus_client.generate_latest(request.app.state.metrics.registry)
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")
