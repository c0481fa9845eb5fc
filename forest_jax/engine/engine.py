"""The library's entry point."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import jax

from forest_jax.config import Config, SamplingParams
from forest_jax.config_file import ConfigSource, load_config
from forest_jax.drafters.protocol import Drafter
from forest_jax.engine import setup
from forest_jax.engine.buckets import Buckets
from forest_jax.engine.compilation import CompileCounter, use_persistent_cache
from forest_jax.engine.devices import pick_device
from forest_jax.engine.intake import Intake, Prompt
from forest_jax.engine.loop import Loop
from forest_jax.engine.request import Result, Update
from forest_jax.engine.runner import Runner
from forest_jax.errors import InputError
from forest_jax.flat import Flat
from forest_jax.models.model import Model, Progress, no_progress
from forest_jax.round import Models

Params = SamplingParams | Sequence[SamplingParams | None] | None


class Engine:
    """Decodes prompts with one target, and gives the tokens that plain decoding would. Use it from one thread."""

    def __init__(
        self,
        model: Model,
        config: Mapping[str, Any] | Config | None = None,
        *,
        drafter: Drafter | Model | None = None,
        mesh: jax.sharding.Mesh | None = None,
        progress: Progress = no_progress,
    ) -> None:
        """Build an engine on a model in memory, and compile all its shapes.

        Args:
            model: the target, from `load_model`.
            config: the sections of a config file, without `target`.
            drafter: a `Drafter` of your own, or a loaded model for `drafter.kind: lm`.
            mesh: the devices that the model was loaded on.
            progress: called with a task's description, how much of it is done, and its size.
        """
        start = time.perf_counter()
        config = config if isinstance(config, Config) else load_config(config or {})
        if config.target is not None:
            raise InputError("target: the config names one, and a model was passed; use Engine.from_config")
        device = setup.device_of(model) if mesh is None else pick_device(mesh)
        setup.check_loaded(model, config.engine, device)
        if config.engine.compilation_cache:
            use_persistent_cache()
        built = setup.make_drafter(config, model, drafter, setup.make_loader(config.engine, device, progress))
        models = Models(Flat(model.decoder), Flat(built), model.info.vocab_size)
        capacity = setup.plan_capacity(config.engine, model.info, models, device)
        chunk = config.engine.prefill_chunk or setup.default_prefill_chunk(capacity, device)
        buckets = Buckets.plan(capacity.slots, chunk, config.forest, setup.pool_size(models, capacity))

        self._intake = Intake(model.info, config, capacity.max_context)
        self._loop = Loop(Runner(models, capacity, device), buckets)
        self._loop.warm_up(progress)
        self._setting = {
            "device": device.device_kind,
            "dtype": model.decoder.dtype.name,
            "backends": asdict(model.decoder.backends),
        }
        self._compiles = CompileCounter()
        self._tokens = self._rounds = 0
        self._seconds = 0.0
        self._startup_seconds = time.perf_counter() - start

    @classmethod
    def from_config(
        cls,
        config: ConfigSource,
        overrides: Iterable[str] = (),
        *,
        mesh: jax.sharding.Mesh | None = None,
        progress: Progress = no_progress,
    ) -> "Engine":
        """Load the models that a config names, and build an engine on them.

        Args:
            config: a YAML file, the name of a preset, or a mapping of sections.
            overrides: changes to it, each as `key.path=value`.
            mesh: the device to use; JAX's first by default.
            progress: as for the constructor.

        Raises:
            InputError: the config or a checkpoint is wrong.
        """
        start = time.perf_counter()
        settings = load_config(config, overrides)
        model = setup.load_target(settings, pick_device(mesh), progress)
        engine = cls(model, settings.model_copy(update={"target": None}), progress=progress)
        engine._startup_seconds = time.perf_counter() - start
        return engine

    def generate(self, prompts: str | Iterable[Prompt], params: Params = None) -> list[Result]:
        """Decode to the end, and return the results in the prompts' order.

        Args:
            prompts: each is text, a list of chat messages, or a list of token ids.
            params: the settings for all of them, or for each.
        """
        results = {update.index: update.result for update in self.stream(prompts, params) if update.result}
        return [results[index] for index in range(len(results))]

    def stream(self, prompts: str | Iterable[Prompt], params: Params = None) -> Iterator[Update]:
        """Like `generate`, but yields what each round adds. Closing the iterator drops its unfinished requests."""
        if isinstance(prompts, Mapping):
            raise InputError("prompts must be a list; one conversation is written [[message, ...]]")
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        each = [params] * len(prompts) if params is None or isinstance(params, SamplingParams) else list(params)
        if len(each) != len(prompts) or not all(own is None or isinstance(own, SamplingParams) for own in each):
            raise InputError(f"params must be one SamplingParams, or one for each of the {len(prompts)} prompts")
        outbox: deque[Update] = deque()
        requests = [self._intake.request(i, prompt, each[i], outbox) for i, prompt in enumerate(prompts)]
        self._loop.scheduler.waiting.extend(request for request in requests if not request.finished)
        unfinished = len(requests)
        try:
            while unfinished:
                while not outbox:
                    self._step()
                update = outbox.popleft()
                if update.result:
                    unfinished -= 1
                    self._tokens += len(update.result.token_ids)
                    self._rounds += update.result.rounds
                yield update
        finally:
            for request in requests:
                self._loop.scheduler.remove(request)

    def report(self) -> dict[str, Any]:
        """Figures for all finished requests, as `decode --report` writes them."""
        return {
            "version": 1,
            "generated_tokens": self._tokens,
            "generate_seconds": self._seconds,
            "tokens_per_second": self._tokens / self._seconds if self._seconds else 0.0,
            "tokens_per_round": self._tokens / self._rounds if self._rounds else 0.0,
            "startup_seconds": self._startup_seconds,
            "compiles_after_warmup": self._compiles.count,
            "preemptions": self._loop.scheduler.preemptions,
            **self._setting,
        }

    def _step(self) -> None:
        start = time.perf_counter()
        try:
            with self._compiles.counting():
                self._loop.step()
        except BaseException:
            self._loop.reset()  # an interrupted round may have donated the state and got none back
            raise
        self._seconds += time.perf_counter() - start
