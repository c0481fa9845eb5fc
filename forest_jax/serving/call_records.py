"""The times and counts of each call and its choices, for the log and the metrics. They hold no text."""

import time
from contextvars import ContextVar
from dataclasses import dataclass, field

from forest_jax.engine.request import Result


@dataclass
class ChoiceRecord:
    """One choice so far. Times are `time.perf_counter`'s, and `first_at` and `latest_at` are those of its updates."""

    called_at: float
    submitted_at: float = field(default_factory=time.perf_counter)
    first_at: float | None = None
    latest_at: float = 0.0
    tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    finish_reason: str = "abort"  # unless it gets a result

    def finish(self, result: Result) -> None:
        """Note how it ended."""
        self.prompt_tokens = result.prompt_tokens
        self.cached_tokens = result.cached_tokens
        self.finish_reason = result.finish_reason


@dataclass
class CallRecord:
    """One HTTP call. It has no `status` until its answer begins."""

    id: str
    called_at: float = field(default_factory=time.perf_counter)
    status: int | None = None
    choices: list[ChoiceRecord] = field(default_factory=list)

    def summary(self) -> str:
        """Its figures, as `key=value`. Tokens are summed over the choices."""
        figures: dict[str, object] = {"seconds": f"{time.perf_counter() - self.called_at:.3f}"}
        if firsts := [choice.first_at for choice in self.choices if choice.first_at is not None]:
            figures["first_token_seconds"] = f"{min(firsts) - self.called_at:.3f}"
        if self.choices:
            figures |= {
                "choices": len(self.choices),
                "prompt_tokens": sum(choice.prompt_tokens for choice in self.choices),
                "cached_tokens": sum(choice.cached_tokens for choice in self.choices),
                "generated_tokens": sum(choice.tokens for choice in self.choices),
                "finish": ",".join(sorted({choice.finish_reason for choice in self.choices})),
            }
        return " ".join(f"{key}={value}" for key, value in figures.items())


# The call that the running task, or the one that made it, is answering.
CURRENT_CALL: ContextVar[CallRecord | None] = ContextVar("current_call", default=None)
