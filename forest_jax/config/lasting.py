"""Sampling settings as a hash or a manifest keeps them, in a form that later versions will write too."""

import json
from typing import Any

from forest_jax.config.sections import SamplingParams


def lasting_dump(params: SamplingParams, **options: Any) -> dict[str, Any]:
    """A dump under pydantic's `options`. The answer's form is text, since the order of a schema's keys counts."""
    dump = params.model_dump(mode="json", **options)
    if params.structured_outputs is not None:
        dump["structured_outputs"] = json.dumps(
            params.structured_outputs.model_dump(exclude_defaults=True), default=str
        )
    return dump
