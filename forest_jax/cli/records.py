"""Splits a file of prompts into records with their line numbers, whatever its format."""

import csv
import io
import json
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from forest_jax.errors import InputError
from forest_jax.text_files import NestingError, check_nesting, name_of

logger = logging.getLogger(__name__)

# A line number, and the value that starts on that line.
Record = tuple[int, Any]

_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte-order marks
# Empty rows, and Excel's `sep=` line.
_BEFORE_HEADER = re.compile(r'(?:(?:"?sep=."?|[ ,;\t|"]*)\n)*')
_LONGEST_HEADER = 4096
_SEPARATORS = "\t;|,"  # in order of preference, since a column's name is likeliest to hold a comma
_NO_SEPARATOR = "\x1f"  # for a table of one column, whose cells may hold any of the others
_QUOTED = re.compile(r' *"((?:[^"]|"")*)" *')
_QUOTED_SPACES = re.compile(r'"(\s++)(?=")')
_MOST_REREADS = 16  # of a table, in search of quotes that never end


class LineError(InputError):
    """Says what is wrong with one line."""

    def __init__(self, line: int, problem: object) -> None:
        super().__init__(f"line {line}: {problem}")


class Keys(NamedTuple):
    """The keys that a record may have, and those of them that can hold its prompt."""

    known: Collection[str]
    prompts: Collection[str]


class Cell(NamedTuple):
    """A table's value, whose type depends on its column."""

    text: str
    has_decimal_comma: bool


