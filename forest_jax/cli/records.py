"""Splits a file of prompts into records with their line numbers, whatever its format."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from forest_jax.errors import InputError
from forest_jax.text_files import MOST_LEVELS, check_nesting

Record = tuple[int, Any]

_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte-order marks
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"


class LineError(InputError):
    """What is wrong with one line."""

    def __init__(self, line: int, problem: object) -> None:
        super().__init__(f"line {line}: {problem}")


class Cell(str):
    """A table's value, whose type depends on its column."""

    has_decimal_comma = False


def plain_key(key: str) -> str:
    """`Max Tokens` is `max_tokens`."""
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def read_records(text: str, suffix: str, columns: Collection[str]) -> Iterator[Record]:
    """The suffix decides, or else the first line. A table's first row names at least one of `columns`."""
    start = _SPACE.match(text).end()  # type: ignore[union-attr]
    if suffix in (".json", ".jsonl", ".ndjson") or (suffix not in (".csv", ".tsv") and _is_json(text, start)):
        return _json_records(text, start)
    if suffix in (".csv", ".tsv") or (suffix != ".txt" and _find_header(text, columns)):
        return _table_records(text, columns)
    return ((number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if not _SPACE.fullmatch(line))


def load_json(text: str) -> Any:
    """One value, as a cell holds it."""
    try:
        check_nesting(value := _DECODER.decode(text))
    except RecursionError:
        raise InputError(f"nested more than {MOST_LEVELS} levels deep") from None
    return value


def _is_json(text: str, start: int) -> bool:
    """Text may begin with a bracket too, as in `[INST]`."""
    return re.compile(r'\{\s*"|\[\s*[{\[]|\[\s*"|\[\s*\]\s*$').match(text, start) is not None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise InputError(f"the key {key!r} appears twice")
        content[key] = value
    return content


def _refuse_constant(name: str) -> None:
    raise InputError(f"{name} is not a number in JSON")


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_constant=_refuse_constant)


def _json_records(text: str, start: int) -> Iterator[Record]:
    """The items of one list, or values that follow each other."""
    in_list, counted, line = text.startswith("[", start), 0, 1

    def line_at(place: int) -> int:
        nonlocal counted, line
        counted, line = place, line + text.count("\n", counted, place)
        return line

    def skip(place: int) -> int:
        return _SPACE.match(text, place).end()  # type: ignore[union-attr]

    place = skip(start + in_list)
    while place < len(text) and not (in_list and text[place] == "]"):
        try:
            value, end = _DECODER.raw_decode(text, place)
            check_nesting(value)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            raise LineError(line_at(place), f"not valid JSON ({error.msg.removesuffix(' at')} at {where})") from None
        except RecursionError:
            raise LineError(line_at(place), f"nested more than {MOST_LEVELS} levels deep") from None
        except ValueError as error:
            raise LineError(line_at(place), error) from None
        yield line_at(place), value
        place = skip(end)
        if text.startswith(",", place):
            place = skip(place + 1)
        elif in_list and place < len(text) and text[place] != "]":
            raise LineError(line_at(place), "not valid JSON (the item before this one lacks its comma)")
    if in_list and (place == len(text) or (place := skip(place + 1)) < len(text)):
        raise LineError(line_at(place), "the list must end with one ']', and nothing after it")


def _find_header(text: str, columns: Collection[str]) -> tuple[int, str] | None:
    """Where it starts, and its separator. Empty rows and Excel's `sep=` line may come before it."""
    start = re.match(r'(?:(?:"?sep=."?|[ ,;\t|"]*)\n)*', text).end()  # type: ignore[union-attr]
    first = text[start : start + 4096].partition("\n")[0]
    for separator in [*(each for each in _SEPARATORS if each in first), _NO_SEPARATOR]:
        if {plain_key(name.strip(' "')) for name in first.split(separator)} & set(columns):
            return start, separator
    return None


def _table_records(text: str, columns: Collection[str]) -> Iterator[Record]:
    if not text.strip():
        return
    if (header := _find_header(text, columns)) is None:
        raise LineError(1, f"the first row must name the columns, with one of {', '.join(columns)} among them")
    start, separator = header
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    is_spaced = f"{separator} " in text[start : start + 4096].partition("\n")[0]
    rows = csv.reader(io.StringIO(text[start:]), delimiter=separator, skipinitialspace=is_spaced, strict=True)
    skipped = text.count("\n", 0, start)
    line = skipped + 1
    try:
        names = [plain_key(name) for name in next(rows)]
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise LineError(line, f"the column {twice[0]!r} appears twice")
        line = skipped + rows.line_num + 1
        for row in rows:
            if record := _row_record(names, row, separator, line):
                yield line, record
            line = skipped + rows.line_num + 1
    except csv.Error as error:
        raise LineError(line, f"a quoted cell does not end as CSV requires ({error})") from None


def _row_record(names: list[str], row: list[str], separator: str, line: int) -> dict[str, Cell]:
    record = {}
    for place, content in enumerate(row):
        name = names[place] if place < len(names) else ""
        if name and content.strip():
            record[name] = Cell(content)
            record[name].has_decimal_comma = separator != ","
        elif content.strip() and not (place == 0 and content.isdecimal()):  # pandas numbers its rows there
            raise LineError(line, f"cell {place + 1} has no column; put a cell with {separator!r} in double quotes")
    return record
