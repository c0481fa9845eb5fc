"""The `drafter` section of a config: each kind's settings, and how to build it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from forest_jax.drafters.beam import Beam
from forest_jax.drafters.lm import LMDrafter
from forest_jax.drafters.protocol import Drafter
from forest_jax.drafters.retrieval import RetrievalDrafter
from forest_jax.errors import InputError, nearest
from forest_jax.models.model import DType, Loader, Model, ModelInfo, inspect_model
from forest_jax.schema import Section, refusal


class _Kind(Section):
    def check(self, target: ModelInfo, dtype: DType, loader: Loader) -> None:
        """Refuse a drafter that cannot serve a target of this dtype, before the target is loaded."""

    def load(self, target: Model, loader: Loader) -> Model | None:
        """Its weights, if it has any."""
        return None

    def build(self, target: Model, model: Model | None, *, branching: bool) -> Drafter | None:
        """The drafter, on what `load` gave or on a model that the caller has loaded."""
        if model is not None:
            raise InputError("a model was passed as the drafter, which needs drafter.kind=lm")
        return None


class NoDrafter(_Kind):
    """Plain decoding."""

    kind: Literal["none"] = "none"


class _BeamKind(_Kind):
    depth: int = Field(default=8, ge=1, le=64)
    width: int = Field(default=4, ge=1, le=64)
    children: int = Field(default=4, ge=1, le=64)
    sharpness: float = Field(default=1.0, gt=0)
    stop_below: float = Field(default=0.0, ge=0, le=1)

    def _beam(self, *, branching: bool) -> Beam:
        width, children = (self.width, self.children) if branching else (1, 1)
        return Beam(self.depth, width, children, self.sharpness, self.stop_below)


class LMKind(_BeamKind):
    """A small model with the target's tokenizer."""

    kind: Literal["lm"] = "lm"
    model: str | None = Field(default=None, min_length=1)
    dtype: DType = "auto"
    sharpness: float = Field(default=1.1, gt=0)
    stop_below: float = Field(default=0.4, ge=0, le=1)

    def check(self, target: ModelInfo, dtype: DType, loader: Loader) -> None:
        info = self._inspect(target)
        loader.needs(info, dtype if self.dtype == "auto" else self.dtype)
        info.open_weights()

    def load(self, target: Model, loader: Loader) -> Model:
        dtype: Any = target.decoder.dtype.name if self.dtype == "auto" else self.dtype
        return loader.load(self._inspect(target.info), dtype)

    def build(self, target: Model, model: Model | None, *, branching: bool) -> Drafter:
        assert model is not None
        if self.model not in (None, model.info.name) or self.dtype not in ("auto", model.decoder.dtype.name):
            raise InputError(f"drafter.model and drafter.dtype do not describe {model.info.name}, which was passed")
        _check_tokenizers(target.info, model.info)
        vocab_size = min(target.info.vocab_size, model.info.vocab_size)
        return LMDrafter(model.decoder, self._beam(branching=branching), vocab_size)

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

    def build(self, target: Model, model: Model | None, *, branching: bool) -> Drafter:
        super().build(target, model, branching=branching)
        return RetrievalDrafter(
            self._beam(branching=branching), target.info.vocab_size, self.max_ngram, self.successors
        )


KINDS: dict[str, type[_Kind]] = {"none": NoDrafter, "lm": LMKind, "retrieval": RetrievalKind}


def _validate(given: Any) -> _Kind:
    if not isinstance(given, Mapping):
        return given if isinstance(given, _Kind) else NoDrafter.model_validate(given)
    if given and "kind" not in given:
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
