"""A wrapper that makes a deep pytree cheap to pass to a jitted function."""

from typing import Any, Generic, TypeVar

import jax

Tree = TypeVar("Tree")


@jax.tree_util.register_pytree_node_class
class Flat(Generic[Tree]):
    """Flattens a tree once. Walking a model's modules at every call would cost milliseconds a round."""

    def __init__(self, tree: Tree) -> None:
        self._leaves, self._structure = jax.tree.flatten(tree)

    @property
    def tree(self) -> Tree:
        """The tree, rebuilt."""
        return jax.tree.unflatten(self._structure, self._leaves)

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return self._leaves, self._structure

    @classmethod
    def tree_unflatten(cls, structure: Any, leaves: list[Any]) -> "Flat[Tree]":
        flat = cls.__new__(cls)
        flat._leaves, flat._structure = list(leaves), structure
        return flat
