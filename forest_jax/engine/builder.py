"""Builds an engine in three steps: lay out its sizes, assemble its parts, and warm it up."""

import functools
import time
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.sharding import Mesh

from forest_jax.config.drafter import DRAFTER_PATHS
from forest_jax.config.sections import Config
from forest_jax.distributed import hosts
from forest_jax.distributed.devices import explain_lack_of_memory, spare_memory
from forest_jax.distributed.mesh import pick_mesh
from forest_jax.drafters.protocol import Drafter
from forest_jax.drafters.registry import Weights, build_learner, check_weights, load_weights
from forest_jax.engine import setup, warm_up
from forest_jax.engine.automatic.choice import with_drafter, with_drafter_for
from forest_jax.engine.budget.cost_model import CostModel, costs_file
from forest_jax.engine.budget.fixed import FixedBudget
from forest_jax.engine.budget.policy import AutoBudget
from forest_jax.engine.compile_ahead import CompileAhead
from forest_jax.engine.core import EngineCore
from forest_jax.engine.executor import sizing
from forest_jax.engine.executor.buckets import Buckets
from forest_jax.engine.executor.compilation import prepare_cache
from forest_jax.engine.executor.executor import Executor
from forest_jax.engine.executor.programs import on_one_device
from forest_jax.engine.executor.state import size_in_bytes
from forest_jax.engine.input_processor import InputProcessor
from forest_jax.engine.learning import Learning
from forest_jax.engine.llm_engine import LLMEngine
from forest_jax.engine.scheduler.scheduler import Scheduler
from forest_jax.engine.warm_up import Job, Lowering, ProgramSet
from forest_jax.errors import InputError
from forest_jax.models.cache import Capacity
from forest_jax.models.model import Model, ModelInfo, Progress, no_progress
from forest_jax.models.sharding import check_divides
from forest_jax.round import Models

_MEMORY_MARGIN = 0.01  # of what is spare, by which the weights may take more than their shapes say


@dataclass(frozen=True)
class Blueprint:
    """An engine's models on their mesh, and its sizes. Nothing has been allocated or compiled for it yet."""

    config: Config
    target: Model
    models: Models
    mesh: Mesh
    capacity: Capacity
    buckets: Buckets

    @property
    def drafter(self) -> Drafter | None:
        """The drafter, if there is one and some bucket has room for its candidates."""
        return self.models.drafter.value if self.buckets.decode[-1].budget else None

    @property
    def inputs(self) -> InputProcessor:
        """A new maker of its requests."""
        return InputProcessor(self.target.info, self.config, self.capacity.max_context)


@explain_lack_of_memory()
def load_engine(
    config: Config, progress: Progress = no_progress, *, mesh: Mesh | None = None, job: Job | None = None
) -> LLMEngine:
    """Load the models that a config names, and build an engine on them. With a `job`, it compiles only for that."""
    start = time.perf_counter()
    mesh = pick_mesh(config.mesh, mesh)
    prepare_cache(mesh, wanted=config.engine.compilation_cache)
    config = with_drafter(config, mesh)
    with CompileAhead(builds_kernels=setup.may_use_native_kernels(config.engine, mesh)) as ahead:
        info = setup.check_models(config, mesh)
        assert config.target is not None
        if config.target.quantization or info.architecture.schemes:
            ahead.build_quantized()
        if not mesh.is_multi_process:  # hosts agree on their sizes only once they have the weights
            ahead.start(functools.partial(_plan_on_shapes, config, info, mesh, job, spare_memory(mesh.local_devices)))
        loader = setup.make_loader(config.engine, mesh, progress)
        check_weights(config.drafter, info)
        target = setup.for_target(loader, config.target).load(info, config.target.dtype)
        drafter = load_weights(config.drafter, target, loader)
        ahead.finish(progress)
    blueprint = lay_out(target, config, drafter=drafter, progress=progress, compiled_for=ahead.capacity)
    engine = ready(blueprint, progress, job)
    engine.startup_seconds = time.perf_counter() - start
    return engine


@explain_lack_of_memory()
def build_engine(
    target: Model,
    config: Config,
    *,
    drafter: Drafter | Model | Weights | None = None,
    mesh: Mesh | None = None,
    progress: Progress = no_progress,
    job: Job | None = None,
) -> LLMEngine:
    """Build an engine that is ready to serve, on a target in memory. The config's own `target` is not read."""
    start = time.perf_counter()
    engine = ready(lay_out(target, config, drafter=drafter, mesh=mesh, progress=progress), progress, job)
    engine.startup_seconds = time.perf_counter() - start
    return engine


