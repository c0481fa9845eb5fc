"""From a target and prompts to a drafter in a folder. Running it again goes on where it stopped."""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from forest_jax.config import Config, SamplingParams, TrainingConfig
from forest_jax.drafters.block.checkpoint import BlockSource
from forest_jax.drafters.block.config import BlockShape, parse_block
from forest_jax.engine import setup
from forest_jax.engine.engine import Engine
from forest_jax.engine.intake import Prompt
from forest_jax.engine.mesh import pick_mesh
from forest_jax.errors import InputError
from forest_jax.models.hub import read_json
from forest_jax.models.model import ModelInfo, Progress
from forest_jax.training.answers import Text, answer, invent_prompts
from forest_jax.training.batches import Batcher
from forest_jax.training.export import export, new_config
from forest_jax.training.optimise import Report, Trainer
from forest_jax.training.student import Tensors, initial_tensors

_VERSION = 1


def train(
    config: Config,
    prompts: Sequence[Prompt],
    params: Sequence[SamplingParams | None],
    output: Path,
    texts_folder: Path,
    progress: Progress,
    report: Report,
) -> None:
    """`texts_folder` keeps the target's answers, which runs for several drafters may share."""
    settings = config.training
    if config.mesh.tensor > 1 or config.mesh.hosts > 1 or settings.batch % config.mesh.data:
        raise InputError("training runs on one host, with mesh.tensor=1 and a mesh.data that divides training.batch")
    mesh = pick_mesh(config.mesh)
    info = setup.inspect_target(config, *mesh.devices.shape)
    start = BlockSource.inspect(settings.backbone, info) if settings.backbone else None
    drafter_config = new_config(settings, info, start.shape.mask_token if start else _mask_token(info))
    shape = parse_block(drafter_config, "training", len(info.architecture.layers))
    trained, fixed = _starting_tensors(settings, shape, start)

    sources = config.model_dump(mode="json", include={"target", "sampling", "chat"})
    sources |= {"prompts": zlib.crc32(repr((prompts, params)).encode()), "invent": settings.invent}
    _claim(texts_folder, "texts.json", sources)
    _claim(
        output,
        "training.json",
        sources | settings.model_dump(mode="json", exclude={"checkpoint_every", "remember_states"}),
    )

    target = setup.load_target(config, mesh, progress)
    engine = Engine(target, config.model_copy(update={"target": None}), progress=progress)
    invented = invent_prompts(
        engine, info, settings.invent, config.sampling.seed or 0, texts_folder / "invented.jsonl", progress
    )
    texts = answer(
        engine, [*prompts, *invented], [*params, *[None] * len(invented)], texts_folder / "answers.jsonl", progress
    )
    del engine
    if len(texts) < 2:
        raise InputError(f"training needs at least 2 answers of 2 tokens or more, and has {len(texts)}")
    texts = [texts[index] for index in np.random.default_rng(0).permutation(len(texts))]

    fixed |= _target_tables(info, shape, texts)
    on_cpu = mesh.devices.flat[0].platform == "cpu"
    batcher = Batcher(
        target, shape.taps, texts, remember=on_cpu if settings.remember_states is None else settings.remember_states
    )
    trainer = Trainer(settings, shape, info.vocab_size, mesh)
    export(
        output,
        drafter_config,
        fixed | trainer.run(trained, fixed, batcher, len(texts), output / "checkpoints", progress, report),
    )


def _claim(folder: Path, name: str, settings: dict[str, Any]) -> None:
    """Note what a folder's contents follow from, and refuse to go on from those of other settings."""
    file, settings = folder / name, {"version": _VERSION} | settings
    if not file.exists():
        if taken := [other for other in _CONTENTS[name] if (folder / other).exists()]:
            raise InputError(f"{folder} already has {taken[0]}, which training would replace; choose another folder")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(settings, indent=2) + "\n")
        except OSError as error:
            raise InputError(f"cannot write to {folder}: {error.strerror}") from error
    stored = read_json(file)
    if changed := [key for key, value in stored.items() if settings.get(key) != value]:
        raise InputError(
            f"{file} is from a run with another {changed[0]!r}; restore it to resume, or choose another folder"
        )


_CONTENTS = {
    "texts.json": ("answers.jsonl", "invented.jsonl"),
    "training.json": ("config.json", "model.safetensors", "checkpoints"),
}


def _mask_token(target: ModelInfo) -> int:
    """One that texts hardly ever hold: the last special token, or else the last token."""
    special = set(target.tokenizer.special_ids.values()) - target.eos_ids if target.tokenizer else set()
    return max(special, default=target.vocab_size - 1)


def _starting_tensors(
    settings: TrainingConfig, shape: BlockShape, start: BlockSource | None
) -> tuple[Tensors, Tensors]:
    """Those to train, and those to leave as they are."""
    tensors = initial_tensors(shape, settings.seed)
    if start is None:
        return tensors, {}
    theirs, checkpoint = start.open_weights()
    for key in ("rows", "shifted", "taps", "convolution", "causal"):
        if getattr(theirs, key) != getattr(shape, key):
            raise InputError(
                f"training.backbone has {key}={getattr(theirs, key)}, but these settings give {getattr(shape, key)}"
            )
    if (theirs.body.layers, theirs.body.rope) != (shape.body.layers, shape.body.rope):
        raise InputError("training.backbone has other layers than training.layers and training.mlp_size give")
    backbone = {}
    for name in tensors:
        if (inner := name.removeprefix(shape.prefix)).startswith(("fc.", "hidden_norm.", "norm.", "layers.")):
            stored = checkpoint.stored[theirs.prefix + inner]
            backbone[name] = np.array(stored.read(range(stored.shape[0])), np.float32)
    if not settings.freeze_backbone:
        return tensors | backbone, {}
    return {name: tensor for name, tensor in tensors.items() if name not in backbone}, backbone


def _target_tables(target: ModelInfo, shape: BlockShape, texts: Sequence[Text]) -> Tensors:
    """Its embedding and output head. A smaller vocabulary takes the answers' commonest tokens."""
    checkpoint, size = target.open_weights(), target.architecture.vocab_size
    names = checkpoint.architecture.names
    embedding = checkpoint.stored[f"{names.prefixes[0]}.{names.embedding}.weight"]
    output = checkpoint.stored.get("lm_head.weight", embedding)
    counts = np.bincount([token for text in texts for token in text.tokens[text.prompt_length :]], minlength=size)
    tokens = np.sort(np.argsort(-counts, kind="stable")[: shape.draft_vocab_size])
    tables = {"embed_tokens.weight": embedding.read(range(size)), "lm_head.weight": output.read(tokens)}
    offsets = {"d2t": (tokens - np.arange(len(tokens))).astype(np.int32)} if len(tokens) < size else {}
    return {name: np.array(table, np.float32) for name, table in tables.items()} | offsets
