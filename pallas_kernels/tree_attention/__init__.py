"""Attention for packed token trees over a paged cache."""

from pallas_kernels.tree_attention.api import tree_attention
from pallas_kernels.tree_attention.layout import TreeLayout, interleave_kv

__all__ = ["TreeLayout", "interleave_kv", "tree_attention"]
