"""A mixture of experts. Each device holds some whole experts, and runs the rows that chose them."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from forest_jax.forest.selection import top_k
from forest_jax.models.architecture import MoESpec, SigmoidRouting
from forest_jax.models.layers.builder import Builder
from forest_jax.models.layers.linear import GroupedLinear, Linear
from forest_jax.models.layers.mlp import MLP, activate, down_part, up_parts
from forest_jax.models.layers.norm import RMSNorm
from forest_jax.models.loading.weights import Part
from pallas_kernels import native


class Router(nnx.Module):
    """Chooses each row's experts and their weights."""

    def __init__(self, builder: Builder, name: str, spec: MoESpec) -> None:
        self.spec = spec
        self.is_native = builder.is_native
        hidden = builder.architecture.hidden_size
        weight = Part.whole(f"{name}.weight", spec.experts, hidden)
        dtype = jnp.dtype("float32") if spec.sigmoid else builder.dtype
        self.scores = Linear(builder, [weight], ("whole", "hidden"), bias=spec.router_bias, dtype=dtype)
        bias = Part.whole(f"{name}.e_score_correction_bias", spec.experts)
        self.bias = builder.parameter([bias], "whole") if spec.sigmoid else None
        self.norm = RMSNorm(builder, f"{name}.norm", hidden) if spec.own_norms else None
        scales = Part.whole(f"{name}.per_expert_scale", spec.experts)
        self.expert_scales = builder.parameter([scales], "whole") if spec.own_norms else None

    def __call__(
        self, x: Float[Array, "rows hidden"], live_rows: Int[Array, ""]
    ) -> tuple[Int[Array, "rows chosen"], Float[Array, "rows chosen"]]:
        if self.norm is not None:
            x = self.norm(x) * x.shape[1] ** -0.5
        logits = self.scores(x, live_rows)
        routing = self.spec.sigmoid
        if routing is None:
            scores = native.softmax(logits) if self.is_native else jax.nn.softmax(logits)
            ranks = scores
        else:
            assert self.bias is not None
            scores = jax.nn.sigmoid(logits)
            ranks = _in_best_groups(scores + self.bias.get_value(), routing)
        _, expert = top_k(ranks, self.spec.chosen)
        weight = jnp.take_along_axis(scores, expert, axis=1)
        if self.spec.normalise:
            # XLA's sum has an order that depends on the number of rows.
            total = sum(jnp.unstack(weight, axis=1), start=jnp.zeros(())) if self.is_native else weight.sum(1)
            weight /= total[:, None] + 1e-20
        if routing is not None:
            weight *= routing.scale
        if self.expert_scales is not None:
            weight *= self.expert_scales.get_value()[expert]
        return expert, weight


def _in_best_groups(ranks: Float[Array, "rows experts"], routing: SigmoidRouting) -> Float[Array, "rows experts"]:
    """Rule out the experts of all but the best groups. A group's merit is the sum of its two best ranks."""
    if routing.chosen_groups >= routing.groups:
        return ranks
    experts = ranks.shape[1]
    group_size = experts // routing.groups
    best_two, _ = top_k(ranks.reshape(-1, group_size), min(group_size, 2))
    merit = best_two.sum(1).reshape(-1, routing.groups)
    _, best_groups = top_k(merit, routing.chosen_groups)
    is_allowed = (best_groups[..., None] == jnp.arange(experts) // group_size).any(1)
    return jnp.where(is_allowed, ranks, -jnp.inf)


class MoE(nnx.Module):
    """A sublayer of experts, which gives this device's term of the output."""

    def __init__(self, builder: Builder, name: str, spec: MoESpec) -> None:
        self.spec = spec
        self.tensor_parallel = builder.tensor_parallel
        self.is_native = builder.is_native
        hidden = builder.architecture.hidden_size
        width = spec.latent_size or hidden

        self.router = Router(builder, f"{name}.gate", spec)
        experts = [f"{name}.experts.{index}" for index in range(spec.experts)]
        up = [part for expert in experts for part in up_parts(expert, spec.expert, width)]
        down = [down_part(expert, spec.expert, width) for expert in experts]
        self.up = GroupedLinear(builder, up, spec.experts, ("whole", "hidden"))
        self.down = GroupedLinear(builder, down, spec.experts, ("hidden", "whole"))

        def biases(parts: list[Part]) -> nnx.Param:
            return builder.parameter([part.bias for part in parts], "experts", "whole", experts=spec.experts)

        self.up_bias = biases(up) if spec.expert.bias else None
        self.down_bias = biases(down) if spec.expert.bias else None
        self.norm = RMSNorm(builder, f"{name}.norm", hidden) if spec.own_norms else None

        shared = spec.shared
        bias = shared is not None and shared.mlp.bias

        def unsplit(kind: str, outputs: int, inputs: int, *, partial: bool = False) -> Linear:
            return Linear.whole(builder, f"{name}.{kind}", outputs, inputs, bias=bias, partial=partial)

        self.shared = MLP(builder, f"{name}.{shared.name}", shared.mlp) if shared else None
        self.shared_gate = unsplit(shared.gate, 1, hidden) if shared and shared.gate else None
        self.narrow = unsplit("fc1_latent_proj", width, hidden) if spec.latent_size else None
        self.widen = unsplit("fc2_latent_proj", hidden, width, partial=True) if spec.latent_size else None

    def __call__(self, x: Float[Array, "rows hidden"], live_rows: Int[Array, ""]) -> Float[Array, "rows hidden"]:
        expert, weight = self.router(x, live_rows)
        if self.norm is not None:
            x = self.norm(x)
        latent = x if self.narrow is None else self.narrow(x, live_rows)
        y = self._routed(latent, expert, weight, live_rows)
        if self.widen is not None:
            y = self.widen(y, live_rows)
        if self.shared is None:
            return y
        gate = 1 if self.shared_gate is None else jax.nn.sigmoid(self.shared_gate(x, live_rows))
        return y + gate * self.shared(x, live_rows)

    def _routed(
        self,
        x: Float[Array, "rows width"],
        expert: Int[Array, "rows chosen"],
        weight: Float[Array, "rows chosen"],
        live_rows: Int[Array, ""],
    ) -> Float[Array, "rows width"]:
        """Sort the choices by expert, with those for other devices and for padding last, where they cost nothing."""
        local_experts = self.spec.experts // self.tensor_parallel.count
        shard, local_expert = jnp.divmod(expert, local_experts)
        is_here = (shard == self.tensor_parallel.index) & (jnp.arange(x.shape[0]) < live_rows)[:, None]
        group = jnp.where(is_here, local_expert, local_experts).ravel()
        order = jnp.argsort(group)
        offsets = (group < jnp.arange(local_experts + 1)[:, None]).sum(1, dtype=jnp.int32)

        def with_bias(product: Array, bias: nnx.Param | None) -> Array:
            return product if bias is None else product + jnp.take(bias.get_value(), group[order], 0, mode="clip")

        projected = with_bias(self.up(x[order // self.spec.chosen], offsets), self.up_bias)
        activated = activate(projected, self.spec.expert, offsets[-1], self.is_native)
        by_expert = with_bias(self.down(activated, offsets), self.down_bias)
        place = jnp.argsort(order).reshape(is_here.shape)
        if self.is_native:
            return native.weighted_sum(by_expert, weight, jnp.where(is_here, place, -1))
        return jnp.where(is_here[..., None], weight[..., None] * by_expert[place], 0).sum(1)
