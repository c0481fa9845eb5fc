"""Seeded, varied JSON schemas whose answers are short, so that a random model can finish them."""

import random

FORMATS = ["date", "time", "uuid", "ipv4"]
PATTERNS = ["^[a-c]{2,4}$", r"^\d{3}-[A-Z]$", "^(yes|no|é)!?$"]
NAMES = ["id", "name", "a b", 'q"uote', "größe", "items", "type", "🦔"]


def random_schema(seed):
    pick = random.Random(seed)
    definitions = {}

    def scalar():
        low = pick.randint(-50, 50)
        return pick.choice(
            [
                {"type": "boolean"},
                {"type": ["null", "boolean"]},
                {"type": "integer", "minimum": low, "maximum": low + pick.randint(0, 300)},
                {"type": "integer", "exclusiveMinimum": 0, "exclusiveMaximum": 90, "multipleOf": pick.randint(2, 9)},
                {"type": "number", "minimum": low + 0.5, "maximum": low + 3},
                {"type": "string", "minLength": pick.randint(0, 2), "maxLength": pick.randint(2, 5)},
                {"type": "string", "pattern": pick.choice(PATTERNS)},
                {"type": "string", "format": pick.choice(FORMATS)},
                {"enum": pick.sample(["red", "dark red", 7, 7.5, None, True, [1], "a\nb"], 3)},
                {"const": pick.choice([{"k": [1, 2]}, "fixed", 0])},
            ]
        )

    def nested(depth):
        kind = pick.choice(["object", "object", "array", "tuple", "anyOf", "oneOf", "allOf", "$ref", "scalar"])
        if depth == 0 or kind == "scalar":
            return scalar()
        if kind == "object":
            names = pick.sample(NAMES, pick.randint(1, 3))
            fields = {"properties": {name: nested(depth - 1) for name in names}, "additionalProperties": False}
            return {"type": "object", "required": names[: pick.randint(0, 3)], **fields}
        if kind == "array":
            return {"type": "array", "items": nested(depth - 1), "minItems": pick.randint(0, 2), "maxItems": 2}
        if kind == "tuple":
            return {"type": "array", "prefixItems": [scalar(), scalar()], "items": False, "minItems": 2}
        if kind == "anyOf":
            return {"anyOf": [nested(depth - 1), nested(depth - 1)]}
        if kind == "oneOf":
            return {"oneOf": [{"type": "boolean"}, {"type": "array", "items": scalar(), "maxItems": 1}]}
        if kind == "allOf":
            return {"allOf": [{"type": "integer", "minimum": pick.randint(0, 9)}, {"maximum": pick.randint(9, 99)}]}
        inner = nested(depth - 1)
        definitions[name := f"d{len(definitions)}"] = inner
        return {"$ref": f"#/$defs/{name}"}

    schema = nested(2)
    return schema | {"$defs": definitions} if definitions else schema
