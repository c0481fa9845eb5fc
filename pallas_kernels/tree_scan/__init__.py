"""Gated DeltaNet and Mamba-2 over packed token trees, without a state for each row."""

from pallas_kernels.tree_scan.api import commit_scan, tree_scan
from pallas_kernels.tree_scan.convolution import commit_convolution, tree_convolution
from pallas_kernels.tree_scan.layout import Records, ScanLayout

__all__ = ["Records", "ScanLayout", "commit_convolution", "commit_scan", "tree_convolution", "tree_scan"]
