"""The library's entry point. It checks its callers' arguments, and leaves the work to an `LLMEngine`."""

import contextlib
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax

from forest_jax.config.files import ConfigSource, load_config
from forest_jax.config.sections import Config, SamplingParams
from forest_jax.distributed.mesh import pick_mesh
from forest_jax.drafters.protocol import Drafter
from forest_jax.drafters.registry import Weights
from forest_jax.engine import setup
from forest_jax.engine.automatic import defaults
from forest_jax.engine.automatic.choice import with_drafter
from forest_jax.engine.builder import build_engine, load_engine
from forest_jax.engine.input_processor import Prompt
from forest_jax.engine.llm_engine import Params, results_in_order
from forest_jax.engine.request import Constraint, Result, Update
from forest_jax.engine.trace import Trace
from forest_jax.errors import InputError
from forest_jax.models.model import Model, Progress, no_progress
from forest_jax.models.tokenization.tokenizer import Tokenizer

_OF_EVERY_DRAFTER = ("init_state", "observe", "max_lag")  # those that `Drafter` has defaults for


class Engine:
    """Decodes prompts with one target, and gives the tokens that plain decoding would. Use it from one thread.

    On a mesh of several hosts, each builds an engine, makes the same calls, and gets all results.
    """

    def __init__(
        self,
        model: Model,
        config: Mapping[str, Any] | Config | None = None,
        *,
        drafter: Drafter | Model | Weights | None = None,
        mesh: jax.sharding.Mesh | None = None,
        progress: Progress = no_progress,
    ) -> None:
        """Build an engine on a model in memory, and compile all its buckets.

        Args:
            model: the target, from `load_model`.
            config: the sections of a config file, without `target`.
            drafter: a `Drafter` of your own, or a loaded model for `drafter.kind: lm`.
            mesh: the devices that the model was loaded on.
            progress: called with a task's description, how much of it is done, and its size.
        """
        if not isinstance(model, Model):
            advice = "Engine.from_model takes a hub id or a folder, and Engine.from_config a config"
            raise InputError(f"model must come from load_model, and not be {model!r:.60}; {advice}")
        if not isinstance(config, Config):
            config = load_config(config or {})
        if config.target is not None:
            raise InputError("target: the config names one, and a model was passed; use Engine.from_config")
        if not isinstance(drafter, Model | Weights | None):
            _check_drafter(drafter)
        self._engine = build_engine(model, config, drafter=drafter, mesh=mesh, progress=progress)

    @classmethod
    def from_config(
        cls,
        config: ConfigSource,
        overrides: Iterable[str] = (),
        *,
        mesh: jax.sharding.Mesh | None = None,
        progress: Progress = no_progress,
    ) -> "Engine":
        """Load the models that a config names, and build an engine on them.

        Args:
            config: a YAML file, the name of a preset, or a mapping of sections.
            overrides: changes to it, each as `key.path=value`.
            mesh: the devices to use, with the axes `data` and `tensor`; by default those of the config's `mesh`.
            progress: as for the constructor.

        Raises:
            InputError: the config or a checkpoint is wrong.
        """
        return cls._load(load_config(config, _listed(overrides)), mesh, progress)

    @classmethod
    def from_model(
        cls,
        model: str | os.PathLike[str],
        overrides: Iterable[str] = (),
        *,
        mesh: jax.sharding.Mesh | None = None,
        progress: Progress = no_progress,
    ) -> "Engine":
        """Load a hub id or a folder with its own sampling defaults, and choose its drafter and sizes for the devices.

        The drafter may be downloaded, and `report` names it. The other arguments are those of `from_config`.
        """
        if not isinstance(model, str | os.PathLike):
            raise InputError(f"model must be a hub id or a folder, not a {type(model).__name__}")
        settings = defaults.model_config(model, _listed(overrides), defaults.Demand())
        return cls._load(*defaults.fit_to_devices(settings, defaults.Demand(), mesh), progress)

    @classmethod
    def _load(cls, settings: Config, mesh: jax.sharding.Mesh | None, progress: Progress) -> "Engine":
        if cls.__init__ is not Engine.__init__:  # a subclass's constructor must run, and it takes a loaded model
            mesh = pick_mesh(settings.mesh, mesh)
            settings = with_drafter(settings, mesh)
            model = setup.load_target(settings, mesh, progress)
            return cls(model, settings.model_copy(update={"target": None}), progress=progress)
        engine = cls.__new__(cls)
        engine._engine = load_engine(settings, progress, mesh=mesh)
        return engine

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The target's tokenizer, with `encode` and `decode`, or None if its checkpoint has none."""
        return self._engine.input_processor.model.tokenizer

    @property
    def mesh(self) -> jax.sharding.Mesh:
        """The devices that it runs on, with the axes `data` and `tensor`."""
        return self._engine.mesh

    def generate(
        self, prompts: str | Iterable[Prompt], params: Params = None, *, constraint: Constraint | None = None
    ) -> list[Result]:
        """Decode to the end, and return the results in the prompts' order.

        Args:
            prompts: each is text, a list of chat messages, or a list of token ids.
            params: the settings for all of them, or for each.
            constraint: from the tokens generated so far to those that may follow: their ids, a flag for each token,
                or None for all. It is asked about every node of a tree, so it must keep no position of its own.
        """
        return results_in_order(self.stream(prompts, params, constraint=constraint))

    def stream(
        self, prompts: str | Iterable[Prompt], params: Params = None, *, constraint: Constraint | None = None
    ) -> Iterator[Update]:
        """Like `generate`, but yields what each round adds. Closing the iterator drops its unfinished requests.

        On one host, a prompt is read as its turn nears, so a long list starts at once.
        """
        if isinstance(prompts, Mapping):
            raise InputError("prompts must be a list; one conversation is written [[message, ...]]")
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        yield from self._engine.stream(prompts, params, constraint=constraint)

    def submit(
        self, prompt: Prompt, params: SamplingParams | None = None, *, constraint: Constraint | None = None
    ) -> int:
        """Queue one request for `step`, and return its number, which counts from 0 and is its updates' `index`."""
        if not (params is None or isinstance(params, SamplingParams)):
            raise InputError(f"params must be a SamplingParams, not {type(params).__name__}")
        return self._engine.submit(prompt, params, constraint=constraint)

    def step(self) -> list[Update]:
        """Run one round, and return what it added to submitted requests: nothing, if it only read part of a prompt."""
        return self._engine.step()

    def abort(self, index: int) -> None:
        """Drop a submitted request and free what it holds. It gets no more updates. One that has ended is ignored."""
        self._engine.abort(index)

    @property
    def unfinished(self) -> int:
        """The number of submitted requests whose result `step` has yet to return."""
        return self._engine.unfinished

    def report(self) -> dict[str, Any]:
        """Return the figures of all finished requests, as `decode --report` writes them."""
        return self._engine.report()

    @contextlib.contextmanager
    def trace(self) -> Iterator[Trace]:
        """Record the rounds that run inside the `with` block. No request may be running when it begins."""
        with self._engine.trace() as trace:
            yield trace

    def save_table(self, path: str | os.PathLike[str]) -> None:
        """Write retrieval's table of successors, for `drafter.table`. On a mesh it is the first data replica's.

        Raises:
            InputError: the drafter does not retrieve.
        """
        self._engine.save_table(path)


