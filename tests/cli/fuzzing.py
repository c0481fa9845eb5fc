"""Wrong prompts files at random: records with odd values in every format, and the same with their bytes damaged."""

import csv
import io
import json
import random

from forest_jax.config.sections import SAMPLING_KEYS
from forest_jax.config.structured import StructuredOutputs

SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".txt")
_FORMS = ("prompt", "messages", "prompt_token_ids", "turns")
_KEYS = (*_FORMS, *sorted(SAMPLING_KEYS), "id", "question_id", "category", "metadata", "Max Tokens", "remarks", "")
_INNER_KEYS = ("role", "content", "tool_calls", "type", "schema", "json", "5", "-1", *StructuredOutputs.model_fields)
_SCALARS = (
    *(None, True, False, 0, 1, -1, 20, 2**31, 10**30, 10**400, 0.5, 1e308, float("inf"), float("nan")),
    *(
        "",
        " ",
        "\n",
        "a",
        "user",
        "1",
        "0,5",
        "2.000",
        "1e999",
        "9" * 5000,
        "²",
        "٣",
        "\ud800",
        "\0",
        "\ufeff",
        "\u2028",
    ),
    *('"', '"a" b', "a,b;c\td|e", "{}", "[]", '{"a": 1e999}', '"\\ud800"', "[" * 40 + "]" * 40, "[" * 3000),
    *("text", "json_object", "json_schema", "structural_tag"),
)
_PROMPTS = ("a", [{"role": "user", "content": "a"}], [1, 2], ["a", "b"])
_INSERTS = (
    *(bytes([byte]) for byte in b"\"',;|\t\n\r\\[]{}: \0\xff\x1f\x0c0-e"),
    b"\xef\xbb\xbf",
    b"\xff\xfe",
    b"sep=;\n",
)


def random_file(chance: random.Random) -> tuple[str, bytes]:
    """A suffix and a content."""
    records = [_record(chance) for _ in range(chance.randint(1, 3))]
    suffix = chance.choice(SUFFIXES)
    text = _text(records, chance.choice(SUFFIXES) if chance.random() < 0.2 else suffix, chance)
    encoding = chance.choice(["utf-8"] * 8 + ["utf-8-sig", "utf-16", "utf-32-be"])
    content = bytearray(text.encode(encoding, "surrogatepass"))
    for _ in range(chance.choice([0, 0, 0, 1, 2, 8])):
        start = chance.randint(0, len(content))
        stretch = content[start : start + chance.randint(0, 20)]
        piece = chance.choice([b"", chance.randbytes(1), chance.choice(_INSERTS), stretch * chance.randint(1, 50)])
        content[start : start + chance.choice([0, 1, len(stretch)])] = piece
    return suffix, bytes(content)


def _record(chance):
    form = chance.randrange(len(_FORMS))
    return {_FORMS[form]: _PROMPTS[form]} | {key: _value(chance) for key in chance.sample(_KEYS, chance.randint(0, 2))}


def _value(chance, depth=0):
    kind = chance.random() + depth / 8
    if kind < 0.15:
        return [_value(chance, depth + 1) for _ in range(chance.randint(0, 3))]
    if kind < 0.45:
        return {key: _value(chance, depth + 1) for key in chance.sample(_INNER_KEYS, chance.randint(0, 2))}
    return chance.choice(_SCALARS)


def _text(records, suffix, chance):
    if suffix == ".json":
        return json.dumps(records, indent=chance.choice([None, 1]))
    if suffix in (".jsonl", ".txt"):
        return "\n".join(json.dumps(record, ensure_ascii=chance.random() < 0.8) for record in records)
    table = io.StringIO()
    columns = list(dict.fromkeys(key for record in records for key in record))
    writer = csv.DictWriter(table, columns, delimiter="\t" if suffix == ".tsv" else chance.choice(",;|"))
    writer.writeheader()
    for record in records:
        writer.writerow({key: value if isinstance(value, str) else json.dumps(value) for key, value in record.items()})
    return table.getvalue()
