"""Keeps several hosts' engines in step, when only the first sees requests arrive.

Every host runs the same scheduler, so the others need only repeat the first one's calls, in their order.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from forest_jax.config.schema import Section, parse
from forest_jax.config.sections import SamplingParams
from forest_jax.engine.input_processor import Prompt
from forest_jax.engine.llm_engine import LLMEngine
from forest_jax.engine.request import Constraint, Update
from forest_jax.errors import InputError


class LeadingEngine:
    """The first host's engine. It tells the others of each call before it makes that call itself.

    Args:
        tell: sends its arguments, which are JSON values, to every other host's `repeat`.
        on_failure: hears of a call that failed here. The hosts may be out of step then, so no later one is made.
    """

    def __init__(self, engine: LLMEngine, tell: Callable[..., None], on_failure: Callable[[Exception], None]) -> None:
        self._engine = engine
        self._tell = tell
        self._on_failure = on_failure
        self._failure: Exception | None = None

    def submit(
        self, prompt: Prompt, params: SamplingParams | None = None, *, constraint: Constraint | None = None
    ) -> int:
        """Queue one request on all hosts."""
        if constraint is not None:
            raise InputError("constraint: a function cannot be sent to other hosts")
        tokens = self._engine.input_processor.encode(prompt)
        keys = set_keys(params) if params else {}
        params = parse(SamplingParams, keys)  # exactly what the others will read
        with self._relayed("submit", tokens, keys, shared=InputError):
            return self._engine.submit(tokens, params)

    def abort(self, index: int) -> None:
        """Drop a request on all hosts."""
        if self._failure is None:
            with self._relayed("abort", index):
                self._engine.abort(index)

    def step(self) -> list[Update]:
        """Run one round on all hosts."""
        with self._relayed("step"):
            return self._engine.step()

    @contextlib.contextmanager
    def _relayed(self, *call: Any, shared: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        """A `shared` error is raised on all hosts alike, and so leaves them in step."""
        if self._failure is not None:
            raise self._failure
        self._tell(*call)
        try:
            yield
        except shared:
            raise
        except Exception as error:
            self._failure = error
            self._on_failure(error)
            raise


def repeat(engine: LLMEngine, call: list[Any]) -> None:
    """Make one of the first host's calls on another host."""
    match call:
        case ["submit", tokens, keys]:
            params = parse(SamplingParams, keys)
            with contextlib.suppress(InputError):  # the first host answers for it
                engine.submit(tokens, params)
        case ["abort", index]:
            engine.abort(index)
        case ["step"]:
            engine.step()
        case _:
            raise InputError(f"host 0 asks for {call[0]!r}; every host must have the same version of forest-jax")


def set_keys(section: Section) -> dict[str, Any]:
    """The keys that are set, as JSON values. A dump would lose some that are set to their defaults."""
    values = {key: getattr(section, key) for key in sorted(section.model_fields_set)}
    return json.loads(json.dumps(values, default=set_keys))