def plain_key(key: str) -> str:
    """A key as the settings spell it: `Max Tokens` is `max_tokens`."""
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def unique_keys(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A dictionary of the pairs. A key that appears twice is refused."""
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise InputError(f"the key {key!r} appears twice")
        content[key] = value
    return content


def read_records(text: str, path: Path, keys: Keys) -> Iterator[Record]:
    """The suffix decides the format. Other text is a prompt a line, unless it is all JSON or has a header of `keys`."""
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return _table_records(text, keys.prompts)
    if suffix in (".json", ".jsonl", ".ndjson") or _is_all_json(text, path, keys):
        return read_json_records(text)
    if _has_only_our_columns(text, path, keys):
        return _table_records(text, keys.prompts)
    return _text_records(text)


def read_json_records(text: str) -> Iterator[Record]:
    """The items of a JSON list, or the values of JSON Lines."""
    return _JsonReader(text).records()


def _is_all_json(text: str, path: Path, keys: Keys) -> bool:
    """Whether a text holds only JSON objects and strings. If it merely begins like our records, there is a warning."""
    start = _skip(_SPACE, text)
    if not text.startswith(("{", "[", '"'), start):
        return False
    is_list = text[start] == "["
    began_as_ours = False
    last_line = 0
    try:
        for line, value in _JsonReader(text, is_strict=False).records():
            is_prose = isinstance(value, str) and line == last_line and not is_list  # as in: "cats", "dogs"
            if is_prose or not isinstance(value, dict | str):
                raise LineError(line, "not a JSON record")
            if not last_line and isinstance(value, dict):
                began_as_ours = any(plain_key(key) in keys.prompts for key in value)
            last_line = line
    except LineError as error:
        if began_as_ours:
            logger.warning("%s, %s, so each of its lines is read as a prompt's text", name_of(path), error)
        return False
    return True


def _has_only_our_columns(text: str, path: Path, keys: Keys) -> bool:
    """Whether the first row is a header with no other column. One that only looks like a header gets a warning."""
    names = [name for name in _column_names(text) if name]
    if not any(name in keys.prompts for name in names):
        return False
    others = [name for name in names if name not in keys.known]
    if others and len(others) <= len(names) / 2:
        advice = "each line is read as a prompt's text; a table with other columns needs the suffix .csv or .tsv"
        logger.warning("%s: %.60r is none of our columns, so %s", name_of(path), others[0], advice)
    return not others


def _skip(pattern: re.Pattern[str], text: str, place: int = 0) -> int:
    """The place after whatever the pattern matches at `place`."""
    match = pattern.match(text, place)
    return match.end() if match else place


def _text_records(text: str) -> Iterator[Record]:
    for number, line in enumerate(text.split("\n"), 1):
        if not _SPACE.fullmatch(line):
            yield number, line.strip()


def _refuse_constant(name: str) -> None:
    raise InputError(f"{name} is not a number in JSON")


_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys, parse_constant=_refuse_constant)


def load_json(text: str) -> Any:
    """The one JSON value that a cell holds."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise NestingError from None
    check_nesting(value)
    return value


class _JsonReader:
    """Reads the items of one list, or values that follow each other, and counts the lines as it goes.

    Unless it `is_strict`, it refuses only what is not JSON, and lets repeated keys and deep values pass.
    """

    def __init__(self, text: str, *, is_strict: bool = True) -> None:
        self._is_strict = is_strict
        self._decoder = _DECODER if is_strict else json.JSONDecoder()
        self._text = text
        self._place = 0
        self._line = 1

    def records(self) -> Iterator[Record]:
        self._move_to(0)
        in_list = self._take("[")
        while not self._is_at_end(in_list):
            line = self._line
            yield line, self._take_value()
            has_comma = self._take(",")
            if in_list and not has_comma and not self._is_at_end(in_list):
                raise LineError(self._line, "not valid JSON (the item before this one lacks its comma)")
        if in_list:
            is_closed = self._take("]")
            if not is_closed or self._place < len(self._text):
                raise LineError(self._line, "the list must end with one ']', and nothing after it")

    def _is_at_end(self, in_list: bool) -> bool:
        return self._place == len(self._text) or (in_list and self._text[self._place] == "]")

    def _take(self, character: str) -> bool:
        """Move past the character if it comes next, and say whether it did."""
        is_next = self._text.startswith(character, self._place)
        if is_next:
            self._move_to(self._place + 1)
        return is_next

    def _take_value(self) -> Any:
        try:
            value, end = self._decoder.raw_decode(self._text, self._place)
            if self._is_strict:
                check_nesting(value)
        except json.JSONDecodeError as error:
            problem = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            raise LineError(self._line, f"not valid JSON ({problem})") from None
        except RecursionError:
            raise LineError(self._line, NestingError()) from None
        except ValueError as error:
            raise LineError(self._line, error) from None
        self._move_to(end)
        return value

    def _move_to(self, place: int) -> None:
        """Move to the first character from `place` on that is not a space."""
        place = _skip(_SPACE, self._text, place)
        self._line += self._text.count("\n", self._place, place)
        self._place = place


def _first_row(text: str) -> tuple[int, str]:
    """Where a table's header would start, and its text."""
    start = _skip(_BEFORE_HEADER, text)
    return start, text[start : start + _LONGEST_HEADER].partition("\n")[0]


def _column_names(text: str) -> list[str]:
    _, header = _first_row(text)
    return [plain_key(name.strip(' "')) for name in header.split(_separator(header))]


def _separator(header: str) -> str:
    """Only the header is sniffed, since the prompts below it are full of punctuation."""
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    try:
        return sniffer.sniff(header, _SEPARATORS).delimiter
    except csv.Error:
        return _NO_SEPARATOR


def _table_records(text: str, columns: Collection[str]) -> Iterator[Record]:
    if not text.strip():
        return
    if not any(name in columns for name in _column_names(text)):
        raise LineError(1, f"the first row must name the columns, with one of {', '.join(columns)} among them")
    start, header = _first_row(text)
    separator = _separator(header)
    rows = _numbered_rows(text, start, separator, is_spaced=f"{separator} " in header)

    line, titles = next(rows)
    names = [plain_key(title) for title in titles]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise LineError(line, f"the column {name!r} appears twice")
    for line, row in rows:
        cells = _name_cells(names, row, separator, line)
        if cells:
            yield line, cells


def _numbered_rows(text: str, start: int, separator: str, *, is_spaced: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row from `start` on, with the line on which it begins. Spaces alone count as a cell only in quotes."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    stream = io.StringIO(text)
    stream.seek(start)
    reader = csv.reader(stream, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    line = text.count("\n", 0, start) + 1
    reread = 0
    while start < len(text):
        try:
            row = next(reader)
        except csv.Error as error:
            reread += stream.tell() - start
            stream.seek(start)
            row = _split_plainly(stream.readline().removesuffix("\n"), separator)
            is_open = separator != "\t" and any(cell.count('"') % 2 for cell in row)
            if is_open or reread > _MOST_REREADS * len(text):
                raise LineError(line, f"a quoted cell does not end as CSV requires ({error})") from None
            row = [_unquoted(cell.lstrip(" ") if is_spaced else cell) for cell in row]
        written = text[start : stream.tell()]
        padding = set(filter(str.isspace, row)).difference(_QUOTED_SPACES.findall(written))
        yield line, ["" if cell in padding else cell for cell in row]
        line += written.count("\n")
        start = stream.tell()


def _split_plainly(line: str, separator: str) -> list[str]:
    """The cells of a line whose quotes are part of its text, as in: "To be" is from which play?

    Tabs always part cells. Another separator does so only outside a pair of quotes.
    """
    if separator == "\t":
        return line.split(separator)
    cells = [""]
    for place, stretch in enumerate(line.split('"')):
        first, *others = [stretch] if place % 2 else stretch.split(separator)
        cells[-1] += f'"{first}' if place else first
        cells += others
    return cells


def _unquoted(cell: str) -> str:
    quoted = _QUOTED.fullmatch(cell)
    return quoted[1].replace('""', '"') if quoted else cell


def _name_cells(names: list[str], row: list[str], separator: str, line: int) -> dict[str, Cell]:
    """The cells of a row that are not empty, by the names of their columns. A row of spaces has none."""
    if not "".join(row).strip():
        return {}
    cells = {}
    for place, content in enumerate(row):
        if not content:
            continue
        is_row_number = place == 0 and content.isdecimal()  # pandas writes one, in a column with no name
        if place < len(names) and names[place]:
            cells[names[place]] = Cell(content, has_decimal_comma=separator != ",")
        elif content.strip() and not is_row_number:
            raise LineError(line, f"cell {place + 1} has no column; put a cell with {separator!r} in double quotes")
    return cells
