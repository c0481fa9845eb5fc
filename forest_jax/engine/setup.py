"""From a config to models in memory and the sizes of their state."""

import logging
import os
from dataclasses import replace
from typing import Literal

import jax

from forest_jax.config import Config, EngineConfig, TargetConfig
from forest_jax.drafters.protocol import Drafter
from forest_jax.engine.compilation import use_persistent_cache
from forest_jax.engine.devices import pick_device, spare_memory
from forest_jax.engine.runner import build_schedule, initial_state
from forest_jax.errors import InputError
from forest_jax.models.backends import MatmulBackend
from forest_jax.models.cache import Capacity
from forest_jax.models.model import DType, Loader, Model, ModelInfo, Progress, inspect_model, no_progress
from forest_jax.round import Models
from forest_jax.schema import parse
from pallas_kernels.tree_attention.api import Backend, unsupported

logger = logging.getLogger(__name__)

_DEFAULT_CONTEXT = 2048


def load_model(
    model: str | os.PathLike[str],
    dtype: DType = "auto",
    *,
    attention: Backend | Literal["auto"] = "auto",
    matmul: MatmulBackend | Literal["auto"] = "auto",
    mesh: jax.sharding.Mesh | None = None,
) -> Model:
    """Load a hub id or a folder, to be an `Engine`'s target or drafter. The arguments are the config's keys."""
    target = parse(TargetConfig, {"model": os.fspath(model), "dtype": dtype})
    settings = parse(EngineConfig, {"attention": attention, "matmul": matmul})
    return make_loader(settings, pick_device(mesh)).load(inspect_model(target.model), target.dtype)


def make_loader(settings: EngineConfig, device: jax.Device, progress: Progress = no_progress) -> Loader:
    """The loader for an engine's models."""
    return Loader(device, settings.page_size, settings.attention, settings.matmul, progress)


def load_target(config: Config, device: jax.Device, progress: Progress) -> Model:
    """Check all that can be checked without weights, then load the config's target."""
    if config.target is None:
        raise InputError("target.model: is required")
    info = inspect_model(config.target.model)
    config.drafter.check(info)
    _smallest_capacity(config.engine, info)
    if config.engine.compilation_cache:
        use_persistent_cache()
    return make_loader(config.engine, device, progress).load(info, config.target.dtype)


def device_of(model: Model) -> jax.Device:
    """Where a model's weights are."""
    return next(iter(model.decoder.norm.weight.get_value().devices()))


def check_loaded(model: Model, settings: EngineConfig, device: jax.Device) -> None:
    """Refuse settings that a model in memory can no longer follow."""
    decoder = model.decoder
    if device_of(model) != device:
        raise InputError(f"{model.info.name} is on {device_of(model)}, not on {device}; pass the mesh to load_model")
    for key in ("attention", "matmul"):
        wanted, loaded = getattr(settings, key), getattr(decoder.backends, key)
        if wanted not in ("auto", loaded):
            raise InputError(f"engine.{key}={wanted}, but {model.info.name} was loaded for {loaded}")
    if reason := unsupported(
        decoder.backends.attention, decoder.architecture.head_dim, settings.page_size, decoder.dtype
    ):
        raise InputError(f"engine.page_size: {reason}")


def plan_capacity(settings: EngineConfig, info: ModelInfo, models: Models, device: jax.Device) -> Capacity:
    """Unless the config fixes them, as many pages as all slots can fill, or as fit in memory."""
    smallest = _smallest_capacity(settings, info)
    if smallest.max_context > info.architecture.max_positions:
        trained = info.architecture.max_positions
        logger.warning("engine.max_context=%d is past the %d positions of %s", smallest.max_context, trained, info.name)

    def state_bytes(pages: int) -> int:
        state = jax.eval_shape(lambda models: initial_state(models, replace(smallest, pages=pages)), models)
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))

    fixed = state_bytes(0)
    page_bytes = state_bytes(1) - fixed
    fitting = (spare_memory(device) - fixed) // page_bytes
    least = settings.pages or smallest.pages
    if fitting < least:
        key = f"pages={least}" if settings.pages else f"max_context={smallest.max_context}"
        raise InputError(f"engine.{key} needs {(fixed + least * page_bytes) / 1e9:.1f} GB of cache, more than is free")
    return replace(smallest, pages=settings.pages or min(fitting, smallest.slots * smallest.pages))


def _smallest_capacity(settings: EngineConfig, info: ModelInfo) -> Capacity:
    """With the pages for one whole context, below which a request could never finish."""
    context = settings.max_context or min(_DEFAULT_CONTEXT, info.architecture.max_positions)
    pages = -(-context // settings.page_size)
    if settings.pages is not None and settings.pages < pages:
        raise InputError(f"engine.pages={settings.pages} cannot hold engine.max_context={context}, which needs {pages}")
    return Capacity(settings.max_concurrency, context, pages, settings.page_size)


def default_prefill_chunk(capacity: Capacity, device: jax.Device) -> int:
    """Enough rows to keep the device's arithmetic busy."""
    return min(256 if device.platform == "cpu" else 1024, capacity.slots * capacity.max_context)


def pool_size(models: Models, capacity: Capacity) -> int:
    """How many candidates the drafter offers for one request."""

    def candidates(models: Models) -> jax.Array:
        state, drafter = initial_state(models, capacity), models.drafter.tree
        batch = state.slots.gather(jax.tree.map(jax.numpy.asarray, build_schedule([], 1, capacity)))
        return jax.numpy.zeros(0) if drafter is None else drafter.draft(state.drafter, batch)[0].token

    return jax.eval_shape(candidates, models).size


def make_drafter(config: Config, target: Model, given: Drafter | Model | None, loader: Loader) -> Drafter | None:
    """The config's drafter, that drafter on a model in memory, or the caller's own."""
    if given is None or isinstance(given, Model):
        model = given or config.drafter.load(target, loader)
        if model is not None:
            check_loaded(model, config.engine, loader.device)
        return config.drafter.build(target, model, branching=config.forest.branching)
    if "drafter" in config.model_fields_set:
        raise InputError("drafter: the config describes one, and another was passed")
    return jax.device_put(given, loader.device)
