"""What the stages of a round know about its requests."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from forest_jax.config.schema import INT32_MAX
from forest_jax.config.sections import MAX_BIASES, SamplingParams
from forest_jax.forest.subtypes import HasPrivateSubtype, private_subtype

MAX_BANNED_STOPS = 64  # stop tokens of a request with `min_tokens`


class TokenLists(NamedTuple):
    """The tokens that a request's settings name. Both lists are padded with -1.

    Attributes:
        biased: the tokens of its `logit_bias`.
        bias: what is added to the logit of each.
        stop_ids: the tokens that its `min_tokens` bans.
    """

    biased: Int[Array, "requests biases"]
    bias: Float[Array, "requests biases"]
    stop_ids: Int[Array, "requests stops"]

    @classmethod
    def of(cls, params: SamplingParams, stop_ids: Iterable[int]) -> "TokenLists":
        """One request's, on the host."""
        # A request that is refused for its ids gets here too.
        biased = [min(token, INT32_MAX) for token in params.logit_bias]
        banned = sorted(stop_ids) if params.min_tokens else []
        return cls._make(
            [
                np.array(biased + [-1] * (MAX_BIASES - len(biased)), np.int32),
                np.array([*params.logit_bias.values()] + [0] * (MAX_BIASES - len(biased)), np.float32),
                np.array(banned + [-1] * (MAX_BANNED_STOPS - len(banned)), np.int32),
            ]
        )


def salt_digest(params: SamplingParams) -> bytes:
    """What stands for a request's `cache_salt`: 32 bytes, or none without a salt."""
    if params.cache_salt is None:
        return b""
    return hashlib.blake2s(params.cache_salt.encode(errors="surrogatepass")).digest()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sampling:
    """Each request's settings, as arrays so that no value causes a compile.

    The last four are None in a round that is compiled for requests which use none of them. `salt` is 64 bits of the
    hash of a `cache_salt`, and zeros for a request without one.
    """

    seed: UInt32[Array, "requests 2"]
    temperature: Float[Array, "requests"]
    top_k: Int[Array, "requests"]
    top_p: Float[Array, "requests"]
    min_p: Float[Array, "requests"]
    repetition_penalty: Float[Array, "requests"]
    presence_penalty: Float[Array, "requests"]
    frequency_penalty: Float[Array, "requests"]
    wants_logprobs: Bool[Array, "requests"]
    is_biased: Bool[Array, "requests"] | None = None
    min_tokens: Int[Array, "requests"] | None = None
    salt: Int[Array, "requests 2"] | None = None
    lists: TokenLists | None = None

    @classmethod
    def of(cls, params: SamplingParams, seed: tuple[int, int], stop_ids: Iterable[int] = ()) -> "Sampling":
        """One request's settings on the host, without the axis of requests."""
        can_stop = params.stop or params.stop_token_ids or not params.ignore_eos
        settings: dict[str, Any] = {
            "seed": np.array(seed, np.uint32),
            "temperature": np.float32(params.temperature),
            "top_k": np.int32(params.top_k),
            "top_p": np.float32(params.top_p),
            "min_p": np.float32(params.min_p),
            "repetition_penalty": np.float32(params.repetition_penalty),
            "presence_penalty": np.float32(params.presence_penalty),
            "frequency_penalty": np.float32(params.frequency_penalty),
            "wants_logprobs": np.bool_(params.logprobs is not None),
            "is_biased": np.bool_(bool(params.logit_bias)),
            "min_tokens": np.int32(params.min_tokens if can_stop else 0),
            "salt": np.frombuffer(salt_digest(params) or bytes(8), np.int32, count=2),
            "lists": TokenLists.of(params, stop_ids),
        }
        return cls(**settings)

    def without_optional(self) -> "Sampling":
        """The settings as a greedy round has them."""
        return replace(self, is_biased=None, min_tokens=None, salt=None, lists=None)


