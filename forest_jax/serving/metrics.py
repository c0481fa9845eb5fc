"""The server's figures for Prometheus. After the prefix, they have vLLM's names wherever it has the same figure."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from forest_jax.engine.llm_engine import LLMEngine
from forest_jax.engine.request import Result, Update
from forest_jax.serving.call_records import ChoiceRecord

_PREFIX = "forest_jax:"
_MODEL = "model_name"
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_SHORT_SECONDS = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10, 40)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))


class EngineLoad(NamedTuple):
    """What an engine is doing. `budget` and `depth` are of the latest round in which a request decoded."""

    running: int
    waiting: int
    cache_usage: float
    budget: int
    depth: int

    @classmethod
    def of(cls, engine: LLMEngine) -> "EngineLoad":
        """Read it from any thread."""
        scheduler = engine.core.scheduler
        choice = engine.core.stats.choice
        shards = len(scheduler.replicas)
        return cls(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + engine.preparing,
            cache_usage=sum(replica.pages.usage for replica in scheduler.replicas) / shards,
            budget=choice.nodes * shards if choice and choice.depth else 0,
            depth=choice.depth if choice else 0,
        )


class Metrics(Collector):
    """Counts what the choices do, and reads the engine's own counts at each scrape.

    Attributes:
        engine: None until it has started.
        prompt_tokens: of the choices that have ended.
        generated_tokens: of all choices, as they come.
        rounds: the passes of the target that gave those tokens, once for each choice.
    """

    def __init__(self, model: str) -> None:
        self.engine: LLMEngine | None = None
        self.prompt_tokens = 0
        self.generated_tokens = 0
        self.rounds = 0
        self._cached_tokens = 0
        self._model = model
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

        def counter(name: str, meaning: str, label: str) -> Counter:
            return Counter(_PREFIX + name, meaning, [_MODEL, label], registry=self.registry)

        def histogram(name: str, meaning: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
            return Histogram(_PREFIX + name, meaning, [_MODEL], buckets=buckets, registry=self.registry).labels(model)

        self._ended = counter("request_success", "Choices that ended, by reason", "finished_reason")
        self._refused = counter("request_refused", "Calls that were refused, by HTTP status", "status")
        self._first_token = histogram("time_to_first_token_seconds", "From a call to a choice's first token")
        self._gap = histogram("inter_token_latency_seconds", "Between a choice's rounds", _SHORT_SECONDS)
        self._per_token = histogram(
            "request_time_per_output_token_seconds", "A choice's mean for each token after its first", _SHORT_SECONDS
        )
        self._latency = histogram("e2e_request_latency_seconds", "From a call to the end of a choice")
        self._queue = histogram("request_queue_time_seconds", "A choice's wait before it first ran")
        self._prefill = histogram("request_prefill_time_seconds", "From then to its first token")
        self._decode = histogram("request_decode_time_seconds", "From its first token to its last")
        self._inference = histogram("request_inference_time_seconds", "Its prefill and its decoding")
        self._prompt_length = histogram("request_prompt_tokens", "The length of a choice's prompt", _TOKENS)
        self._output_length = histogram("request_generation_tokens", "The length of its output", _TOKENS)

    def observe_refusal(self, status: int) -> None:
        """Count a call that is answered with an error."""
        self._refused.labels(self._model, status).inc()

    def observe(self, choice: ChoiceRecord, update: Update | None) -> None:
        """Count a choice's update, and note it in `choice`. None ends a choice that has no result."""
        if update is None:
            self._ended.labels(self._model, "abort").inc()
            return
        now = time.perf_counter()
        if choice.first_at is None:
            choice.first_at = now
            self._first_token.observe(now - choice.called_at)
        else:
            self._gap.observe(now - choice.latest_at)
        choice.latest_at = now
        choice.tokens += len(update.token_ids)
        self.generated_tokens += len(update.token_ids)
        self.rounds += bool(update.token_ids)
        if update.result:
            self._observe_end(choice, choice.first_at, update.result)

    def _observe_end(self, choice: ChoiceRecord, first_at: float, result: Result) -> None:
        choice.finish(result)
        self._ended.labels(self._model, result.finish_reason).inc()
        self.prompt_tokens += result.prompt_tokens
        self._cached_tokens += result.cached_tokens
        self._prompt_length.observe(result.prompt_tokens)
        self._output_length.observe(choice.tokens)
        prefill = max(first_at - choice.submitted_at - result.queue_seconds, 0)
        decode = choice.latest_at - first_at
        self._latency.observe(choice.latest_at - choice.called_at)
        self._queue.observe(result.queue_seconds)
        self._prefill.observe(prefill)
        self._decode.observe(decode)
        self._inference.observe(prefill + decode)
        if choice.tokens > 1:
            self._per_token.observe(decode / (choice.tokens - 1))

    def collect(self) -> Iterator[Metric]:
        for name, meaning, count in (
            ("prompt_tokens", "Tokens of the prompts of the choices that ended", self.prompt_tokens),
            ("prefix_cache_queries", "The same, as what the prefix cache was asked for", self.prompt_tokens),
            ("prefix_cache_hits", "Those of them that the prefix cache gave", self._cached_tokens),
            ("generation_tokens", "Tokens that were generated", self.generated_tokens),
            ("request_rounds", "Passes of the target that gave those tokens", self.rounds),
        ):
            yield self._family(CounterMetricFamily, name, meaning, count)
        if self.engine is not None:
            yield from self._engine_counters(self.engine)
            yield from self._engine_gauges(self.engine)

    def _engine_counters(self, engine: LLMEngine) -> Iterator[Metric]:
        core = engine.core
        depths = dict(core.stats.accepted)  # a copy, since the engine's thread goes on
        accepted = sum(depth * count for depth, count in depths.items())
        for name, meaning, count in (
            ("spec_decode_num_drafts", "Trees that were drafted", core.stats.drafts),
            ("spec_decode_num_draft_tokens", "Nodes that were verified", core.stats.nodes),
            ("spec_decode_num_accepted_tokens", "Nodes that were accepted", accepted),
            ("num_preemptions", "Times that a request lost its pages", core.scheduler.preemptions),
            ("compiles_after_warmup", "Programs that were compiled while serving", engine.compiles.count),
        ):
            yield self._family(CounterMetricFamily, name, meaning, count)
        name = f"{_PREFIX}spec_decode_num_accepted_tokens_per_pos"
        by_position = CounterMetricFamily(name, "Accepted nodes by depth, from 0", labels=[_MODEL, "position"])
        for position in range(core.budget.max_depth):
            deeper = sum(count for depth, count in depths.items() if depth > position)
            by_position.add_metric([self._model, str(position)], deeper)
        yield by_position

    def _engine_gauges(self, engine: LLMEngine) -> Iterator[Metric]:
        load = EngineLoad.of(engine)
        for name, meaning, value in (
            ("num_requests_running", "Choices that hold a slot", load.running),
            ("num_requests_waiting", "Choices that wait for a slot or a grammar", load.waiting),
            ("kv_cache_usage_perc", "The share of pages in use, from 0 to 1", load.cache_usage),
            ("spec_decode_budget", "The nodes that the latest round could verify", load.budget),
            ("spec_decode_depth", "The depth to which it could draft", load.depth),
        ):
            yield self._family(GaugeMetricFamily, name, meaning, value)
        executor = engine.core.executor
        sizes = {
            "block_size": executor.capacity.page_size,
            "num_gpu_blocks": executor.capacity.pages * executor.replicas,
        }
        yield self._family(GaugeMetricFamily, "cache_config_info", "The pages' size and number, as labels", 1, **sizes)

    def _family(self, kind: Any, name: str, meaning: str, value: float, **labels: int) -> Metric:
        family = kind(_PREFIX + name, meaning, labels=[_MODEL, *labels])
        family.add_metric([self._model, *map(str, labels.values())], value)
        return family
