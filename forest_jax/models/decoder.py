"""The decoder of every family. One read-only forward serves prefill, decoding, verifying and drafting."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from forest_jax.models.architecture import (
    AttentionSpec,
    GatedDeltaSpec,
    LayerEmbeddingSpec,
    LayerSpec,
    MambaSpec,
    MLPSpec,
    MoESpec,
    ParallelSpec,
    Sublayer,
)
from forest_jax.models.cache import Cache, Capacity, Layout, Pending, WindowMap
from forest_jax.models.layers.attention import Attention
from forest_jax.models.layers.builder import Builder
from forest_jax.models.layers.experts import MoE
from forest_jax.models.layers.fusion import computed_once
from forest_jax.models.layers.layer_embeddings import EmbeddingGate, LayerEmbeddings
from forest_jax.models.layers.linear import Linear, all_reduce
from forest_jax.models.layers.mlp import MLP
from forest_jax.models.layers.norm import RMSNorm
from forest_jax.models.layers.recurrent import GatedDeltaNet, Mamba2, Recurrent
from forest_jax.models.layers.rows import Earlier, Rows
from forest_jax.models.loading.weights import Part
from pallas_kernels import native
from pallas_kernels.tree_attention.layout import MASKED

HEAD_WEIGHT = "lm_head.weight"

_MIXERS: dict[type, Any] = {
    AttentionSpec: Attention,
    GatedDeltaSpec: GatedDeltaNet,
    LayerEmbeddingSpec: EmbeddingGate,
    MambaSpec: Mamba2,
    MLPSpec: MLP,
    MoESpec: MoE,
}


def scaled(x: Float[Array, "*shape"], multiplier: float) -> Float[Array, "*shape"]:
    """Multiply, but leave a multiplier of 1 out of the program."""
    return x if multiplier == 1 else x * multiplier


def soft_cap(logits: Float[Array, "*shape"], cap: float | None) -> Float[Array, "*shape"]:
    """Bound logits smoothly by `cap`, if there is one."""
    return logits if cap is None else cap * jnp.tanh(logits / cap)


Mix = Callable[[Any, Array], Array]  # runs the mixer that has a cache on its normed input
LayerEmbedding = Float[Array, "rows size"] | None


class Step(nnx.Module):
    """A sublayer's mixer between its norms. On a mesh, a mixer that is split has one sum over the devices."""

    def __init__(self, builder: Builder, layer: str, spec: Sublayer) -> None:
        self.dtype = builder.dtype
        self.tensor_parallel = builder.tensor_parallel

        def norm(name: str | None) -> RMSNorm | None:
            return None if name is None else RMSNorm(builder, f"{layer}.{name}", builder.architecture.hidden_size)

        self.norm_before = norm(spec.norm_before)
        self.mixer: Any
        if isinstance(spec.mixer, ParallelSpec):
            self.mixer = nnx.List([Step(builder, layer, branch) for branch in spec.mixer.branches])
        else:
            self.mixer = _MIXERS[type(spec.mixer)](builder, f"{layer}.{spec.name}", spec.mixer)
        self.norm_after = norm(spec.norm_after)

    def __call__(
        self, x: Float[Array, "rows hidden"], live_rows: Int[Array, ""], mix: Mix, embedding: LayerEmbedding
    ) -> Float[Array, "rows hidden"]:
        mixer = self.mixer
        inputs = x if self.norm_before is None else self.norm_before(x)
        if isinstance(mixer, nnx.List):
            output = functools.reduce(jnp.add, [branch(inputs, live_rows, mix, embedding) for branch in mixer])
        elif isinstance(mixer, EmbeddingGate):
            assert embedding is not None
            output = mixer(inputs, embedding, live_rows)
        else:
            term = mix(mixer, inputs) if isinstance(mixer, Attention | Recurrent) else mixer(inputs, live_rows)
            output = all_reduce(term, self.tensor_parallel, self.dtype)
        return output if self.norm_after is None else self.norm_after(output)


class Block(nnx.Module):
    """One layer of residual steps."""

    def __init__(self, builder: Builder, name: str, spec: LayerSpec) -> None:
        self.tensor_parallel = builder.tensor_parallel
        self.residual_multiplier = builder.architecture.residual_multiplier
        self.has_cache = spec.cache is not None
        self.steps = nnx.List([Step(builder, name, sublayer) for sublayer in spec.sublayers])
        scale = Part.whole(f"{name}.{spec.output_scale}", 1)
        self.output_scale = builder.parameter([scale], "whole") if spec.output_scale else None

    @property
    def mixers(self) -> list[Any]:
        """What each step computes."""
        return [step.mixer for step in self.steps]

    @property
    def stateful(self) -> Attention | Recurrent | None:
        """The mixer that has a cache, if there is one."""
        return self.mixers[0] if self.has_cache else None

    @jax.jit  # so that equal layers are traced once
    def __call__(
        self, x: Float[Array, "rows hidden"], rows: Rows, cache: Any, buffer: Any, embedding: LayerEmbedding = None
    ) -> tuple[Float[Array, "rows hidden"], Any]:
        """The residual stream after the layer, and what the layer needs to commit the rows."""
        pending: Any = None

        def mix(mixer: Attention | Recurrent, normed: Array) -> Array:
            nonlocal pending
            term, pending = mixer(normed, rows, cache, buffer)
            return term

        x = self.apply(x, rows.live, mix, embedding)
        return x, pending if self.has_cache else None

    def apply(
        self, x: Float[Array, "rows hidden"], live_rows: Int[Array, ""], mix: Mix, embedding: LayerEmbedding = None
    ) -> Float[Array, "rows hidden"]:
        """Run the layer, with `mix` as the way to run its attention or its recurrent mixer."""
        for step in self.steps:
            x += scaled(step(x, live_rows, mix, embedding), self.residual_multiplier)
            if self.tensor_parallel.count == 1:  # with no all-reduce between them, the product's kernel can then add
                x = computed_once(x)
        return x if self.output_scale is None else x * self.output_scale.get_value()


