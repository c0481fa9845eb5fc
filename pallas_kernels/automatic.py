"""The back end `auto` of the public kernels: a JAX primitive that becomes a kernel or the reference when it is lowered.

While a function is traced, JAX knows neither the devices that it will run on, nor whether it will be split over them,
exported, differentiated or batched. A kernel serves only a call on one device, with none of the others.
"""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
from jax.extend.backend import backends, get_default_device
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

from pallas_kernels.choice import Kernel, pick, warn_once


class Operation(NamedTuple):
    """Both functions take the same arguments, and then the `settings`. `run` first takes the name of a back end."""

    run: Callable[..., Sequence[jax.Array]]
    describe: Callable[..., Kernel]
    settings: tuple[Any, ...] = ()

    def call(self, backend: str, *arguments: Any) -> Sequence[jax.Array]:
        """Run a back end, which may be `auto`."""
        arrays, structure = jax.tree.flatten(arguments)
        # By default `shard_map` checks over which axes each array varies. Pallas fails that, so lowering must skip it.
        is_checked = any(jax.typeof(array).manual_axis_type.varying for array in arrays)
        if backend == "auto" or (is_checked and backend in ("tpu", "gpu", "mosaic", "hopper")):
            return _primitive.bind(*arrays, call=_Call(self, structure, backend))
        return self.run(backend, *arguments, *self.settings)


class _Call(NamedTuple):
    """All of a call but its arrays."""

    operation: Operation
    structure: PyTreeDef
    backend: str

    def on(self, backend: str) -> Callable[..., list[jax.Array]]:
        return functools.partial(_run, self._replace(backend=backend))

    def transformable(self) -> Callable[..., list[jax.Array]]:
        """A back end that was named is kept, though JAX will refuse to transform it."""
        return self.on("reference" if self.backend == "auto" else self.backend)


@functools.partial(jax.jit, static_argnums=0)
def _run(call: _Call, *arrays: Any) -> list[jax.Array]:
    """The `jit` lets all layers share one trace."""
    return list(call.operation.run(call.backend, *call.structure.unflatten(arrays), *call.operation.settings))


@functools.partial(jax.jit, static_argnums=0)
def _bind(call: _Call, *arrays: jax.Array) -> list[jax.Array]:
    return _primitive.bind(*arrays, call=call)


def _call_eagerly(*arrays: jax.Array, call: _Call) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _bind(call, *arrays)


def _result_types(*types: Any, call: _Call) -> list[Any]:
    return jax.make_jaxpr(call.on("reference"))(*types).out_avals


def _differentiate(arrays: Sequence[jax.Array], tangents: Sequence[Any], call: _Call) -> tuple[Any, Any]:
    moving = {index: tangent for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

    def run(moved: dict[int, jax.Array]) -> list[jax.Array]:
        return call.transformable()(*(moved.get(index, array) for index, array in enumerate(arrays)))

    return jax.jvp(run, [{index: arrays[index] for index in moving}], [moving])


def _batch(arrays: Sequence[jax.Array], axes: Sequence[int | None], call: _Call) -> tuple[Any, list[int]]:
    results = jax.vmap(call.transformable(), tuple(axes))(*arrays)
    return results, [0] * len(results)


def _lower(context: mlir.LoweringRuleContext, *values: Any, call: _Call) -> Any:
    module = context.module_context
    device = _local_device(module.platforms[0])
    types = [each.update(manual_axis_type=jax.sharding.ManualAxisType()) for each in context.avals_in]
    # The default device decides a kernel's instructions and tiles.
    with jax.default_device(device or get_default_device()), jax._src.config._check_vma(False):
        backend = _choose(call, types, module, device) if call.backend == "auto" else call.backend
        return mlir.lower_fun(call.on(backend))(context.replace(avals_in=types), *values)


def _choose(call: _Call, types: Sequence[Any], module: mlir.ModuleContext, device: jax.Device | None) -> str:
    is_exported = module.lowering_parameters.for_export  # and so must run without this package
    if device is None or is_exported or not _is_on_one_device(module.axis_context):
        return "reference"
    kernel = call.operation.describe(*call.structure.unflatten(types), *call.operation.settings)
    backend = _pick_once(kernel, device)
    if backend is None:
        return "reference"
    try:
        jax.make_jaxpr(call.on(backend))(*types)
    except ValueError as error:  # such as for more requests than the trial had, and than the device has room for
        warn_once(f"using XLA in place of the {backend} {kernel.name} kernel: {error}")
        return "reference"
    return backend


def _is_on_one_device(axes: mlir.AxisContext) -> bool:
    """XLA cannot split a kernel. It would gather the whole cache, or on a TPU refuse."""
    if isinstance(axes, mlir.SPMDAxisContext):
        return axes.manual_axes | set(axes.mesh.manual_axes) == set(axes.mesh.axis_names)
    return axes.num_devices == 1


def _local_device(platform: str) -> jax.Device | None:
    """None where a program is lowered for hardware that is not here."""
    if platform not in backends():
        return None
    devices = jax.local_devices(backend=platform)
    return get_default_device() if get_default_device() in devices else devices[0]


@functools.cache
def _pick_once(kernel: Kernel, device: jax.Device) -> str | None:
    """A new thread has none of the caller's traces and meshes, so the trial can really run."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(pick, kernel, device).result()


_primitive = Primitive("kernel_or_reference")
_primitive.multiple_results = True
_primitive.def_impl(_call_eagerly)
_primitive.def_abstract_eval(_result_types)
ad.primitive_jvps[_primitive] = _differentiate
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, _lower)
