"""The parts of a decoder. Activations stay in float32 and are rounded to the model's dtype to be multiplied."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from forest_jax.models.backends import Backends
from pallas_kernels import native
from pallas_kernels.tree_attention.layout import precision_for


class WeightSpec(NamedTuple):
    """One parameter: the checkpoint's tensors that it stacks along their first axis, and how it is stored."""

    tensors: dict[str, tuple[int, ...]]
    dtype: jnp.dtype
    packed: bool = False


@dataclass(frozen=True)
class Builder:
    """What a layer needs to make its parameters. `fetch` may read them, invent them or only give their shapes."""

    fetch: Callable[[WeightSpec], Array]
    dtype: jnp.dtype
    backends: Backends

    @property
    def is_native(self) -> bool:
        """Whether the products, and the small steps between them, use the C++ kernels."""
        return self.backends.matmul == "native"

    def vector(self, sizes: dict[str, int]) -> nnx.Param:
        """Norm weights or biases, in float32."""
        return nnx.Param(self.fetch(WeightSpec({name: (size,) for name, size in sizes.items()}, jnp.dtype("float32"))))


class Linear(nnx.Module):
    """Projections of one input, fused into one product. `outputs` maps their names to their widths."""

    def __init__(self, builder: Builder, inputs: int, outputs: dict[str, int], *, bias: bool = False) -> None:
        self.dtype, self.packed = builder.dtype, builder.is_native
        self.inputs, self.outputs = inputs, sum(outputs.values())
        tensors: dict[str, tuple[int, ...]] = {f"{name}.weight": (size, inputs) for name, size in outputs.items()}
        self.weight = nnx.Param(builder.fetch(WeightSpec(tensors, self.dtype, self.packed)))
        self.bias = builder.vector({f"{name}.bias": size for name, size in outputs.items()}) if bias else None

    def __call__(
        self, x: Float[Array, "rows inputs"], live_rows: Int[Array, ""], outputs: int | None = None
    ) -> Float[Array, "rows outputs"]:
        """Rows from `live_rows` on are padding, which a kernel may skip. `outputs` keeps only the first columns."""
        weight, outputs = self.weight.get_value(), outputs or self.outputs
        if self.packed:
            y = native.matmul(x, weight, live_rows, outputs=self.outputs, dtype=self.dtype)
        else:
            y = lax.platform_dependent(x.astype(self.dtype), weight, cpu=_padded_product, default=_product)
        return (y if self.bias is None else y + self.bias.get_value())[:, :outputs]

    def lookup(self, index: Int[Array, "rows"]) -> Float[Array, "rows inputs"]:
        """Rows of the weight, for use as an embedding."""
        weight, index = self.weight.get_value(), jnp.clip(index, 0, self.outputs - 1)
        rows = native.weight_rows(weight, index, self.dtype)[:, : self.inputs] if self.packed else weight[index]
        return rows.astype(jnp.float32)


def _product(x: Float[Array, "rows inputs"], weight: Float[Array, "outputs inputs"]) -> Float[Array, "rows outputs"]:
    return jnp.einsum("ri,oi->ro", x, weight, precision=precision_for(x.dtype), preferred_element_type=jnp.float32)


def _padded_product(
    x: Float[Array, "rows inputs"], weight: Float[Array, "outputs inputs"]
) -> Float[Array, "rows outputs"]:
    """On JAX 0.10, XLA's CPU product is ten times slower for one 16-bit row than for four."""
    rows = x.shape[0]
    return _product(jnp.pad(x, ((0, max(4 - rows, 0)), (0, 0))), weight)[:rows]


class RMSNorm(nnx.Module):
    """Root-mean-square normalisation of the last axis."""

    def __init__(self, builder: Builder, name: str, size: int, epsilon: float) -> None:
        self.epsilon, self.is_native = epsilon, builder.is_native
        self.weight = builder.vector({f"{name}.weight": size})

    def __call__(self, x: Float[Array, "*rows size"]) -> Float[Array, "*rows size"]:
        if self.is_native:
            return native.rms_norm(x, self.weight.get_value(), self.epsilon)
        return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.epsilon) * self.weight.get_value()


class MLP(nnx.Module):
    """The gated feed-forward network."""

    def __init__(self, builder: Builder, name: str, hidden_size: int, size: int, *, bias: bool) -> None:
        self.is_native = builder.is_native
        self.gate_up = Linear(builder, hidden_size, {f"{name}.gate_proj": size, f"{name}.up_proj": size}, bias=bias)
        self.down = Linear(builder, size, {f"{name}.down_proj": hidden_size}, bias=bias)

    def __call__(self, x: Float[Array, "rows hidden"], live_rows: Int[Array, ""]) -> Float[Array, "rows hidden"]:
        both = self.gate_up(x, live_rows)
        if self.is_native:
            return self.down(native.swiglu(both, live_rows), live_rows)
        gate, up = jnp.split(both, 2, axis=1)
        return self.down(jax.nn.silu(gate) * up, live_rows)
