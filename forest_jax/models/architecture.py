"""A model's shape, read from its `config.json`."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from forest_jax.errors import InputError

_FAMILIES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
_LLAMA3_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")

# Options that change the mathematics, each with the values that this code implements.
_FIXED_OPTIONS: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "quantization_config": (),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
}


@dataclass(frozen=True)
class Rope:
    """Rotary positions. `llama3` holds the values of `_LLAMA3_KEYS` when long wavelengths are stretched."""

    theta: float
    llama3: tuple[float, ...] | None = None

    def frequencies(self, head_dim: int) -> Float[np.ndarray, "half"]:
        """Radians a position, for each pair of channels."""
        exponent = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
        frequency = 1 / (self.theta ** exponent.astype(np.float64)).astype(np.float32)
        if self.llama3 is None:
            return frequency
        factor, low, high, original_context = self.llama3
        turns = original_context * frequency / (2 * math.pi)
        kept = np.clip((turns - low) / (high - low), 0, 1)
        return (frequency * (kept + (1 - kept) / factor)).astype(np.float32)


@dataclass(frozen=True)
class Architecture:
    """Everything static about a decoder."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # one for each layer
    norm_epsilon: float
    rope: Rope
    max_positions: int
    tied_head: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    stored_dtype: str

    @property
    def kv_width(self) -> int:
        """Numbers that one token adds to one layer's cache."""
        return 2 * self.kv_heads * self.head_dim


def parse_architecture(config: dict[str, Any], name: str) -> Architecture:
    """Refuses by name whatever would make our logits differ from those of transformers."""
    try:
        # A null counts as absent, except that only an absent window has a default.
        return _parse({key: value for key, value in ({"sliding_window": 4096} | config).items() if value is not None})
    except KeyError as error:
        raise InputError(f"{name}: config.json lacks {error}") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{name}: config.json: {error}") from None


def _parse(config: dict[str, Any]) -> Architecture:
    family = config["model_type"]
    if family not in _FAMILIES:
        raise InputError(f"unsupported model_type {family!r}; supported: {', '.join(_FAMILIES)}")
    if _FAMILIES[family] not in (config.get("architectures") or [_FAMILIES[family]]):
        raise InputError(f"unsupported architecture {config['architectures']}; supported: {_FAMILIES[family]}")
    for option, allowed in _FIXED_OPTIONS.items():
        if option in config and config[option] not in allowed:
            raise InputError(f"unsupported option {option}={config[option]!r}")

    def size(key: str, default: int | None = None) -> int:
        value = config[key] if default is None else config.get(key, default)
        if not isinstance(value, int) or value < 1:
            raise InputError(f"{key} must be a positive integer, not {value!r}")
        return value

    heads = size("num_attention_heads")
    kv_heads = size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise InputError(f"num_key_value_heads {kv_heads} does not divide num_attention_heads {heads}")
    head_dim = size("head_dim", 128 if family == "qwen3" else size("hidden_size") // heads)
    if head_dim % 2:
        raise InputError(f"head_dim must be even for rotary positions, not {head_dim}")
    attention_bias = family != "qwen2" and bool(config.get("attention_bias"))
    layers = size("num_hidden_layers")
    return Architecture(
        vocab_size=size("vocab_size"),
        hidden_size=size("hidden_size"),
        mlp_size=size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=(None,) * layers if family == "llama" else _windows(config, layers),
        norm_epsilon=float(config.get("rms_norm_eps", 1e-6)),
        rope=_rope(config),
        max_positions=size("max_position_embeddings", 2048 if family == "llama" else 32768),
        tied_head=bool(config.get("tie_word_embeddings")),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
        qk_norm=family == "qwen3",
        stored_dtype=config.get("dtype", config.get("torch_dtype", "float32")),
    )


def _windows(config: dict[str, Any], layers: int) -> tuple[int | None, ...]:
    window = config.get("sliding_window") if config.get("use_sliding_window") else None
    full_layers = config.get("max_window_layers", 28) if window else layers
    kinds = config.get("layer_types") or [
        "full_attention" if i < full_layers else "sliding_attention" for i in range(layers)
    ]
    if unknown := set(kinds) - {"full_attention", *["sliding_attention"] * bool(window)}:
        raise InputError(f"unsupported layer type {min(unknown)!r}")
    if len(kinds) != layers:
        raise InputError(f"layer_types lists {len(kinds)} layers, but num_hidden_layers is {layers}")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _rope(config: dict[str, Any]) -> Rope:
    options = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta = float(options.get("rope_theta", config.get("rope_theta", 10000)))
    kind = options.get("rope_type", options.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise InputError(f"unsupported rope type {kind!r}; supported: default, llama3")
    if options.get("partial_rotary_factor", 1) != 1:
        raise InputError(f"unsupported option partial_rotary_factor={options['partial_rotary_factor']!r}")
    return Rope(theta, tuple(float(options[key]) for key in _LLAMA3_KEYS) if kind == "llama3" else None)
