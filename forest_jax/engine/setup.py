"""Checks the models that a config names, and loads them onto a mesh."""

import os
import zlib
from dataclasses import replace
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from forest_jax.config.drafter import NoDrafter
from forest_jax.config.plugins import load_installed_plugins
from forest_jax.config.schema import parse
from forest_jax.config.sections import Config, EngineConfig, KVDType, MeshConfig, Quantization, TargetConfig
from forest_jax.distributed import hosts
from forest_jax.distributed.devices import explain_lack_of_memory
from forest_jax.distributed.mesh import pick_mesh
from forest_jax.drafters import registry
from forest_jax.drafters.protocol import Drafter
from forest_jax.drafters.registry import Weights
from forest_jax.engine.executor.compilation import prepare_cache
from forest_jax.engine.executor.sizing import budget_share, smallest_capacity
from forest_jax.errors import InputError
from forest_jax.forest.tensor_parallel import DATA
from forest_jax.models.backends import MatmulBackend, Needs
from forest_jax.models.model import DType, Loader, Model, ModelInfo, Progress, inspect_model, no_progress
from forest_jax.models.quantization.rounding import DRAFTER_RECIPES, TARGET_RECIPES
from forest_jax.models.sharding import check_divides, partition
from forest_jax.preflattened import Preflattened
from forest_jax.round import Models
from pallas_kernels.tree_attention.backends import AttentionBackend, Backend
from pallas_kernels.tree_scan.backends import ScanBackend


@explain_lack_of_memory()
def load_model(
    model: str | os.PathLike[str],
    dtype: DType | Literal["int8", "int4"] = "auto",
    *,
    revision: str | None = None,
    quantization: Quantization | None = None,
    kv_dtype: KVDType = "auto",
    attention: AttentionBackend | Literal["auto"] = "auto",
    matmul: MatmulBackend | Literal["auto"] = "auto",
    scan: ScanBackend | Literal["auto"] = "auto",
    experts: Backend | Literal["auto"] = "auto",
    quantized: Backend | Literal["auto"] = "auto",
    mesh: Mesh | None = None,
    as_drafter: bool = False,
) -> Model:
    """Load a hub id or a folder, to be an `Engine`'s target or drafter. Most options are the config's keys.

    `revision` is a branch, tag or commit of a hub id.

    `mesh` may have the axes `data` and `tensor`. A model that it does not divide is refused, or with `as_drafter`
    copied whole to every device. Only such a model may have the `dtype` `int8` or `int4`.
    """
    load_installed_plugins()
    recipe = DRAFTER_RECIPES.get(dtype)
    if recipe and (quantization or not as_drafter):
        raise InputError(f"dtype: {dtype} is for a drafter: pass as_drafter=True, or for a target quantization alone")
    keys = {"model": os.fspath(model), "revision": revision, "quantization": quantization}
    target = parse(TargetConfig, keys | {"dtype": "auto" if recipe else dtype})
    kernels = {"attention": attention, "matmul": matmul, "scan": scan, "experts": experts, "quantized": quantized}
    settings = parse(EngineConfig, kernels | {"kv_dtype": kv_dtype})
    mesh = pick_mesh(MeshConfig(), mesh)
    info = inspect_model(target.model, target.revision)
    if not as_drafter:
        check_divides(info.architecture, info.name, *mesh.devices.shape)
    loader = make_loader(settings, mesh)
    if recipe:
        return replace(loader, recipe=recipe).load(info, target.dtype)
    return for_target(loader, target).load(info, target.dtype)


def make_loader(
    settings: EngineConfig, mesh: Mesh, progress: Progress = no_progress, *, abstract: bool = False
) -> Loader:
    """Return the loader for an engine's models."""
    return Loader(mesh, settings.page_size, settings.kernels, progress, abstract, kv_dtype=settings.kv_dtype)


def for_target(loader: Loader, target: TargetConfig) -> Loader:
    """Return the loader that quantises as the target's section says."""
    return replace(loader, recipe=TARGET_RECIPES[target.quantization] if target.quantization else None)


def may_use_native_kernels(settings: EngineConfig, mesh: Mesh) -> bool:
    """Whether the C++ kernels will be built."""
    return mesh.devices.flat[0].platform == "cpu" and settings.matmul != "xla"


def inspect_target(config: Config, data: int, tensor: int) -> ModelInfo:
    """Describe the config's target, after the checks that need neither weights nor devices."""
    if config.target is None:
        raise InputError("target.model: is required")
    info = inspect_model(config.target.model, config.target.revision)
    check_divides(info.architecture, info.name, data, tensor)
    smallest_capacity(config.engine, info, data)
    if not isinstance(config.drafter, NoDrafter):
        budget_share(config, data)
    return info


