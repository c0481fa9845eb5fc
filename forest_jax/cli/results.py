"""The output file of `decode`. It gains a line as each request ends, so a run can resume from it."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from forest_jax import json_lines
from forest_jax.cli.outputs import is_stream, write_text
from forest_jax.cli.prompts import Entry
from forest_jax.cli.terminal import say
from forest_jax.config.drafter import DrafterOptions
from forest_jax.config.lasting import lasting_dump
from forest_jax.config.sections import Config
from forest_jax.engine.request import Result
from forest_jax.errors import InputError
from forest_jax.models.loading.identity import identify, identify_tensors, identify_tokenizer
from forest_jax.models.model import inspect_model
from forest_jax.text_files import read_text

_VERSION = 3
_VERSIONS = (1, 2, _VERSION)
# Of a result. Its other fields tell how this run went, and not what it gave.
_FIELDS = ("text", "token_ids", "finish_reason", "rounds", "prompt_tokens", "logprobs", "prompt_logprobs", "error")
_OPENING = b'{"id": '  # of every line


class ResultsFile:
    """A line names its request by a hash of its place, its prompt and every setting that its text follows from.

    Attributes:
        lines: by the requests' places. After `resume`, those of the earlier run that did not fail.
    """

    def __init__(self, path: Path, entries: Sequence[Entry], config: Config) -> None:
        self._path = path
        self._entries = entries
        self._shared = functools.cache(functools.partial(_shared_settings, config))
        self._drafter: dict[str, Any] = {}
        self._is_started = False
        self.lines: dict[int, str] = {}

    def resume(self) -> None:
        """Take over what an earlier run finished. A file that holds anything else is refused, and left as it is."""
        if is_stream(self._path):
            raise InputError(f"--resume cannot read --output {self._path} back; give a file")
        records = {index: record for index, record in self._read() if not record.get("error")}
        if any(record["version"] == 1 for record in records.values()):
            say(f"warning: {self._path} is from a release that knew a target by its name alone, and not by its weights")
        self.lines = {index: json_lines.to_line(record) for index, record in records.items()}

    def note_drafter(self, chosen: DrafterOptions) -> None:
        """Name a drafter that the engine chose in each new line. It changes no token, so a later run may differ."""
        self._drafter = {"drafter": chosen.model_dump(include={"kind", "model"}, exclude_none=True)}

    def add(self, index: int, turns: Sequence[Result]) -> None:
        """Append a request's result, which is on the disk when this returns."""
        entry = self._entries[index]
        record = {"id": entry.id, **_fields(turns[-1]), **self._drafter, **entry.carried}
        if entry.later_turns:
            record["turns"] = [_fields(turn) for turn in turns]
        record["version"] = _VERSION
        record["request"] = _request_key(index, entry, self._shared(_VERSION))
        if not is_stream(self._path):
            self._start()
            with self._explaining(), json_lines.appending(self._path) as append:
                append(record)
        self.lines[index] = json_lines.to_line(record)

    def finish(self) -> None:
        """Put the lines in input order."""
        if self.lines:
            self._write()

    def _start(self) -> None:
        """Replace an older file. This waits for the first result, so a run that fails at once leaves it alone."""
        if self._is_started:
            return
        if not self.lines and self._holds_an_unfinished_run():
            kept = self._path.with_name(f"{self._path.name}.previous")
            write_text(kept, self._path.read_text())
            say(f"warning: {self._path} held an unfinished run, which --resume continues; it is kept as {kept}")
        self._write()
        self._is_started = True

    def _write(self) -> None:
        with self._explaining():
            write_text(self._path, "".join(self.lines[index] for index in sorted(self.lines)))

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            error.filename = str(self._path)
            if not is_stream(self._path):
                error.add_note("the results in it are kept, so make room and run the command again with --resume")
            raise

    def _holds_an_unfinished_run(self) -> bool:
        try:
            ended = {index for index, _ in self._read()}
        except InputError:
            return False
        return 0 < len(ended) < len(self._entries)

    def _read(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each record in the file, after the place of its request."""

        @functools.cache
        def places(version: int) -> dict[str, int]:
            shared = self._shared(version)
            return {_request_key(index, entry, shared): index for index, entry in enumerate(self._entries)}

        try:
            for number, record in json_lines.read(self._path, _OPENING):
                has_our_format = isinstance(record, dict) and record.get("version") in _VERSIONS
                if not has_our_format or str(record.get("request")) not in places(record["version"]):
                    raise InputError(
                        f"{self._path}, line {number}: not a result of these prompts, this target and these settings;"
                        " give --resume the same ones, or choose another --output"
                    )
                yield places(record["version"])[record["request"]], record
        except json_lines.DamagedLineError as error:
            raise InputError(f"{self._path}, line {error.number}: not a result of decode; delete the line") from None


def _fields(result: Result) -> dict[str, Any]:
    return {key: value for key, value in asdict(result).items() if value is not None and key in _FIELDS}


def _request_key(index: int, entry: Entry, shared: list[Any]) -> str:
    """The hash that names a request. It leaves defaults out, so a setting that a later version adds changes none."""
    own = {}
    if entry.params:  # a key that is set to its default overrides the config, though a dump may leave it out
        own = dict.fromkeys(entry.params.model_fields_set) | lasting_dump(entry.params, exclude_unset=True)
    request = [index, entry.id, entry.prompt, entry.later_turns, own, *shared]
    return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()[:16]


def _shared_settings(config: Config, version: int) -> list[Any]:
    """What all answers follow from. Version 1 knew a target only by its last name, and 2 not its tokenizer."""
    assert config.target is not None
    model, revision, dtype = config.target.model, config.target.revision, config.target.dtype
    sampling = lasting_dump(config.sampling, exclude_defaults=True)
    chat = config.chat.model_dump(mode="json", exclude_defaults=True)
    target: list[Any] = [dtype]
    if version == 1:
        target = [Path(model).name, dtype, *([] if revision is None else [revision])]
    else:
        info = inspect_model(model, revision)
        assert info.files is not None
        checkpoint = info.open_weights()  # which names what is wrong with them
        target.append(identify(info.files))
        if version > 2:
            target += [identify_tensors(checkpoint), identify_tokenizer(info)]
        if config.chat.template_file:
            chat["template_file"] = read_text(Path(config.chat.template_file).expanduser())
    if config.target.quantization or config.engine.kv_dtype != "auto":
        target += [config.target.quantization, config.engine.kv_dtype]
    return [[sampling, chat], target]
