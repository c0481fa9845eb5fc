"""The training loop, with checkpoints from which a run resumes to the same weights, on any mesh."""

import contextlib
import errno
import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from jaxtyping import Int

from forest_jax.config.sections import TrainingConfig
from forest_jax.errors import InputError
from forest_jax.models.model import Progress
from forest_jax.training.batches import Batcher
from forest_jax.training.logs import open_log
from forest_jax.training.placement import is_first_host, to_host
from forest_jax.training.recipes import Start
from forest_jax.training.step import Stepper, TrainState
from forest_jax.training.student import Tensors

# These keep the random streams of one seed apart.
_ORDER_STREAM = 0
_ANCHOR_STREAM = 1


class Summary(NamedTuple):
    """The mean loss and median step time since the last checkpoint, and the figures of the held-out texts."""

    step: int
    loss: float
    seconds: float
    held_out_loss: float
    tokens_per_round: float


Report = Callable[[Summary], None]


def check_steps(settings: TrainingConfig, output: Path) -> None:
    """A run may be extended or cut short, but not to before its checkpoint."""
    done = max((int(path.name) for path in output.glob("checkpoints/*") if path.name.isdecimal()), default=0)
    if done > settings.steps:
        raise InputError(f"training.steps={settings.steps}, but {output} is already at step {done}")


@contextlib.contextmanager
def _noticing_a_full_disk(folder: Path) -> Iterator[None]:
    """Orbax raises one as a `ValueError` that reads like a lack of memory, and each of its threads logs a traceback."""

    def has_no_traceback(record: logging.LogRecord) -> bool:
        return not record.exc_info

    orbax_logger = logging.getLogger("absl")
    orbax_logger.addFilter(has_no_traceback)
    try:
        yield
    except ValueError as error:
        for code in (errno.ENOSPC, errno.EDQUOT):
            if os.strerror(code) in str(error):
                raise OSError(code, os.strerror(code), str(folder)) from error
        raise
    finally:
        orbax_logger.removeFilter(has_no_traceback)


class Trainer:
    """Trains on a batcher's `texts`.

    The first `held_out` texts are never trained on. A step's batch follows from the seed and the step's number alone.
    """

    def __init__(self, settings: TrainingConfig, stepper: Stepper, batcher: Batcher, texts: int) -> None:
        self._settings = settings
        self._stepper = stepper
        self._batcher = batcher
        self._held_out = min(settings.held_out, texts // 2)
        self._trained_on = texts - self._held_out

    def run(self, start: Start, output: Path, progress: Progress, report: Report) -> Tensors:
        """Go on from the last checkpoint in `output`, and return the trained tensors after the last step."""
        settings = self._settings
        stepper = self._stepper
        wanted_state, wanted_fixed = stepper.describe()
        fixed = stepper.place(start.fixed, wanted_fixed)
        options = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
        folder = output.absolute() / "checkpoints"
        with _noticing_a_full_disk(folder), contextlib.ExitStack() as stack:
            checkpoints = stack.enter_context(ocp.CheckpointManager(folder, options=options))
            first_step = checkpoints.latest_step() or 0
            if first_step:
                state = checkpoints.restore(first_step, args=ocp.args.StandardRestore(wanted_state))
            else:
                state = stepper.first_state(start.trained)
            writes = is_first_host(stepper.mesh)
            log = stack.enter_context(open_log(output, first_step)) if writes else lambda *_: None

            recent = []
            for step in range(first_step, settings.steps):
                progress("Training", step, settings.steps)
                state, figures = self._step(state, fixed, step)
                done = step + 1
                log(done, "train", figures)
                recent.append(figures)
                if done % settings.checkpoint_every == 0 or done == settings.steps:
                    checkpoints.save(done, args=ocp.args.StandardSave(state))
                    checkpoints.wait_until_finished()
                    trained, _ = state
                    loss, tokens_per_round = self._validate(trained | fixed)
                    log(done, "held_out", {"loss": loss, "tokens_per_round": tokens_per_round})
                    mean_loss = float(np.mean([each["loss"] for each in recent]))
                    seconds = float(np.median([each["seconds"] for each in recent]))  # some steps compile
                    report(Summary(done, mean_loss, seconds, loss, tokens_per_round))
                    recent = []
            progress("Training", settings.steps, settings.steps)
        trained, _ = state
        return {name: to_host(trained[name]) for name in sorted(trained)}

    def _step(self, state: TrainState, fixed: Tensors, step: int) -> tuple[TrainState, dict[str, float]]:
        settings = self._settings
        started = time.perf_counter()
        chosen = self._held_out + self._chosen(step, self._trained_on)
        random = np.random.default_rng([settings.seed, _ANCHOR_STREAM, step])
        examples = self._batcher(chosen.tolist(), settings.anchors, random)
        result = self._stepper.step(state, fixed, examples, np.float32(step / settings.steps))
        state, figures = jax.block_until_ready(result)
        if not np.isfinite(figures.loss):
            raise InputError(f"the loss is {figures.loss} at step {step + 1}; lower training.learning_rate")
        named = {name: float(value) for name, value in figures._asdict().items()}
        return state, named | {"seconds": time.perf_counter() - started}

    def _chosen(self, step: int, texts: int) -> Int[np.ndarray, " batch"]:
        """The texts of a step's batch. Every text comes once in each epoch."""
        settings = self._settings
        epochs, places = np.divmod(step * settings.batch + np.arange(settings.batch), texts)
        orders = {}
        for epoch in set(epochs):
            orders[epoch] = np.random.default_rng([settings.seed, _ORDER_STREAM, epoch]).permutation(texts)
        return np.array([orders[epoch][place] for epoch, place in zip(epochs, places, strict=True)])

    def _validate(self, tensors: Tensors) -> list[float]:
        """The mean loss and tokens a round on the held-out texts, which are repeated to fill the last batch."""
        settings = self._settings
        batches = math.ceil(self._held_out / settings.batch)
        outcomes = []
        for chosen in np.resize(np.arange(self._held_out), (batches, settings.batch)):
            examples = self._batcher(chosen.tolist(), settings.anchors, np.random.default_rng(0))
            outcomes.append(jax.device_get(self._stepper.evaluate(tensors, examples, np.float32(1))))
        return np.mean(outcomes, axis=0).tolist()
