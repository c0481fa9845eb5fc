"""The names under which a family's checkpoints keep their tensors."""

import re
from dataclasses import dataclass

# What some programs save beside the weights: buffers that follow from the config, a trainer's state, and other heads.
_ROTARY_TABLES = r"rotary_emb\w*\.|rope\.|(\w*inv_freq|freqs_(cis|cos|sin)|_?(cos|sin)_cached)$"
_OTHER_BUFFERS = r"(position_ids|causal_mask|masked_bias|self_attn\.bias|embed_scale|normalizer|_extra_state)$"
_OTHER_HEADS = r"(v_head|value_head|score|medusa_head)\."
_LEFTOVERS = rf"(.*\.)?({_ROTARY_TABLES}|{_OTHER_BUFFERS}|{_OTHER_HEADS})"


@dataclass(frozen=True)
class TensorNames:
    """Where a checkpoint keeps its tensors.

    Attributes:
        prefixes: a checkpoint may use any one of these before the embedding, the layers and the final norm.
        embedding: the name of the embedding.
        norm: the name of the final norm.
        skipped: a regular expression for the start of the names that are neither downloaded nor read. The default
            leaves out a vision tower and a built-in drafter. Saved buffers, such as rotary tables, are always left out.
        renamed: regular expressions and their replacements, which turn stored names into the usual ones.
        interleaved_experts: whether stacked experts have their inputs first, and gate and up outputs in turn.
        mtp: a regular expression for the start of the names of a multi-token prediction head.
    """

    prefixes: tuple[str, ...] = ("model",)
    embedding: str = "embed_tokens"
    norm: str = "norm"
    skipped: str = r"(model\.)?(visual|mtp)\."
    renamed: tuple[tuple[str, str], ...] = ()
    interleaved_experts: bool = False
    mtp: str = r"(model\.)?mtp\."

    @property
    def wanted(self) -> re.Pattern[str]:
        """Matches the stored names that are not skipped."""
        return re.compile(f"(?!{self.skipped})(?!{_LEFTOVERS})")

    @property
    def wanted_for_mtp(self) -> re.Pattern[str]:
        """Matches the stored names of the multi-token prediction head."""
        return re.compile(f"(?={self.mtp})(?!{_LEFTOVERS})")

    @property
    def embedding_weight(self) -> str:
        """The full name of the embedding's tensor, under the first prefix."""
        return f"{self.prefixes[0]}.{self.embedding}.weight"

    @property
    def final_norm(self) -> str:
        """The full name of the final norm, under the first prefix."""
        return f"{self.prefixes[0]}.{self.norm}"

    def usual_name(self, stored: str) -> str:
        """The name under which the layers ask for a stored tensor."""
        for pattern, replacement in self.renamed:
            stored = re.sub(pattern, replacement, stored)
        return stored


# A text model alone, or beside towers for images and sound in the older layout of such checkpoints or the newer.
TEXT_TOWER = TensorNames(
    prefixes=("model", "model.language_model", "language_model.model"),
    skipped=r"(model\.)?(vision_tower|vision_embedder|audio_tower|multi_modal_projector|embed_vision|embed_audio)\.",
    renamed=((r"^language_model\.lm_head\.", "lm_head."),),
)