def _listed(overrides: Iterable[str]) -> list[str]:
    """A string or a mapping would be taken apart into its letters or keys."""
    listed = list(overrides)
    if (listed and isinstance(overrides, str | Mapping)) or not all(isinstance(each, str) for each in listed):
        raise InputError(f"overrides must be a list such as ['sampling.max_tokens=16'], not {overrides!r:.60}")
    return listed


def _check_drafter(drafter: Any) -> None:
    """What its `draft` returns is checked when that is traced."""
    if isinstance(drafter, type) or not hasattr(drafter, "draft"):
        advice = "a hub id or a folder goes in the config, as drafter.model"
        raise InputError(
            f"drafter must be an instance of Drafter, or come from load_model, not {drafter!r:.60}; {advice}"
        )
    name = type(drafter).__name__
    if jax.tree_util.all_leaves([drafter]):
        raise InputError(f"{name} must be a pytree; use jax.tree_util.register_dataclass or register_static")
    if missing := [member for member in _OF_EVERY_DRAFTER if not hasattr(drafter, member)]:
        raise InputError(f"{name} lacks {', '.join(missing)}; subclass Drafter to inherit the defaults")
    depth = getattr(drafter, "max_depth", None)
    if not isinstance(depth, numbers.Integral) or depth < 0:
        raise InputError(f"{name}.max_depth must be an integer from 0, not {depth!r:.60}")