class DraftThresholds(NamedTuple):
    """What the host asks of a round under `forest.budget: auto`.

    Attributes:
        floor: the log priority that the k-th best candidate needs to be verified.
        stop_below: the chance that a request's frontier needs to be worth another level.
    """

    floor: Float[Array, "best"]
    stop_below: Float[Array, ""]


class Mode(NamedTuple):
    """What is known of a round when its program is traced.

    Attributes:
        greedy: whether every request takes its best logit, wants no log probabilities and has no salt, so nothing else
            is compiled.
        platform: `cpu`, `gpu` or `tpu`. Where it is not known, the forms that suit any device are used.
    """

    greedy: bool = False
    platform: str | None = None

    @property
    def avoids_loops(self) -> bool:
        """On a GPU a loop ends the CUDA graph, and the host must wait for each of its conditions."""
        return self.platform == "gpu"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch(metaclass=HasPrivateSubtype):
    """The requests of one round, padded to a bucket with requests of length 0.

    Attributes:
        slot: a request's index in per-request state, the same in every round. Out of range for padding.
        text: its prompt and output. Only the first `length` tokens mean anything.
        length: its known tokens, of which the last is the anchor.
        prompt_length: how many of them are the prompt.
        cached: how many of them the target's cache holds. After a hit in the prefix cache, it starts above 0.
        drafted: how many of them the drafter has consumed: 0 for a new or a preempted request, unless `is_paged`.
        room: the greatest depth of candidate that it can use; -1 if more of its prompt follows this round.
        page_table: its pages, which cover `length + room` tokens. A drafter's cache uses the same numbers.
        sampling: its settings.
    """

    slot: Int[Array, "requests"]
    text: Int[Array, "requests context"]
    length: Int[Array, "requests"]
    prompt_length: Int[Array, "requests"]
    cached: Int[Array, "requests"]
    drafted: Int[Array, "requests"]
    room: Int[Array, "requests"]
    page_table: Int[Array, "requests max_pages"]
    sampling: Sampling

    @property
    def anchor_token(self) -> Int[Array, "requests"]:
        """Each request's newest token."""
        return self.text[jnp.arange(self.length.shape[0]), jnp.maximum(self.length - 1, 0)]


@private_subtype
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SteeredBatch(Batch):
    """A batch with what the engine tells the sampler and the beam search, through whichever drafter runs them.

    Attributes:
        calibration: the slope and intercept that correct each request's edges, under `drafter.calibrate`.
        terms: the round's thresholds, if its budget is automatic.
        mode: what the round's program is specialised for.
        forced: the tokens that a grammar forces after each anchor, padded with -1.
    """

    calibration: Float[Array, "requests 2"] | None = None
    terms: DraftThresholds | None = None
    mode: Mode | None = field(default=None, metadata={"static": True})
    forced: Int[Array, "requests depth"] | None = None


def calibration_of(batch: Batch) -> Float[Array, "requests 2"] | None:
    """Each request's slope and intercept, if its edges are calibrated."""
    return batch.calibration if isinstance(batch, SteeredBatch) else None


def thresholds_of(batch: Batch) -> DraftThresholds | None:
    """The round's thresholds, if its budget is automatic."""
    return batch.terms if isinstance(batch, SteeredBatch) else None


def mode_of(batch: Batch) -> Mode:
    """What the round's program is specialised for. A batch that no engine made may ask for anything."""
    return (batch.mode if isinstance(batch, SteeredBatch) else None) or Mode()


def forced_of(batch: Batch) -> Int[Array, "requests depth"] | None:
    """The tokens that must follow each anchor, if the round may have a grammar."""
    return batch.forced if isinstance(batch, SteeredBatch) else None


def with_forced(batch: Batch, forced: Int[Array, "requests depth"] | None) -> Batch:
    """The same batch, for a search that follows these tokens first."""
    values: dict[str, Any] = vars(batch) | {"forced": forced}
    return SteeredBatch(**values)


def with_calibration(batch: Batch, calibration: Float[Array, "requests 2"]) -> Batch:
    """The same batch, for a search whose edges are calibrated."""
    values: dict[str, Any] = vars(batch) | {"calibration": calibration}
    return SteeredBatch(**values)