class Decoder(nnx.Module):
    """A causal language model."""

    def __init__(self, builder: Builder) -> None:
        architecture = builder.architecture
        self.architecture = architecture
        self.dtype = builder.dtype
        self.backends = builder.backends
        self.is_native = builder.is_native
        self.kv_dtype = builder.kv_dtype
        self.recipe = builder.quantizer.recipe
        self.tensor_parallel = builder.tensor_parallel

        def token_table(tensor: str) -> Linear:
            weight = Part.whole(tensor, architecture.vocab_size, architecture.hidden_size)
            return Linear(builder, [weight], ("vocabulary", "hidden"))

        names = architecture.names
        self.embedding = token_table(names.embedding_weight)
        per_layer = architecture.first(LayerEmbeddingSpec)
        self.layer_embeddings = LayerEmbeddings(builder, per_layer) if per_layer else None
        self.blocks = nnx.List(
            [Block(builder, f"{names.prefixes[0]}.layers.{i}", layer) for i, layer in enumerate(architecture.layers)]
        )
        self.norm = RMSNorm(builder, names.final_norm, architecture.hidden_size)
        self.head = None if architecture.tied_head else token_table(HEAD_WEIGHT)

    def __call__(
        self, tokens: Int[Array, "rows"], layout: Layout, cache: Cache, earlier: tuple[Pending, Earlier] | None = None
    ) -> tuple[Float[Array, "rows hidden"], Pending]:
        """The hidden states before the final norm, and what each layer needs to commit the rows.

        With `earlier`, the rows join those of other forwards in buffers from `empty_pending`, which are returned.
        """
        streams, pending = self.streams(tokens, layout, cache, earlier)
        return streams[-1], pending

    def streams(
        self, tokens: Int[Array, "rows"], layout: Layout, cache: Cache, earlier: tuple[Pending, Earlier] | None = None
    ) -> tuple[list[Float[Array, "rows hidden"]], Pending]:
        """The same, but with the residual stream at the embedding and after every layer."""
        no_buffers = (None,) * len(self.blocks)
        buffers, places = earlier or (no_buffers, None)
        x = self._embed(tokens)

        # Layers with the same rotary positions share their sines and cosines.
        ropes = [layer.rope for layer in self.architecture.layers]
        rows = Rows.of(cache.locate(layout), None, places)
        rows_by_rope = {
            rope: rows.with_rope(rope and rope.for_context(cache.max_context)) for rope in dict.fromkeys(ropes)
        }

        embeddings = self.layer_embeddings(tokens, x, rows.live) if self.layer_embeddings else None

        streams = [x]
        pending: list[Any] = []
        for index, (block, layer) in enumerate(zip(self.blocks, self.architecture.layers, strict=True)):
            if layer.kv_source is None:
                layer_cache, buffer = cache.layers[index], buffers[index]
            else:
                layer_cache, buffer = cache.layers[layer.kv_source], pending[layer.kv_source]
            embedding = None if embeddings is None else embeddings[:, index]
            x, layer_pending = block(x, rows_by_rope[layer.rope], layer_cache, buffer, embedding)
            streams.append(x)
            pending.append(layer_pending)
        return streams, tuple(pending)

    def _embed(self, tokens: Int[Array, "rows"]) -> Float[Array, "rows hidden"]:
        x = self.embedding.lookup(tokens)
        multiplier = self.architecture.embedding_multiplier
        if multiplier == 1 or not self.is_native:
            return scaled(x, multiplier)
        # XLA would fuse this product into the first residual sum for some numbers of rows, and round it for others.
        return native.weighted_sum(x, jnp.full((len(x), 1), multiplier), jnp.arange(len(x))[:, None])

    @property
    def weight_type(self) -> str:
        """The name of its matrices' format, such as `bfloat16` or `int8`."""
        return self.recipe.name if self.recipe else self.dtype.name

    @property
    def output(self) -> Linear:
        """The matrix that gives the logits."""
        return self.embedding if self.head is None else self.head

    def head_input(self, hidden: Float[Array, "rows hidden"]) -> Float[Array, "rows hidden"]:
        """What `output` multiplies to give the logits before their `soft_cap`. It holds their multiplier."""
        return scaled(self.norm(hidden), self.architecture.logit_multiplier)

    def logits(
        self, hidden: Float[Array, "rows hidden"], live_rows: Int[Array, ""], vocab_size: int
    ) -> Float[Array, "rows columns"]:
        """This device's columns of the logits. Tokens from `vocab_size` on are padding: left out, or else masked."""
        cap = self.architecture.logit_cap
        if self.tensor_parallel.count == 1:
            return soft_cap(self.output(self.head_input(hidden), live_rows, vocab_size), cap)
        logits = soft_cap(self.output(self.head_input(hidden), live_rows), cap)
        return jnp.where(self.tensor_parallel.columns(logits) < vocab_size, logits, MASKED)

    def empty_cache(self, capacity: Capacity) -> Cache:
        """One device's pages and states."""
        mixers = (block.stateful for block in self.blocks)
        layers = tuple(mixer.empty_cache(capacity) if mixer else None for mixer in mixers)
        windows = WindowMap.empty(self.architecture, capacity)
        return Cache(layers, self.backends.scan, self.backends.attention, windows, max_context=capacity.max_context)

    def empty_pending(self, places: int) -> Pending:
        """Buffers for the rows of several forwards."""
        mixers = (block.stateful for block in self.blocks)
        return tuple(mixer.empty_buffer(places) if mixer else None for mixer in mixers)
