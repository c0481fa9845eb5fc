"""Sums up the calls that `traffic.py` has sent."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from forest_jax.benchmark.traffic import Sample

PERCENTILES = {"median": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}


def traffic_figures(samples: Sequence[Sample]) -> dict[str, Any]:
    """Only the calls that succeeded count in the latencies and the tokens. The run's time is that of all calls."""
    seconds = max(sample.ended for sample in samples)
    good = [sample for sample in samples if sample.error is None]
    prompt_tokens = sum(sample.prompt_tokens for sample in good)
    output_tokens = sum(sample.output_tokens for sample in good)
    chunks = sum(len(sample.chunks) for sample in good)
    failures = Counter(sample.error for sample in samples if sample.error is not None)
    latencies = {
        "first_token": [_first_token_at(sample) - sample.sent for sample in good],
        "per_token": [
            (sample.ended - _first_token_at(sample)) / (sample.output_tokens - 1)
            for sample in good
            if sample.chunks and sample.output_tokens > 1
        ],
        "between_chunks": [later - earlier for each in good for earlier, later in itertools.pairwise(each.chunks)],
        "end_to_end": [sample.ended - sample.sent for sample in good],
        "held_back": [max(sample.sent - sample.due, 0) for sample in samples],
    }
    return {
        "requests": len(samples),
        "succeeded": len(good),
        "failed": len(samples) - len(good),
        "failures": [{"cause": cause, "count": count} for cause, count in failures.most_common()],
        "seconds": seconds,
        "prompt_tokens": prompt_tokens,
        "output_tokens": output_tokens,
        "requests_per_second": len(good) / seconds,
        "output_tokens_per_second": output_tokens / seconds,
        "total_tokens_per_second": (prompt_tokens + output_tokens) / seconds,
        "tokens_per_chunk": output_tokens / chunks if chunks else None,
        "peak_concurrency": _peak_concurrency(samples),
        **{f"{name}_milliseconds": _distribution(values) for name, values in latencies.items()},
    }


def _first_token_at(sample: Sample) -> float:
    """An answer may be nothing but its end-of-sequence token."""
    return sample.chunks[0] if sample.chunks else sample.ended


def _distribution(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    milliseconds = 1000 * np.array(seconds)
    percentiles = np.percentile(milliseconds, list(PERCENTILES.values())).tolist()
    return {"mean": float(milliseconds.mean()), **dict(zip(PERCENTILES, percentiles, strict=True))}


def _peak_concurrency(samples: Sequence[Sample]) -> int:
    changes = sorted(change for sample in samples for change in ((sample.sent, 1), (sample.ended, -1)))
    return max(itertools.accumulate(change for _, change in changes))
