"""The steps from a model's logits to the scores that a token is picked from.

`PROCESSORS` is the one list that the target, the drafters and both acceptance rules run. A greedy round compiles none
of it. Any other compiles all, since the settings are arrays, and a costly step skips its work unless it is wanted.

A new step's setting goes into `SamplingParams`, `Sampling`, and `Sampling.of`, which copies it between them.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from forest_jax.forest.batch import Sampling, mode_of
from forest_jax.forest.sampling.adjustments import LogitBias, MinTokens, Penalties, Rarely
from forest_jax.forest.sampling.step import Cut, LogitsProcessor, Rows, Scores

_LEADERS = 64  # the best tokens, among which nearly every cut falls
_CONTENDERS = 8  # the best under the noise, of which one is nearly always within top-p
_TINY = 1e-37  # a device may read the float after zero as zero


class Temperature(LogitsProcessor):
    """Sets the temperature for the cuts that follow. They treat a greedy row as if its temperature were 1."""

    def changes_choice(self, settings: Sampling) -> Bool[Array, "*rows"]:
        return settings.temperature > 0

    def apply(self, scores: Scores, rows: Rows) -> Scores:
        return scores._replace(temperature=jnp.where(rows.settings.temperature > 0, rows.settings.temperature, 1))


class Leaders(Cut):
    """Finds the best logits in one pass, for all the cuts that follow. Without top-k or top-p, the first is enough."""

    def apply(self, scores: Scores, rows: Rows) -> Scores:
        count = min(_LEADERS, _columns(scores, rows))
        is_wanted = (rows.settings.top_k > 0) | (rows.settings.top_p < 1)

        def all_leaders() -> Array:
            values, _ = rows.shards.top_k(scores.logits, count)
            return values

        def only_the_best() -> Array:
            return jnp.repeat(scores.best(rows.shards)[:, None], count, axis=1)

        return scores._replace(leaders=lax.cond(rows.shards.any(is_wanted), all_leaders, only_the_best))


class TopK(Cut):
    """Keeps the `top_k` best tokens."""

    def apply(self, scores: Scores, rows: Rows) -> Scores:
        assert scores.leaders is not None
        top_k = rows.settings.top_k
        is_wanted = (top_k > 0) & (top_k < _columns(scores, rows))
        is_beyond = is_wanted & (top_k > scores.leaders.shape[1])
        last_kept = jnp.take_along_axis(scores.leaders, top_k[:, None] - 1, axis=1, mode="clip")[:, 0]
        cut = jnp.where(is_wanted & ~is_beyond, last_kept, -jnp.inf)
        if _searches_beyond_leaders(scores, rows):
            cut = _bisect_where(is_beyond, cut, scores, lambda: jnp.float32(1), top_k.astype(jnp.float32), rows)
        return scores._replace(cut=jnp.maximum(scores.cut, cut))


class TopP(Cut):
    """Keeps the fewest best tokens that hold `top_p` of the probability that the earlier cuts left."""

    def apply(self, scores: Scores, rows: Rows) -> Scores:
        is_wanted = rows.settings.top_p < 1
        cut = lax.cond(rows.shards.any(is_wanted), lambda: self._cut(scores, rows, is_wanted), lambda: scores.cut)
        return scores._replace(cut=jnp.maximum(scores.cut, cut))

    def _cut(self, scores: Scores, rows: Rows, is_wanted: Bool[Array, "rows"]) -> Float[Array, "rows"]:
        assert scores.leaders is not None
        shards = rows.shards

        def mass() -> Array:
            return scores.mass(scores.logits, shards)

        needed = rows.settings.top_p * shards.sum(mass().sum(1))
        is_enough = jnp.cumsum(scores.mass(scores.leaders, shards), axis=1) >= needed[:, None]
        cut = jnp.where(is_wanted[:, None] & is_enough, scores.leaders, -jnp.inf).max(1)
        if not _searches_beyond_leaders(scores, rows):
            return cut
        is_beyond = is_wanted & ~is_enough[:, -1]
        if rows.exact == "winner":
            unsettled = (cut, is_beyond)
            cut, is_beyond = lax.cond(
                shards.any(is_beyond), lambda: self._by_contenders(*unsettled, scores, needed, rows), lambda: unsettled
            )
        return _bisect_where(is_beyond, cut, scores, mass, needed, rows)

    def _by_contenders(
        self,
        cut: Float[Array, "rows"],
        is_beyond: Bool[Array, "rows"],
        scores: Scores,
        needed: Float[Array, "rows"],
        rows: Rows,
    ) -> tuple[Float[Array, "rows"], Bool[Array, "rows"]]:
        """Test only the tokens that the noise could pick. Gives the cuts, and the rows that still need a search.

        A cut just above those that fail may be too low, but if any passes it leaves the same winner as the true one.
        """
        shards = rows.shards
        logits = scores.logits
        kept = jnp.where(logits >= scores.cut[:, None], logits, -jnp.inf)
        _, column = shards.top_k(rows.with_noise(kept), _CONTENDERS)
        contenders = shards.take(logits, column)
        is_above = logits[:, None] > contenders[..., None]
        mass_above = shards.sum(jnp.where(is_above, scores.mass(logits, shards)[:, None], 0).sum(2))
        passes = mass_above < needed[:, None]
        best_that_fails = jnp.where(passes, -jnp.inf, contenders).max(1)
        lowest_that_passes = jnp.where(passes, contenders, jnp.inf).min(1)
        just_above = jnp.minimum(jnp.nextafter(best_that_fails + _TINY, jnp.inf), lowest_that_passes)
        return jnp.where(is_beyond, just_above, cut), is_beyond & ~passes.any(1)


class MinP(Cut):
    """Keeps the tokens that have at least `min_p` times the best one's probability."""

    def apply(self, scores: Scores, rows: Rows) -> Scores:
        cut = scores.best(rows.shards) + scores.temperature * jnp.log(rows.settings.min_p)
        return scores._replace(cut=jnp.maximum(scores.cut, cut))


