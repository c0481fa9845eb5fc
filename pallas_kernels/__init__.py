"""Kernels for tree speculative decoding. The public one is `pallas_kernels.tree_attention`."""
