"""Collects the rules of a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from forest_jax.config.enforceable import enforceable
from forest_jax.config.structured import JSON_LAYOUT, MOST_CHARACTERS
from forest_jax.errors import InputError
from forest_jax.parsers.stream import Markers

ANY_TEXT = "/(?s:.*)/"
GAP = r"/[ \n]{1,2}/?"  # bounded, or a model might never leave the white space


class Rules:
    """Rules whose names begin with a prefix. Each method returns an expression, for use in further rules."""

    def __init__(self, markers: Markers, prefix: str) -> None:
        self.markers = markers
        self._prefix = prefix
        self._names: dict[str, str] = {}
        self._lines: list[str] = []
        self._size = 0

    def text(self, name: str, expression: str) -> str:
        """All rules, after one more that has a name of the caller's."""
        return "\n".join([f"{name}: {expression}", *self._lines])

    def exactly(self, *pieces: str) -> str:
        """Some markers and texts in a row. Each is a lexeme of its own."""
        ids = self.markers.ids
        return " ".join(f"<[{ids[piece]}]>" if piece in ids else json.dumps(piece) for piece in pieces if piece)

    def rule(self, expression: str) -> str:
        """A name for an expression that is used more than once."""
        return self.define(expression, lambda: expression)

    def define(self, key: str, build: Callable[[], str], *, options: str = "", is_terminal: bool = False) -> str:
        """The one rule for a key. It has its name before it is built, so it may refer to itself."""
        if key not in self._names:
            name = f"{self._prefix}_{len(self._names)}"
            self._names[key] = name.upper() if is_terminal else name
            line = f"{self._names[key]}{options}: {build()}"
            self._lines.append(line)
            self._size += len(line)
            if self._size > MOST_CHARACTERS:
                raise InputError(f"the grammar is larger than the limit of {MOST_CHARACTERS >> 10} KiB")
        return self._names[key]

    def terminal(self, expression: str) -> str:
        """One lexeme, from literals and regular expressions."""
        return self.define(f"terminal {expression}", lambda: expression, is_terminal=True)

    def json(self, schema: Mapping[str, Any]) -> str:
        """JSON that follows a schema, in the one layout that forces the most tokens."""
        whole = enforceable(_without_descriptions(schema), JSON_LAYOUT)
        try:
            text = json.dumps(whole, allow_nan=False)
        except ValueError:
            raise InputError("a schema cannot hold NaN or an infinity") from None
        return self.rule(f"%json {text}")

    def text_until(self, marker: str, text: str = ANY_TEXT) -> str:
        """Some text, up to and with the first marker at which it is whole."""
        if marker in self.markers.ids:
            return f"{self.terminal(text)} {self.exactly(marker)}"
        lazy = f"{self.terminal(text)} {self.exactly(marker)}"
        return self.define(f"lazy {lazy}", lambda: lazy, options="[lazy]")

    def string_until(self, marker: str, string: str, pad: str = "") -> str:
        """The same for a text that must not hold the marker, and has `pad` before it."""
        if string == ANY_TEXT:
            return self.text_until(marker)
        if marker not in self.markers.ids:
            string = f"({string}) & ~({ANY_TEXT} {self.exactly(marker)} {ANY_TEXT})"
        return self.text_until(marker, f"({string}) {self.exactly(pad)}")


def either(expressions: Iterable[str]) -> str:
    """Any one of some expressions."""
    return f"({' | '.join(dict.fromkeys(expressions))})"


def _without_descriptions(value: Any) -> Any:
    """They are most of a real tool's size. A property of that name has a schema, and so is never text."""
    if isinstance(value, list):
        return [_without_descriptions(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    kept = {key: item for key, item in value.items() if key != "description" or not isinstance(item, str)}
    return {key: item if key in ("const", "enum") else _without_descriptions(item) for key, item in kept.items()}