def check_models(config: Config, mesh: Mesh) -> ModelInfo:
    """Describe the config's target, after all the checks of it and of the drafter that need no weights."""
    info = inspect_target(config, *mesh.devices.shape)
    assert config.target is not None
    loader = make_loader(config.engine, mesh)
    dtype = for_target(loader, config.target).needs(info.architecture, config.target.dtype).dtype.name
    registry.check_drafter(config.drafter, info, dtype, loader)
    return info


@explain_lack_of_memory()
def load_target(config: Config, mesh: Mesh, progress: Progress) -> Model:
    """Check the settings, then the drafter's weights, and only then load the config's target."""
    info = check_models(config, mesh)
    assert config.target is not None
    registry.check_weights(config.drafter, info)
    prepare_cache(mesh, wanted=config.engine.compilation_cache)
    return for_target(make_loader(config.engine, mesh, progress), config.target).load(info, config.target.dtype)


def check_loaded(model: Model, settings: EngineConfig, mesh: Mesh) -> None:
    """Refuse settings that a model in memory can no longer follow."""
    decoder = model.decoder
    name = model.info.name
    if model.mesh != mesh:
        raise InputError(
            f"{name} is on a mesh of {_describe(model.mesh)}, not {_describe(mesh)}; pass the mesh to load_model"
        )
    if settings.kv_dtype not in ("auto", decoder.kv_dtype):
        raise InputError(f"engine.kv_dtype={settings.kv_dtype}, but {name} was loaded without; pass it to load_model")
    devices = decoder.tensor_parallel.count
    kernels = Needs(decoder.architecture, decoder.dtype, settings.page_size, devices, (), decoder.kv_dtype).kernels()
    for key, loaded in decoder.backends.in_use.items():
        wanted = settings.kernels[key]
        if wanted not in ("auto", loaded):
            raise InputError(f"engine.{key}={wanted}, but {name} was loaded for {loaded}")
        if key in kernels and (reason := kernels[key].unsupported(loaded)):
            raise InputError(f"engine.page_size: {reason}")


def assemble_models(config: Config, target: Model, given: Drafter | Model | Weights | None, loader: Loader) -> Models:
    """Pair the target with the config's drafter, that drafter on a model in memory, or the caller's own."""
    recipe = target.decoder.recipe
    if recipe and recipe.is_for_drafters:
        raise InputError(
            f"{target.info.name} was loaded in {recipe.name} as a drafter; only a drafter may be. For a target, pass"
            " quantization to load_model"
        )
    if given is None:
        given = registry.load_weights(config.drafter, target, replace(loader, kv_dtype=target.decoder.kv_dtype))
    elif isinstance(given, Model):
        given = registry.adopt_model(config.drafter, given)
    if isinstance(given, Weights):
        if isinstance(given.value, Model):
            check_loaded(given.value, config.engine, loader.mesh)
        drafter = registry.build_drafter(config.drafter, target, given, branching=config.forest.branching)
    elif "drafter" in config.model_fields_set:
        raise InputError("drafter: the config describes one, and another was passed")
    else:
        drafter = given
    drafter = jax.tree.map(lambda leaf: _place(leaf, loader), drafter)
    taps = getattr(drafter, "taps", ())
    layers = len(target.decoder.blocks)
    if not all(0 <= tap <= layers for tap in taps):
        raise InputError(f"the drafter's taps {taps} must be from 0 to {layers}, the layers of {target.info.name}")
    return Models(Preflattened(target.decoder), Preflattened(drafter), target.info.vocab_size, tuple(taps))


def _describe(mesh: Mesh) -> str:
    replicas = mesh.shape[DATA]
    return f"{replicas}x{mesh.size // replicas} from {mesh.devices.flat[0]}"


def _place(leaf: Any, loader: Loader) -> Any:
    """Copy an array to every device, unless it is already spread over the mesh."""
    mesh = loader.mesh
    sharding = getattr(leaf, "sharding", None)
    if getattr(sharding, "mesh", None) == mesh and (mesh.size > 1 or loader.abstract):
        return leaf
    if loader.abstract:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, partition()))
    if mesh.size == 1:
        return jax.device_put(leaf, mesh.devices.flat[0])
    # `device_put` would compare the hosts' arrays itself, and hang if another host is at another step.
    values = np.asarray(leaf)
    hosts.require_same(mesh, "drafter", (values.shape, zlib.crc32(values.tobytes())))
    return jax.make_array_from_callback(values.shape, NamedSharding(mesh, partition()), values.__getitem__)
