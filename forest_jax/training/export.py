"""A new drafter's `config.json` and tensors, in the layout in which its family is published."""

import json
import shutil
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from forest_jax.config import TrainingConfig
from forest_jax.errors import InputError
from forest_jax.models.architecture import AttentionShape
from forest_jax.models.model import ModelInfo
from forest_jax.training.student import Tensors

_CLASSES = {"dflash": "DFlash", "dflash2": "DFlash2", "dspark": "DSpark", "domino": "Domino", "treeflash": "TreeFlash"}


def new_config(settings: TrainingConfig, target: ModelInfo, mask_token: int) -> dict[str, Any]:
    """Sizes that the settings leave open follow the target."""
    architecture, family = target.architecture, settings.family
    layers, attention = len(architecture.layers), architecture.first(AttentionShape) or AttentionShape(8, 2, 64)
    taps = settings.target_layers or sorted({round(layers * share) for share in (0.1, 0.4, 0.7, 0.9)} - {layers})
    if max(taps) >= layers:
        raise InputError(f"training.target_layers must be below the {layers} layers of {target.name}")
    options: dict[str, Any] = {"mask_token_id": mask_token, "target_layer_ids": list(taps)}
    if family == "dflash2":
        group = next(size for size in (16, 8, 4, 2, 1) if architecture.hidden_size % size == 0)
        options |= {
            "conv_kernel_size": 2,
            "conv_group_size": group,
            "selector_rank": settings.rank,
            "selector_top_k": 16,
        }
    elif family == "dspark":
        options |= {"projector_type": family, "markov_rank": settings.rank, "markov_head_type": settings.markov}
        options |= {"enable_confidence_head": True, "confidence_head_with_markov": True}
    elif family == "domino":
        options |= {"projector_type": family, "emb_dim": settings.rank, "gru_hidden_dim": settings.state_size}
        options |= {"pure_draft_prefix_len": 1}
    shifted = family == "dspark" if settings.shifted is None else settings.shifted
    if family == "domino" or shifted != (family == "dspark"):
        options["shift_label" if family == "domino" else "sample_from_anchor"] = shifted
    config = {
        "architectures": [f"{_CLASSES[family]}DraftModel"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "vocab_size": architecture.vocab_size,
        "hidden_size": architecture.hidden_size,
        "intermediate_size": settings.mlp_size or 3 * architecture.hidden_size,
        "num_hidden_layers": settings.layers,
        "layer_types": ["full_attention"] * settings.layers,
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "max_position_embeddings": architecture.max_positions,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": architecture.rope.theta if architecture.rope else 1e6,
        },
        "num_target_layers": layers,
        "block_size": settings.block_size,
        "dflash_config": options,
    }
    if family == "treeflash":
        config["treeflash_config"] = {"ar_approximation": "swiglu"}
    if settings.draft_vocab_size and settings.draft_vocab_size < architecture.vocab_size:
        config["draft_vocab_size"] = settings.draft_vocab_size
    return config


def export(folder: Path, config: dict[str, Any], tensors: Tensors) -> None:
    """The target's tables are left out, but for the rows of a smaller vocabulary."""
    stored = {name: np.asarray(tensor).astype(jnp.bfloat16) for name, tensor in tensors.items() if name != "d2t"}
    del stored["embed_tokens.weight"]
    if "d2t" in tensors:
        offsets = np.asarray(tensors["d2t"], np.int64)
        stored |= {"d2t": offsets, "t2d": np.isin(np.arange(config["vocab_size"]), offsets + np.arange(len(offsets)))}
    else:
        del stored["lm_head.weight"]
    save_file(stored, folder / "model.safetensors.partial", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    shutil.copymode(folder / "config.json", folder / "model.safetensors.partial")  # it was written for its owner alone
    (folder / "model.safetensors.partial").replace(folder / "model.safetensors")
