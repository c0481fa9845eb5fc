"""Everything static about a decoder, whatever its family."""

import math
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float


@dataclass(frozen=True)
class Rope:
    """Rotary positions on a head's first `channels`. `llama3` says how long wavelengths are stretched, if at all."""

    theta: float
    channels: int
    llama3: tuple[float, ...] | None = None

    @property
    def frequencies(self) -> Float[np.ndarray, "half"]:
        """Radians a position, for each pair of channels."""
        exponent = np.arange(0, self.channels, 2, dtype=np.float32) / np.float32(self.channels)
        frequency = 1 / (self.theta ** exponent.astype(np.float64)).astype(np.float32)
        if self.llama3 is None:
            return frequency
        factor, low, high, original_context = self.llama3
        turns = original_context * frequency / (2 * math.pi)
        kept = np.clip((turns - low) / (high - low), 0, 1)
        return (frequency * (kept + (1 - kept) / factor)).astype(np.float32)


@dataclass(frozen=True)
class AttentionShape:
    """Grouped-query attention. If `gated`, the query projection also makes a gate for the output."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    gated: bool = False


@dataclass(frozen=True)
class RecurrentShape:
    """What the recurrent layers have in common. `taps` is the convolution's length."""

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    taps: int


@dataclass(frozen=True)
class DeltaShape(RecurrentShape):
    """Gated DeltaNet. If `interleaved`, its projections are stored fused, one key head after another."""

    interleaved: bool


@dataclass(frozen=True)
class MambaShape(RecurrentShape):
    """Mamba-2. Its groups are the key heads, and its state size is the key dimension."""

    bias: bool
    convolution_bias: bool
    step_limits: tuple[float, float]


@dataclass(frozen=True)
class MLPShape:
    """SwiGLU if `gated`, and otherwise a squared ReLU."""

    size: int
    gated: bool = True
    bias: bool = False


@dataclass(frozen=True)
class SigmoidRouting:
    """Experts are chosen by a biased sigmoid, from the best `chosen_groups` of `groups`."""

    groups: int
    chosen_groups: int
    scale: float


@dataclass(frozen=True)
class MoEShape:
    """A mixture of experts, routed by softmax unless `sigmoid` is set.

    Attributes:
        experts: how many there are.
        chosen: how many each row uses.
        expert: the shape of one.
        normalise: whether the chosen weights are scaled to add up to 1.
        shared: an expert that every row uses. Under softmax routing it has a gate of its own.
        sigmoid: the other kind of routing.
        latent_size: the narrower width in which the routed experts work, if they do.
    """

    experts: int
    chosen: int
    expert: MLPShape
    normalise: bool
    shared: MLPShape | None = None
    sigmoid: SigmoidRouting | None = None
    latent_size: int | None = None


MixerShape = AttentionShape | DeltaShape | MambaShape | MLPShape | MoEShape
Kind = TypeVar("Kind")


class Sublayer(NamedTuple):
    """One residual step, with the names that the checkpoint gives to its norm and its mixer."""

    norm: str
    mixer: str
    shape: MixerShape


class Names(NamedTuple):
    """Where a checkpoint keeps its tensors. It may use any of the prefixes."""

    prefixes: tuple[str, ...] = ("model",)
    embedding: str = "embed_tokens"
    norm: str = "norm"


@dataclass(frozen=True)
class Architecture:
    """A decoder. A layer has at most one sublayer with a cache, and that comes first."""

    vocab_size: int
    hidden_size: int
    layers: tuple[tuple[Sublayer, ...], ...]
    norm_epsilon: float
    norm_offset: float  # added to the stored weights of the norms
    rope: Rope | None
    max_positions: int
    tied_head: bool
    stored_dtype: str
    fp8_block: tuple[int, int] | None
    names: Names

    @property
    def is_recurrent(self) -> bool:
        """Whether any layer keeps a state in place of pages."""
        return self.first(RecurrentShape) is not None

    def first(self, kind: type[Kind]) -> Kind | None:
        """The shape of the first mixer of a kind. The others have the same sizes."""
        return next((part.shape for layer in self.layers for part in layer if isinstance(part.shape, kind)), None)
