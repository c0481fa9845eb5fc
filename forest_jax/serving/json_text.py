"""Reads and writes JSON without stalling the event loop.

`json.loads` and `json.dumps` hold Python's lock from start to end, even on another thread. So a body is measured
before it is parsed, and a large answer is written a piece at a time.
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from forest_jax.errors import InputError, first_line
from forest_jax.text_files import MOST_LEVELS

Json = dict[str, Any]

MOST_PARTS = 100_000  # values other than integers and nulls
MOST_VALUES = 1 << 21  # which allows for many token ids
LONGEST_KEY = 1024
MOST_DIGITS = 512  # reading and writing an integer take the square of its length
MOST_SCHEMA_LEVELS = 72  # each level of a schema takes two or three of JSON
SCHEMA_KEYS = frozenset(["tools", "response_format", "structured_outputs", "guided_json", "text"])

# All up to the next bracket, string or end, and the colon of a key. No match is given up, so a scan takes linear time.
_PART = re.compile(r'(?P<before>[^][{}"]*+)(?:[][{}]|"(?P<text>(?:[^"\\]++|\\.)*+)"?\s*+(?P<colon>:)?|\Z)', re.DOTALL)
_SHAPES = bytes.maketrans(b"123456789eE", b"000000000..")  # a boolean gets a point, and a fraction one or two
_TOO_MANY_DIGITS = b"0" * (MOST_DIGITS + 1)
_PART_TYPES = frozenset([str, list, dict])


def read_object(content: bytes) -> Json:
    """Read a body. A key whose value is null counts as left out."""
    try:
        text = content.decode(json.detect_encoding(content), "surrogatepass")
        _check_extent(text)
        given = json.loads(text)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"the body cannot be read as JSON ({first_line(error)})") from None
    if not isinstance(given, dict):
        raise InputError("the body must be a JSON object")
    return without_nulls(given)


def without_nulls(given: Json) -> Json:
    """Return the keys that have a value."""
    return {key: value for key, value in given.items() if value is not None}


def _check_extent(text: str) -> None:
    """Refuse what would take long to parse, and name the option in which the limit is passed."""
    option = ""
    parts = values = depth = 0

    def refusal(problem: str) -> InputError:
        return InputError(f"{option}: {problem}" if option else problem)

    for found in _PART.finditer(text):
        between = found["before"].encode("ascii", "replace").translate(_SHAPES)
        values += between.count(b",")
        if values > MOST_VALUES:
            raise refusal(f"the body has more than {MOST_VALUES} values")
        if _TOO_MANY_DIGITS in between:
            raise refusal(f"a number has more than {MOST_DIGITS} digits")
        mark = text[found.end("before") : found.end("before") + 1]
        depth += (mark in ("[", "{")) - (mark in ("]", "}"))
        parts += (mark in ("[", "{", '"')) + between.count(b".")
        if parts > MOST_PARTS:
            raise refusal(f"the body has more than {MOST_PARTS} strings, lists, objects, fractions and booleans")
        if found["colon"]:
            if len(found["text"]) > LONGEST_KEY:
                raise refusal(f"a key is longer than {LONGEST_KEY} characters")
            if depth == 1:
                option = found["text"][:100]
        most_levels = MOST_SCHEMA_LEVELS if option in SCHEMA_KEYS else MOST_LEVELS
        if depth > most_levels + 1:
            raise refusal(f"the body is nested more than {most_levels} levels deep")
        if depth <= 0:  # the parser stops here too
            return


def _walk(value: Any) -> Iterator[str | list[Any] | Json]:
    """Yield the strings, lists and objects of a JSON value, keys too."""
    waiting = [[value]]
    while waiting:
        for item in [item for item in waiting.pop() if type(item) in _PART_TYPES]:
            yield item
            if not isinstance(item, str):
                waiting.append(item if isinstance(item, list) else [*item, *item.values()])


def is_larger(value: Any, limit: int) -> bool:
    """Whether a value has more characters and items than the limit. A huge one takes no longer than a large one."""
    return any(size > limit for size in itertools.accumulate(map(len, _walk(value))))


def write(value: Any) -> bytes:
    """Return JSON in ASCII. An iterator stands for a list, whose items are made, written and freed one by one."""
    written = bytearray()
    for piece in _pieces(value):
        written += piece.encode()
    return bytes(written)


def _pieces(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield "{"
        for place, (key, item) in enumerate(value.items()):
            yield f"{', ' if place else ''}{json.dumps(key)}: "
            yield from _pieces(item)
        yield "}"
    elif isinstance(value, Iterator):
        yield "["
        for place, item in enumerate(value):
            yield f"{', ' if place else ''}{json.dumps(item)}"
        yield "]"
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for place, item in enumerate(value):
            yield ", " if place else "["
            yield from _pieces(item)
        yield "]"
    else:
        yield json.dumps(value)
