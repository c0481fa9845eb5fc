"""The logits processors that change logits, and so come before the temperature and the cuts."""

import functools
import operator

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from forest_jax.forest.batch import Sampling
from forest_jax.forest.sampling.biasing import bias_of_columns, stops_among_columns
from forest_jax.forest.sampling.counting import count_in_rows, count_in_texts, local_columns
from forest_jax.forest.sampling.step import LogitsProcessor, Rows, Scores
from pallas_kernels.tree_attention.layout import MASKED


class Rarely(LogitsProcessor):
    """Steps that change the logits for few requests. One test skips them all, since each test may copy the logits."""

    def __init__(self, *steps: LogitsProcessor) -> None:
        self._steps = steps

    def changes_choice(self, settings: Sampling) -> Bool[Array, "*rows"] | bool:
        return functools.reduce(operator.or_, (step.changes_choice(settings) for step in self._steps))

    def apply(self, scores: Scores, rows: Rows) -> Scores:
        def changed() -> Array:
            return functools.reduce(lambda scores, step: step.apply(scores, rows), self._steps, scores).logits

        is_wanted = jnp.asarray(self.changes_choice(rows.settings))
        return scores.with_logits(lax.cond(rows.shards.any(is_wanted), changed, lambda: scores.logits))


class MinTokens(LogitsProcessor):
    """Bans the stop tokens until output and path have `min_tokens`, unless a constraint allows nothing else."""

    def changes_choice(self, settings: Sampling) -> Bool[Array, "*rows"] | bool:
        return settings.min_tokens is not None and settings.min_tokens > 0

    def apply(self, scores: Scores, rows: Rows) -> Scores:
        logits = scores.logits
        lists = rows.batch.sampling.lists
        min_tokens = rows.settings.min_tokens
        if lists is None or min_tokens is None:
            return scores
        is_early = (min_tokens > 0) & (rows.position - rows.batch.prompt_length[rows.request] < min_tokens)

        def without_stops() -> Array:
            is_stop = stops_among_columns(lists, rows.request, logits.shape[1], rows.shortlist, rows.shards)
            others = jnp.where(is_stop, -jnp.inf, logits)
            can_go_on = rows.shards.max(others.max(1)) > MASKED
            return jnp.where((is_early & can_go_on)[:, None], others, logits)

        return scores.with_logits(lax.cond(rows.shards.any(is_early), without_stops, lambda: logits))


class LogitBias(LogitsProcessor):
    """Adds `logit_bias`. No bias is large enough to move a forbidden token's logit."""

    def changes_choice(self, settings: Sampling) -> Bool[Array, "*rows"] | bool:
        return settings.is_biased is not None and settings.is_biased

    def apply(self, scores: Scores, rows: Rows) -> Scores:
        logits = scores.logits
        lists = rows.batch.sampling.lists
        if lists is None:
            return scores

        def biased() -> Array:
            return logits + bias_of_columns(lists, rows.request, logits.shape[1], rows.shortlist, rows.shards)

        return scores.with_logits(lax.cond(jnp.any(self.changes_choice(rows.settings)), biased, lambda: logits))


class Penalties(LogitsProcessor):
    """The repetition penalty counts prompt and output; presence and frequency count the output. A path is output."""

    def changes_choice(self, settings: Sampling) -> Bool[Array, "*rows"]:
        return (settings.repetition_penalty != 1) | (settings.presence_penalty != 0) | (settings.frequency_penalty != 0)

    def apply(self, scores: Scores, rows: Rows) -> Scores:
        logits = scores.logits
        settings = rows.settings

        def penalised() -> Array:
            in_prompt, in_output = self._counts(logits, rows)
            repetition = settings.repetition_penalty[:, None]
            repeated = jnp.where(logits > 0, logits / repetition, logits * repetition)
            lowered = jnp.where(in_prompt + in_output > 0, repeated, logits)
            lowered -= settings.presence_penalty[:, None] * (in_output > 0)
            return lowered - settings.frequency_penalty[:, None] * in_output

        return scores.with_logits(lax.cond(self.changes_choice(settings).any(), penalised, lambda: logits))

    def _counts(
        self, logits: Float[Array, "rows tokens"], rows: Rows
    ) -> tuple[Float[Array, "rows tokens"], Float[Array, "rows tokens"]]:
        """How often each column's token is in the row's prompt, and how often in its output."""
        batch = rows.batch
        place = jnp.arange(batch.text.shape[1])
        is_known = place < batch.length[:, None]
        is_output = place >= batch.prompt_length[:, None]
        parts = (is_known & ~is_output, is_known & is_output)
        tokens = rows.tokens(logits)
        if rows.shortlist is None:  # a whole text against a whole vocabulary is too many comparisons
            columns = logits.shape[1]
            column = local_columns(batch.text, columns, rows.shards)
            texts = jnp.stack([jnp.where(part, column, columns) for part in parts])
            counts = count_in_texts(texts.reshape(-1, place.shape[0]), columns)
            in_prompt, in_output = counts.reshape(2, -1, columns)[:, rows.request]
        else:
            prompt, output = (jnp.where(part, batch.text, -1)[rows.request] for part in parts)
            in_prompt = count_in_rows(prompt, tokens)
            in_output = count_in_rows(output, tokens)
        return in_prompt, in_output + count_in_rows(rows.path, tokens)
