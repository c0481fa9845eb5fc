"""Takes arrays that are split over a mesh's explicit axes, which `jax.make_mesh` makes by default.

On those, JAX refuses a gather or a scatter that does not say how its result is split.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

Tree = TypeVar("Tree")


def replicated(tree: Tree) -> Tree:
    """The arrays, whole on every device. Those that no explicit axis splits stay as they are."""

    def whole(array: Any) -> Any:
        mesh = splitting_mesh(array)
        return array if mesh is None else jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec()))

    return jax.tree.map(whole, tree)


def call_split_like_first(function: Callable[..., jax.Array], first: jax.Array, *others: Any) -> jax.Array:
    """Call a function of arrays, and leave it to the compiler how to split the work."""
    mesh = splitting_mesh((first, others))
    if mesh is None:
        return function(first, *others)
    sharding = NamedSharding(mesh, jax.typeof(first).sharding.spec)
    return jax.jit(jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=sharding))(first, *others)


def call_by_heads(
    function: Callable[..., Sequence[jax.Array]],
    arguments: Sequence[tuple[Any, int | None]],
    results: Sequence[tuple[int, jax.Array | None]],
    groups: int,
) -> Sequence[jax.Array]:
    """Call a kernel, which no compiler can split, on each device's share of the heads. All else is gathered.

    Args:
        function: takes the arguments in order, and returns its results in a sequence.
        arguments: each with the axis of its heads, or with None if it has none. The first says how heads are split.
        results: for each, the axis of its heads, and the array whose split it takes, if any.
        groups: how many sets of heads are independent. Devices that do not divide them each get all heads.
    """
    values = jax.tree.map(jnp.asarray, [value for value, _ in arguments])
    mesh = explicit_mesh(values)
    if mesh is None:
        return function(*values)
    first, heads_axis = arguments[0]
    names = jax.typeof(first).sharding.spec[heads_axis]
    if names and groups % math.prod(mesh.shape[name] for name in jax.tree.leaves(names)):
        names = None

    def along(axis: int | None) -> PartitionSpec:
        return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, names)

    def split(tree: Any, spec: PartitionSpec) -> Any:
        return jax.tree.map(lambda array: jax.sharding.reshard(array, NamedSharding(mesh, spec)), tree)

    given = tuple(along(axis) for _, axis in arguments)
    made = [along(axis) for axis, _ in results]
    wanted = [along(axis) if like is None else jax.typeof(like).sharding.spec for axis, like in results]
    on_each_device = jax.shard_map(
        lambda *shares: list(function(*shares)),
        mesh=mesh,
        in_specs=given,
        out_specs=made,
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )
    return jax.jit(lambda *values: list(map(split, on_each_device(*map(split, values, given)), wanted)))(*values)


def explicit_mesh(tree: Any) -> AbstractMesh | None:
    """The mesh with explicit axes that one of the arrays is on, split or not."""
    meshes = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if AxisType.Explicit in mesh.axis_types), None)


def splitting_mesh(tree: Any) -> AbstractMesh | None:
    """The mesh whose explicit axes split one of the arrays, if there is one."""
    shardings = (jax.typeof(array).sharding for array in jax.tree.leaves(tree))
    return next((sharding.mesh for sharding in shardings if any(sharding.spec)), None)
