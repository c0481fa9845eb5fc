"""A run's figures for every step, as JSON Lines and for TensorBoard."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.summary import scalar

from forest_jax import json_lines
from forest_jax.errors import InputError

# Is told the step, the split (`train` or `held_out`), and the figures by name.
Log = Callable[[int, str, Mapping[str, float]], None]

_VERSION = 1
_SECONDS_BETWEEN_FLUSHES = 10


@contextlib.contextmanager
def open_log(folder: Path, steps_done: int) -> Iterator[Log]:
    """Go on with a folder's logs. What a stopped run logged after its last checkpoint is dropped."""
    file = folder / "steps.jsonl"
    try:
        kept = [record for _, record in json_lines.read(file) if record["step"] <= steps_done]
    except (json_lines.DamagedLineError, KeyError, TypeError):
        raise InputError(f"{file} is damaged; delete it to start a new log") from None
    json_lines.write(file, kept)

    events = folder.absolute() / "tensorboard"  # a relative path with a colon would be read as an address
    events.mkdir(exist_ok=True)
    # A file is named by the second in which it was opened, so only the suffix keeps a quick restart from replacing it.
    # `SummaryWriter` writes on a thread, and waits for ever once a full disk has ended that.
    writer = EventsWriter(str(events / "events"), filename_suffix=f".{steps_done}")
    with contextlib.closing(writer), json_lines.appending(file) as append:
        restart = SessionLog(status=SessionLog.START)  # TensorBoard drops what it has from this step on
        writer.write_event(Event(wall_time=time.time(), step=steps_done + 1, session_log=restart))
        flushed_at = time.monotonic()

        def log(step: int, split: str, figures: Mapping[str, float]) -> None:
            nonlocal flushed_at
            append({"version": _VERSION, "step": step, "split": split, **figures})
            for name, value in figures.items():
                writer.write_event(Event(wall_time=time.time(), step=step, summary=scalar(f"{split}/{name}", value)))
            if time.monotonic() - flushed_at > _SECONDS_BETWEEN_FLUSHES:
                writer.flush()
                flushed_at = time.monotonic()

        yield log
