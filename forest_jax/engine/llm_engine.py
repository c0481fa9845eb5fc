"""The engine behind the public `Engine`. The commands, the server, the benchmarks and training use it directly."""

import contextlib
import functools
import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from forest_jax.config.drafter import DrafterOptions
from forest_jax.config.sections import SamplingParams
from forest_jax.distributed import hosts
from forest_jax.distributed.devices import explain_lack_of_memory
from forest_jax.drafters.registry import find_table
from forest_jax.engine.core import EngineCore
from forest_jax.engine.executor.compilation import CompileCounter
from forest_jax.engine.input_processor import InputProcessor, Prompt
from forest_jax.engine.preparation import Preparation
from forest_jax.engine.request import Constraint, Request, Result, Update
from forest_jax.engine.trace import Trace, TraceRecorder
from forest_jax.engine.warm_up import ProgramSet, compile_split_rounds, warm_up
from forest_jax.errors import InputError, first_line
from forest_jax.models.model import Model, Progress, no_progress
from pallas_kernels.files import replace_file

Params = SamplingParams | Sequence[SamplingParams | None] | None  # for all prompts, or for each
Inputs = Mapping[int, tuple[Prompt, SamplingParams | None]]  # by the index that their updates are to carry

_LEAST_WAITING = 64  # of a long list's prompts, behind those that run


