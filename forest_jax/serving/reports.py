"""What a server logs besides its calls: its start-up, its limits and its throughput."""

import logging
import time

from forest_jax.engine.llm_engine import LLMEngine
from forest_jax.serving.metrics import EngineLoad, Metrics
from forest_jax.serving.service import Options

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_REPORTS = 10


class StartUpLog:
    """A `Progress` callback that logs each task as it begins."""

    def __init__(self) -> None:
        self._started_at = time.monotonic()
        self._task: str | None = None
        self._latest = "Starting"

    def __call__(self, task: str, done: int, total: int) -> None:
        if done < total and task != self._task:
            logger.info("%s...", task)
            self._task = task
        self._latest = f"{task} {done}/{total}" if done < total else f"{task} is done"

    def report(self) -> None:
        """Show that the start goes on. One program can compile for minutes, and call nothing back meanwhile."""
        logger.info("Not ready after %.0f s: %s", time.monotonic() - self._started_at, self._latest)


def log_limits(engine: LLMEngine, options: Options) -> None:
    """Say what runs, and how much it can take."""
    core = engine.core
    setting = engine.report()
    shards = core.executor.replicas
    capacity = core.executor.capacity
    mesh = " ".join(f"{axis}={size}" for axis, size in setting["mesh"].items())
    kernels = " ".join(f"{kernel}={backend}" for kernel, backend in setting["backends"].items())
    logger.info(
        "Target: %s on %s, %s, %s", setting["quantization"] or setting["dtype"], setting["device"], mesh, kernels
    )
    if core.budget.max_depth:
        logger.info(
            "Drafter: %s, to a depth of %d, with %s %d nodes a round",
            engine.input_processor.config.drafter.kind,
            core.budget.max_depth,
            "an automatic budget of up to" if core.budget.is_automatic else "a budget of",
            max(bucket.budget for bucket in core.buckets.decode) * shards,
        )
    else:
        logger.info("Drafter: none")
    formats = engine.input_processor.output_format
    logger.info("Parsers: tools=%s reasoning=%s", formats.tool_parser or "none", formats.reasoning_parser or "none")
    logger.info(
        "Limits: max_context=%d max_concurrency=%d max_queue=%d cache_tokens=%d default_max_tokens=%d api_key=%s",
        capacity.max_context,
        core.scheduler.max_concurrency,
        options.max_queue,
        capacity.pages * capacity.page_size * shards,
        min(engine.input_processor.config.sampling.max_tokens, capacity.max_context),
        "none" if options.api_key is None else "required",
    )


class ThroughputLog:
    """Logs what the engine has done since the last report. An idle server logs nothing."""

    def __init__(self, engine: LLMEngine, metrics: Metrics) -> None:
        self._engine = engine
        self._metrics = metrics
        self._before = self._totals()

    def report(self) -> None:
        """Log one line, unless there was no work."""
        totals = self._totals()
        seconds, prompt, generated, rounds = (now - before for now, before in zip(totals, self._before, strict=True))
        self._before = totals
        load = EngineLoad.of(self._engine)
        if prompt or generated or load.running or load.waiting:
            logger.info(
                "Throughput: prompt_tokens_per_second=%.1f generated_tokens_per_second=%.1f tokens_per_round=%.2f"
                " budget=%d running=%d waiting=%d cache_usage=%.0f%%",
                prompt / seconds,
                generated / seconds,
                generated / max(rounds, 1),
                load.budget,
                load.running,
                load.waiting,
                100 * load.cache_usage,
            )

    def _totals(self) -> tuple[float, int, int, int]:
        return time.perf_counter(), self._metrics.prompt_tokens, self._metrics.generated_tokens, self._metrics.rounds
