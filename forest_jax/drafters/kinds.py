"""The `drafter` section of a config: each kind's settings, and how to build it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from forest_jax.drafters.beam import Beam
from forest_jax.drafters.block.checkpoint import BlockSource
from forest_jax.drafters.block.config import BlockShape, DominoShape, MarkovShape, SelectorShape, TreeFlashShape
from forest_jax.drafters.block.drafter import BlockDrafter, Scoring
from forest_jax.drafters.block.model import BlockModel
from forest_jax.drafters.calibration import Calibrated
from forest_jax.drafters.lm import LMDrafter
from forest_jax.drafters.protocol import Drafter
from forest_jax.drafters.retrieval import RetrievalDrafter
from forest_jax.errors import InputError, nearest
from forest_jax.models.model import DType, Loader, Model, ModelInfo, inspect_model
from forest_jax.schema import AUTO, Section, refusal

Weights = Model | BlockModel


class _Kind(Section):
    @property
    def draws(self) -> bool:
        """Whether its candidates are random draws, to be verified by recursive rejection."""
        return False

    @property
    def source(self) -> tuple[Any, ...]:
        """Equal for two sections that `load` the same weights."""
        return tuple(self.model_dump(include={"kind", "model", "dtype"}).values())

    def check(self, target: ModelInfo, dtype: DType, loader: Loader) -> None:
        """Refuse a drafter that cannot serve a target of this dtype, before the target is loaded."""

    def load(self, target: Model, loader: Loader) -> Weights | None:
        """Its weights, if it has any."""
        return None

    def build(self, target: Model, model: Weights | None, *, branching: bool) -> Drafter | None:
        """The drafter, on what `load` gave or on a model that the caller has loaded."""
        if model is not None:
            raise InputError("a model was passed as the drafter, which needs drafter.kind=lm")
        return None


class NoDrafter(_Kind):
    """Plain decoding."""

    kind: Literal["none"] = "none"


class _BeamKind(_Kind):
    depth: Annotated[Annotated[int, Field(ge=1, le=64)] | None, AUTO] = None
    width: int = Field(default=4, ge=1, le=64)
    children: int = Field(default=4, ge=1, le=64)
    sharpness: float = Field(default=1.0, gt=0)
    stop_below: float = Field(default=0.0, ge=0, le=1)
    survivors_only: bool = False
    depth_penalty: float = Field(default=0.0, ge=0, le=100)
    calibrate: bool = False
    rule: Literal["shared_noise", "recursive_rejection"] = "shared_noise"

    @property
    def draws(self) -> bool:
        return self.rule == "recursive_rejection"

    @pydantic.model_validator(mode="after")
    def _ranks_before_drawing(self) -> Self:
        """Each of these would let a draw decide whether it, or another node with the same draws, is verified."""
        for key in ("stop_below", "parents", "confidence"):
            if self.draws and key in self.model_fields_set and getattr(self, key):
                raise refusal(key, "would bias the samples of drafter.rule=recursive_rejection")
        return self

    def _beam(self, *, branching: bool, depth: int = 8) -> Beam:
        width, children = (self.width, self.children) if branching else (1, 1)
        stop_below = 0.0 if self.draws else self.stop_below
        return Beam(
            self.depth or depth,
            width,
            children,
            self.sharpness,
            stop_below,
            self.survivors_only,
            self.depth_penalty,
            self.draws,
        )

    def _calibrated(self, drafter: Drafter) -> Drafter:
        return Calibrated(drafter) if self.calibrate else drafter


class LMKind(_BeamKind):
    """A small model with the target's tokenizer."""

    kind: Literal["lm"] = "lm"
    model: str | None = Field(default=None, min_length=1)
    dtype: DType = "auto"
    sharpness: float = Field(default=1.1, gt=0)
    stop_below: float = Field(default=0.4, ge=0, le=1)

    def check(self, target: ModelInfo, dtype: DType, loader: Loader) -> None:
        info = self._inspect(target)
        loader.needs(info.architecture, dtype if self.dtype == "auto" else self.dtype)
        info.open_weights()

    def load(self, target: Model, loader: Loader) -> Model:
        dtype: Any = target.decoder.dtype.name if self.dtype == "auto" else self.dtype
        return loader.load(self._inspect(target.info), dtype)

    def build(self, target: Model, model: Weights | None, *, branching: bool) -> Drafter:
        assert isinstance(model, Model)
        if self.model not in (None, model.info.name) or self.dtype not in ("auto", model.decoder.dtype.name):
            raise InputError(f"drafter.model and drafter.dtype do not describe {model.info.name}, which was passed")
        _check_tokenizers(target.info, model.info)
        vocab_size = min(target.info.vocab_size, model.info.vocab_size)
        return self._calibrated(LMDrafter(model.decoder, self._beam(branching=branching), vocab_size))

    def _inspect(self, target: ModelInfo) -> ModelInfo:
        if self.model is None:
            raise InputError("drafter.model: is required for drafter.kind=lm")
        info = inspect_model(self.model)
        _check_tokenizers(target, info)
        return info