def lay_out(
    target: Model,
    config: Config,
    *,
    drafter: Drafter | Model | Weights | None = None,
    mesh: Mesh | None = None,
    progress: Progress = no_progress,
    compiled_for: Capacity | None = None,
) -> Blueprint:
    """Check the target against the config, load the drafter, and size the caches and buckets alike on all hosts."""
    mesh = pick_mesh(config.mesh, target.mesh if mesh is None else mesh)
    setup.check_loaded(target, config.engine, mesh)
    check_divides(target.info.architecture, target.info.name, *mesh.devices.shape)
    prepare_cache(mesh, wanted=config.engine.compilation_cache)
    if drafter is None:
        config = with_drafter_for(target, config)
    models = setup.assemble_models(config, target, drafter, setup.make_loader(config.engine, mesh, progress))
    capacity = sizing.agreed_capacity(config.engine, target, models, spare_memory(mesh.local_devices))
    if compiled_for is not None and 0.95 * capacity.pages <= compiled_for.pages <= capacity.pages:
        capacity = compiled_for  # a few more pages are not worth compiling again
    buckets = sizing.plan_buckets(config, target, models, capacity)
    settings = (config.engine.max_concurrency, config.engine.async_scheduling, _search_settings(config))
    hosts.require_same(mesh, "settings", (capacity, buckets, settings))
    return Blueprint(config, target, models, mesh, capacity, buckets)


def assemble(blueprint: Blueprint, wanted: ProgramSet | None = None) -> LLMEngine:
    """Make the input processor, executor, scheduler and budget. Without a warm-up, they compile on first use."""
    config = blueprint.config
    learner = build_learner(config.drafter, blueprint.target, blueprint.models.drafter.value)
    if learner and config.engine.prefix_cache:
        raise InputError("engine.prefix_cache cannot go with a drafter that adapts, whose old pages would be stale")

    executor = Executor(blueprint.models, blueprint.capacity, blueprint.mesh)
    scheduler = Scheduler(
        blueprint.capacity,
        executor.replicas,
        config.engine.max_concurrency,
        prefix_caching=config.engine.prefix_cache is not False and not learner,
        drafter_is_paged=getattr(blueprint.drafter, "is_paged", False),
    )
    budget = make_budget(blueprint)
    # CPU hosts match their collectives by order alone, so their budgets cannot confer while a round runs.
    must_confer = budget.is_automatic and blueprint.mesh.is_multi_process and executor.platform == "cpu"
    learning = Learning(learner, executor) if learner else None
    runs_ahead = config.engine.async_scheduling and not must_confer
    core = EngineCore(executor, scheduler, budget, learning, runs_ahead=runs_ahead)
    inputs = blueprint.inputs
    return LLMEngine(blueprint.target, inputs, core, wanted or ProgramSet.of(blueprint.buckets, inputs, None))


def ready(blueprint: Blueprint, progress: Progress, job: Job | None) -> LLMEngine:
    """Assemble an engine, and warm it up for a job, or for any request."""
    wanted = ProgramSet.of(blueprint.buckets, blueprint.inputs, job)
    is_traced = job is not None and job.is_traced
    hosts.require_same(blueprint.mesh, "prompts or sampling settings", (wanted, is_traced))
    engine = assemble(replace(blueprint, buckets=wanted.buckets), wanted)
    engine.core.executor.traced = is_traced
    engine.warm_up(progress)
    return engine


def make_budget(blueprint: Blueprint) -> FixedBudget:
    """An automatic budget starts from the costs that earlier runs measured."""
    config = blueprint.config
    buckets = blueprint.buckets
    if blueprint.drafter is None:
        return FixedBudget(buckets, max_depth=0)
    if config.forest.budget is not None:
        return FixedBudget(buckets, blueprint.drafter.max_depth)
    file = None
    if config.engine.compilation_cache:
        settings = (buckets.decode, _search_settings(config), blueprint.target.decoder.backends)
        file = costs_file(blueprint.mesh, blueprint.models, *settings)
    cost_model = CostModel([(bucket.requests, bucket.rows) for bucket in buckets.decode], file)
    cost_model.load()
    drafter_share = size_in_bytes(blueprint.models.drafter) / size_in_bytes(blueprint.models.target)
    return AutoBudget(buckets, blueprint.drafter.max_depth, cost_model, blueprint.mesh, drafter_share)


def _plan_on_shapes(
    config: Config, info: ModelInfo, mesh: Mesh, job: Job | None, spare: int
) -> tuple[Executor, list[Lowering]]:
    """Lay an engine out without its weights. `spare` is the memory that is free before they are loaded."""
    assert config.target is not None
    loader = setup.make_loader(config.engine, mesh, abstract=True)
    target = setup.for_target(loader, config.target).load(info, config.target.dtype)
    models = setup.assemble_models(config, target, None, loader)
    if mesh.size == 1:  # as loaded weights are placed
        sharding = on_one_device(mesh).state_sharding
        placed = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), models)
    else:
        placed = models
    spare = int((1 - _MEMORY_MARGIN) * spare) - sizing.weight_bytes(models)
    capacity, _ = sizing.plan_capacity(config.engine, target, placed, spare)
    blueprint = Blueprint(config, target, placed, mesh, capacity, sizing.plan_buckets(config, target, placed, capacity))
    wanted = ProgramSet.of(blueprint.buckets, blueprint.inputs, job)
    executor = Executor(placed, capacity, mesh)
    executor.traced = job is not None and job.is_traced
    return executor, warm_up.all_lowerings(executor, make_budget(replace(blueprint, buckets=wanted.buckets)), wanted)


def _search_settings(config: Config) -> dict[str, Any]:
    """The drafter's options without its files, which each host may keep elsewhere."""
    return config.drafter.model_dump(exclude={*DRAFTER_PATHS, "revision"})