# Steps that change the logits come before the temperature, and steps that cut come after it.
PROCESSORS: tuple[LogitsProcessor, ...] = (
    Rarely(MinTokens(), LogitBias(), Penalties()),
    Temperature(),
    Leaders(),
    TopK(),
    TopP(),
    MinP(),
)


def changes_choice(settings: Sampling) -> Bool[Array, "*rows"]:
    """The rows whose token may be another than their best logit's. The settings may also be those on the host."""
    changed = settings.temperature < 0  # none
    for processor in PROCESSORS:
        changed |= processor.changes_choice(settings)
    return changed


def process(logits: Float[Array, "rows tokens"], rows: Rows) -> Float[Array, "rows tokens"]:
    """Run every step. The result is in the logits' units, and `-inf` where cut. Tokens that tie at a cut all stay."""
    count = logits.shape[0]
    scores = Scores(logits, temperature=jnp.ones(count, jnp.float32), cut=jnp.full(count, -jnp.inf, jnp.float32))
    for processor in PROCESSORS:
        scores = processor.apply(scores, rows)
    cut = jnp.minimum(scores.cut, scores.best(rows.shards))  # the best token always stays
    return jnp.where(scores.logits >= cut[:, None], scores.logits, -jnp.inf)


def _columns(scores: Scores, rows: Rows) -> int:
    return scores.logits.shape[1] * rows.shards.count


def _searches_beyond_leaders(scores: Scores, rows: Rows) -> bool:
    return rows.exact != "nothing" and _columns(scores, rows) > _LEADERS


def _bisect_where(
    is_wanted: Bool[Array, "rows"],
    cut: Float[Array, "rows"],
    scores: Scores,
    weight: Callable[[], Array],
    needed: Float[Array, "rows"],
    rows: Rows,
) -> Float[Array, "rows"]:
    """Where it is wanted, replace `cut` with the highest value that has `needed` weight at or above it.

    That value is found bit by bit, which is far cheaper than a sort.
    """
    sign = jnp.uint32(1 << 31)

    def to_float(rank: Array) -> Array:
        """Maps unsigned integers onto floats in rising order."""
        value = lax.bitcast_convert_type(jnp.where(rank >= sign, rank ^ sign, ~rank), jnp.float32)
        return jnp.where(jnp.isnan(value), jnp.where(rank >= sign, jnp.inf, -jnp.inf), value)

    def bisect() -> Array:
        weights = weight()

        def try_bit(index: Array, rank: Array) -> Array:
            trial = rank | (sign >> index.astype(jnp.uint32))
            weight_above = rows.shards.sum(jnp.where(scores.logits >= to_float(trial)[:, None], weights, 0).sum(1))
            return jnp.where(weight_above >= needed, trial, rank)

        start = jnp.zeros(len(cut), jnp.uint32)
        rank = lax.fori_loop(0, 32, try_bit, start, unroll=mode_of(rows.batch).avoids_loops)
        return jnp.where(is_wanted, to_float(rank), cut)

    return lax.cond(rows.shards.any(is_wanted), bisect, lambda: cut)