def _check_tokenizers(target: ModelInfo, drafter: ModelInfo) -> None:
    if target.tokenizer and drafter.tokenizer and (difference := target.tokenizer.difference_from(drafter.tokenizer)):
        raise InputError(f"drafter {drafter.name} has another tokenizer than {target.name}: {difference}")
    if target.tokenizer and not drafter.tokenizer:
        raise InputError(f"drafter {drafter.name} has no tokenizer.json to compare with the target's")


class RetrievalKind(_BeamKind):
    """Matches in the request's text, and a table of successors."""

    kind: Literal["retrieval"] = "retrieval"
    max_ngram: int = Field(default=8, ge=1, le=64)
    successors: int = Field(default=8, ge=1, le=64)

    def build(self, target: Model, model: Weights | None, *, branching: bool) -> Drafter:
        super().build(target, model, branching=branching)
        beam = self._beam(branching=branching)
        return self._calibrated(RetrievalDrafter(beam, target.info.vocab_size, self.max_ngram, self.successors))


_Count = Annotated[Annotated[int, Field(ge=0, le=4096)] | None, AUTO]


class BlockKind(_BeamKind):
    """A DFlash, DFlash2, DSpark, Domino or TreeFlash checkpoint. What is `auto` follows its family."""

    kind: Literal["block"] = "block"
    model: str = Field(min_length=1)
    dtype: DType = "auto"
    head: bool = True
    shortlist: _Count = None
    parents: _Count = None
    confidence: bool = False

    def check(self, target: ModelInfo, dtype: DType, loader: Loader) -> None:
        source = BlockSource.inspect(self.model, target)
        self._scoring(source.shape)
        loader.needs(source.shape.body, dtype if self.dtype == "auto" else self.dtype)
        source.open_weights()

    def load(self, target: Model, loader: Loader) -> BlockModel:
        dtype: Any = target.decoder.dtype.name if self.dtype == "auto" else self.dtype
        return BlockSource.inspect(self.model, target.info).load(dtype, loader)

    def build(self, target: Model, model: Weights | None, *, branching: bool) -> Drafter:
        if not isinstance(model, BlockModel):
            raise InputError("a language model was passed as the drafter, which needs drafter.kind=lm")
        beam = self._beam(branching=branching, depth=model.shape.depth)
        embedding, output = model.embedding or target.decoder.embedding, model.output or target.decoder.output
        scoring = self._scoring(model.shape)
        return self._calibrated(BlockDrafter(model, embedding, output, beam, scoring, target.info.vocab_size))

    def _scoring(self, shape: BlockShape) -> Scoring:
        head = shape.head if self.head else None
        shortlist = head.top_k if isinstance(head, SelectorShape) else 64 if isinstance(head, DominoShape) else 0
        shortlist = shortlist if self.shortlist is None else self.shortlist
        parents = shortlist if isinstance(head, SelectorShape) else 16 if isinstance(head, TreeFlashShape) else 0
        parents = 0 if self.draws else parents if self.parents is None else self.parents
        has_state = isinstance(head, DominoShape) or (isinstance(head, MarkovShape) and head.kind == "rnn")
        for key, problem, applies in (
            ("depth", f"drafts only {shape.depth} tokens", (self.depth or 0) > shape.depth),
            ("parents", "has no head in use", parents and head is None),
            ("parents", "has a head that depends on the whole path", parents and has_state),
            ("confidence", "has no confidence head", self.confidence and not shape.confidence_inputs),
            ("confidence", "needs its head for that", self.confidence and head != shape.head),
        ):
            if applies:
                raise InputError(f"drafter.{key}={str(getattr(self, key)).lower()}, but {self.model} {problem}")
        tokens = shape.draft_vocab_size
        return Scoring(self.head, min(shortlist, tokens), min(parents, tokens), self.confidence)


KINDS: dict[str, type[_Kind]] = {"none": NoDrafter, "lm": LMKind, "block": BlockKind, "retrieval": RetrievalKind}


def _validate(given: Any) -> _Kind:
    if not isinstance(given, Mapping):
        return given if isinstance(given, _Kind) else NoDrafter.model_validate(given)
    if given.keys() - {"kind"} and not given.get("kind"):
        raise refusal("kind", f"is required; choose from {', '.join(KINDS)}")
    kind = str(given.get("kind") or "none")
    if kind not in KINDS:
        raise refusal("kind", f"unknown drafter {kind!r}; {nearest(kind, KINDS)}")
    if kind == "none":  # a switch: it turns off whatever drafter the other keys describe
        known = {key for other in KINDS.values() for key in other.model_fields}
        for key in given.keys() - known:
            raise refusal(key, f"unknown key; {nearest(str(key), known)}")
        return NoDrafter()
    return KINDS[kind].model_validate(given)


DrafterConfig = Annotated[pydantic.SerializeAsAny[_Kind], pydantic.BeforeValidator(_validate)]
