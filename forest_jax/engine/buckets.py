"""The few shapes that an engine compiles."""

from dataclasses import dataclass

from forest_jax.config import ForestConfig
from forest_jax.round import Shape

_STEP = 4  # the ratio between neighbouring buckets


@dataclass(frozen=True)
class Buckets:
    """Shapes of rounds, smallest first."""

    prefill: tuple[Shape, ...]
    decode: tuple[Shape, ...]

    @classmethod
    def plan(cls, slots: int, prefill_chunk: int, forest: ForestConfig, candidates: int) -> "Buckets":
        """`candidates` is the size of one request's pool, or 0 without a drafter."""
        sizes = [slots]
        while sizes[0] > 1:
            sizes.insert(0, -(-sizes[0] // _STEP))
        budgets = [min(forest.budget, requests * candidates) for requests in sizes]
        chunks = (prefill_chunk // _STEP, prefill_chunk) if prefill_chunk >= 32 * _STEP else (prefill_chunk,)
        return cls(
            prefill=tuple(Shape(slots, rows) for rows in chunks),
            decode=tuple(
                Shape(requests, requests + budget, budget, forest.shared, forest.branching, forest.threshold)
                for requests, budget in zip(sizes, budgets, strict=True)
            ),
        )

    def for_prefill(self, rows: int) -> Shape:
        """The smallest that holds this many known tokens."""
        return next(shape for shape in self.prefill if shape.rows >= rows)

    def for_decode(self, requests: int) -> Shape:
        """The smallest that holds this many requests."""
        return next(shape for shape in self.decode if shape.requests >= requests)