class LLMEngine:
    """Turns prompts into requests, steps the core, and hands out the requests' updates. `builder.py` makes one.

    The methods that `Engine` has too are documented there.

    Attributes:
        compiles: counts the programs that are compiled during rounds.
        startup_seconds: how long it took to build.
    """

    def __init__(self, model: Model, input_processor: InputProcessor, core: EngineCore, wanted: ProgramSet) -> None:
        self._wanted = wanted
        self.input_processor = input_processor
        self.core = core
        self.mesh = core.executor.mesh
        self.compiles = CompileCounter()
        self.startup_seconds = 0.0
        self._setting = {
            "device": self.mesh.local_devices[0].device_kind,
            "mesh": dict(self.mesh.shape),
            "dtype": model.decoder.dtype.name,
            "quantization": model.decoder.recipe and model.decoder.recipe.name,
            "backends": model.decoder.backends.in_use,
            "drafter": _describe_drafter(input_processor.config.drafter, core),
            "chat": input_processor.config.chat.model_dump(mode="json"),
        }
        self._preparation = Preparation()
        self._submitted: dict[int, Request] = {}
        self._outbox: deque[Update] = deque()  # of the submitted requests; each call of `stream` has its own
        self._next_index = itertools.count()
        self._finished_tokens = 0
        self._finished_rounds = 0

    def warm_up(self, progress: Progress) -> None:
        """Compile the programs that it needs. No request may be running."""
        warm_up(self.core.executor, self.core.budget, self._wanted, progress)
        if not self._wanted.has_split_rounds:
            later = functools.partial(compile_split_rounds, self.core.executor, self.core.budget, self._wanted)
            self._preparation.compile_programs = later

    def generate(
        self, prompts: Sequence[Prompt], params: Params = None, *, constraint: Constraint | None = None
    ) -> list[Result]:
        """Decode to the end, and return the results in the prompts' order."""
        return results_in_order(self.stream(prompts, params, constraint=constraint))

    def stream(
        self, prompts: Sequence[Prompt], params: Params = None, *, constraint: Constraint | None = None
    ) -> Iterator[Update]:
        """Yield what each round adds to these prompts. Closing the iterator drops its unfinished requests."""
        outbox: deque[Update] = deque()
        unsent = iter(numbered(prompts, params).items())
        unfinished: dict[int, Request] = {}

        def send(inputs: Inputs) -> None:
            unfinished.update((request.index, request) for request in self._enqueue(inputs, outbox, constraint))
            self._preparation.wait_for_all()  # so that the requests meet in the same rounds in every run

        try:
            # Hosts refuse lists that differ anywhere before they do any work.
            send(dict(unsent) if self.mesh.is_multi_process else self.due_inputs(unsent, 0))
            while unfinished:
                while not outbox:
                    self._run_round()
                update = outbox.popleft()
                if update.result:
                    self._count(update.result)
                    del unfinished[update.index]
                yield update
                if inputs := self.due_inputs(unsent, len(unfinished)):
                    send(inputs)
        finally:
            for request in unfinished.values():
                self._drop(request)

    def due_inputs(self, unsent: Iterator[tuple[int, tuple[Prompt, SamplingParams | None]]], unfinished: int) -> Inputs:
        """Take the prompts whose turn nears, so that the first answer does not wait until a long list is encoded."""
        enough = _LEAST_WAITING + self.input_processor.config.engine.max_concurrency
        return dict(itertools.islice(unsent, enough)) if unfinished < enough else {}

    def submit(
        self, prompt: Prompt, params: SamplingParams | None = None, *, constraint: Constraint | None = None
    ) -> int:
        """Queue one request for `step` under the next index, and return that."""
        index = next(self._next_index)
        self.add_requests({index: (prompt, params)}, constraint)
        return index

    def add_requests(self, inputs: Inputs, constraint: Constraint | None = None, *, first: bool = False) -> None:
        """Queue requests for `step` under the caller's own indices, which their default seeds follow.

        With `first`, they go ahead of those that are waiting.
        """
        for request in self._enqueue(inputs, self._outbox, constraint, first=first):
            self._submitted[request.index] = request

    def step(self) -> list[Update]:
        """Run one round, and return what it added to the submitted requests."""
        if self._submitted and not self._outbox:
            self._run_round()
        updates = [update for update in self._outbox if update.index in self._submitted]
        self._outbox.clear()
        for update in updates:
            if update.result:
                self._count(update.result)
                del self._submitted[update.index]
        return updates

    def abort(self, index: int) -> None:
        """Drop a submitted request, unless it has ended."""
        if request := self._submitted.pop(index, None):
            self._drop(request)

    @property
    def unfinished(self) -> int:
        """The number of submitted requests whose result `step` has yet to return."""
        return len(self._submitted)

    @property
    def preparing(self) -> int:
        """The number of requests that wait for a grammar or a program to be compiled, and are not in the queue yet."""
        return len(self._preparation)

    @property
    def is_compiling(self) -> bool:
        """Whether another thread is compiling programs, which Python's exit would wait for."""
        return self._preparation.is_compiling

    def report(self) -> dict[str, Any]:
        """Return the figures of all finished requests."""
        seconds = self.core.clock.seconds
        return {
            "version": 1,
            "generated_tokens": self._finished_tokens,
            "generate_seconds": seconds,
            "tokens_per_second": _ratio(self._finished_tokens, seconds),
            "tokens_per_round": _ratio(self._finished_tokens, self._finished_rounds),
            "nodes_per_draft": _ratio(self.core.stats.nodes, self.core.stats.drafts),
            "startup_seconds": self.startup_seconds,
            "compiles_after_warmup": self.compiles.count,
            "preemptions": self.core.scheduler.preemptions,
            **self._setting,
        }

    @contextlib.contextmanager
    def trace(self) -> Iterator[Trace]:
        """Record the rounds that run inside the `with` block."""
        core = self.core
        if core.recorder is not None or core.scheduler.running:
            raise InputError("a trace can begin only while no request is running, and no other trace")
        model = self.input_processor.model
        core.recorder = TraceRecorder(model.name, model.tokenizer.spell if model.tokenizer else str)
        core.executor.traced = True
        try:
            self.warm_up(no_progress)
            yield core.recorder
        finally:
            core.recorder = None
            core.executor.traced = False

    def save_table(self, path: str | os.PathLike[str]) -> None:
        """Write the first replica's table of successors."""
        table = find_table(self.core.executor.drafter_state(0))
        if table is None:
            raise InputError("this drafter has no table of successors to save")
        replace_file(Path(path), table.to_bytes())

    def _enqueue(
        self, inputs: Inputs, outbox: deque[Update], constraint: Constraint | None, *, first: bool = False
    ) -> list[Request]:
        """Make the requests, and queue those that have not failed already."""
        requests = [
            self.input_processor.request(index, prompt, params, outbox, constraint)
            for index, (prompt, params) in inputs.items()
        ]
        if self.mesh.is_multi_process:
            self._require_same_on_all_hosts(requests)
        valid = [request for request in requests if not request.finished and not self._preparation.holds(request)]
        if self.mesh.is_multi_process:
            self._preparation.wait_for_all()  # so that all hosts release them in the same step
        if first:
            self.core.scheduler.waiting.extendleft(valid)
        else:
            self.core.scheduler.waiting.extend(valid)
        return requests

    def _require_same_on_all_hosts(self, requests: list[Request]) -> None:
        asked = [
            (each.tokens, each.params, each.seed, each.limit, sorted(each.stop_ids), each.constraint is None)
            for each in requests
        ]
        refused = [bool(each.finished or (each.grammar and each.grammar.exception())) for each in requests]
        jax.block_until_ready(self.core.executor.state)  # hosts match their collectives by order alone
        hosts.require_same(self.mesh, "prompts or sampling settings", (asked, refused))

    def _count(self, result: Result) -> None:
        self._finished_tokens += len(result.token_ids)
        self._finished_rounds += result.rounds

    def _drop(self, request: Request) -> None:
        self._preparation.drop(request)
        self.core.scheduler.remove(request)

    def _queue_prepared(self) -> None:
        for request in self._preparation.release():
            if error := request.grammar and request.grammar.exception():
                request.finish("error", first_line(error))
                request.publish()
            else:
                self.core.scheduler.waiting.append(request)

    def _run_round(self) -> None:
        self._queue_prepared()
        if not (self.core.scheduler.running or self.core.scheduler.waiting):
            self._preparation.wait_briefly()
            return
        try:
            with self.compiles.counting(), explain_lack_of_memory():
                self.core.step()
        except BaseException:
            self.core.reset()  # an interrupted round may have donated the state and got none back
            raise


def numbered(prompts: Sequence[Prompt], params: Params) -> Inputs:
    """Pair each prompt with its settings, under its place in the list."""
    for_all = isinstance(params, SamplingParams) or not isinstance(params, Iterable)
    each: list[Any] = [params] * len(prompts) if for_all else list(params)  # type: ignore[arg-type]
    if len(each) != len(prompts) or not all(isinstance(own, SamplingParams | None) for own in each):
        raise InputError(f"params must be one SamplingParams, or one for each of the {len(prompts)} prompts")
    return dict(enumerate(zip(prompts, each, strict=True)))


def results_in_order(updates: Iterator[Update]) -> list[Result]:
    """Read a stream to its end, and return its results in the prompts' order."""
    results = {update.index: update.result for update in updates if update.result}
    return [results[index] for index in range(len(results))]


def _describe_drafter(options: DrafterOptions, core: EngineCore) -> dict[str, Any] | None:
    """Its section of the config, or None for a drafter that the caller made."""
    is_callers = options.kind == "none" and core.executor.models.drafter.value is not None
    return None if is_callers else options.model_dump(mode="json", exclude_defaults=True) | {"kind": options.kind}


def _ratio(total: float, count: float) -> float:
    return total / count if count else 0.0
