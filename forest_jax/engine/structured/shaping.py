"""Shapes drafted pools by their requests' grammars, before they compete for the budget.

A forbidden candidate goes, with all below it, and its siblings gain its chance. A forced token is as likely as its
parent, whether or not it was drafted. Shaping only chooses what is verified, so it cannot change the output.
"""

import heapq
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from forest_jax.engine.structured.matcher import Matcher, Path

_ANCHOR = -1
_UNDRAFTED = -2
_LEAST_CHANCE = 1e-3
_MOST_FORBIDDEN = 0.99  # so that rounding cannot make a certainty of what is left
_ASTRAY = 0.3  # of forbidden chance, from which the grammar is asked for candidates of its own
_MOST_OPTIONS = 8
_OPTIONS_CHANCE = 0.9  # the rest belongs to other ways of spelling them


class Candidates(NamedTuple):
    """The arrays of a `Pool` on the host."""

    token: Int[np.ndarray, "*requests candidates"]
    parent: Int[np.ndarray, "*requests candidates"]
    priority: Float[np.ndarray, "*requests candidates"]


class Shaped(NamedTuple):
    """The new candidates of the requests that have a grammar."""

    candidates: Candidates
    has_grammar: Bool[np.ndarray, "*requests"]

    @classmethod
    def empty(cls, replicas: int, requests: int, width: int) -> "Shaped":
        shape = (replicas, requests, width)
        unused = Candidates(np.zeros(shape, np.int32), np.full(shape, -1, np.int32), np.full(shape, -np.inf, "f4"))
        return cls(unused, np.zeros(shape[:2], np.int32))


class Tree(NamedTuple):
    """What is known of one request: its grammar, the greatest depth that it can use, and what was drafted."""

    matcher: Matcher
    room: int
    drafted: Candidates


class _Node(NamedTuple):
    """Nodes sort best first. `parent` is a place in the shaped pool, and `source` one in the drafted pool."""

    doubt: float  # the negative of the priority
    lane: int
    parent: int
    path: Path
    source: int


def shape(trees: Mapping[int, Tree], shaped: Shaped, nodes: int, *, shared: bool, branching: bool) -> None:
    """Write into one replica's `shaped` the best `nodes` that the grammars allow. `trees` are by lane.

    The work grows with `nodes` and not with the pools, since only a node that is taken has its children checked.
    """
    token, parent, priority = shaped.candidates
    quota = min(token.shape[1], nodes if shared else -(-nodes // len(trees)))
    walks = [itertools.islice(_best_first(lane, tree, branching=branching), quota) for lane, tree in trees.items()]
    taken = dict.fromkeys(trees, 0)
    for node in itertools.islice(heapq.merge(*walks), nodes if shared else None):
        place = (node.lane, taken[node.lane])
        token[place], parent[place], priority[place] = node.path[-1], node.parent, -node.doubt
        taken[node.lane] += 1
    shaped.has_grammar[list(trees)] = True


def _best_first(lane: int, tree: Tree, *, branching: bool) -> Iterator[_Node]:
    heap: list[_Node] = []
    node = _Node(0.0, lane, _ANCHOR, (), _ANCHOR)
    for place in itertools.count(_ANCHOR):
        if len(node.path) < tree.room:
            children = sorted(_children(tree, node), reverse=True)
            for chance, token, source in children[: None if branching else 1]:
                if chance * math.exp(-node.doubt) >= _LEAST_CHANCE:
                    heapq.heappush(heap, _Node(node.doubt - math.log(chance), lane, place, (*node.path, token), source))
        if not heap:
            return
        node = heapq.heappop(heap)
        yield node


def _children(tree: Tree, node: _Node) -> list[tuple[float, int, int]]:
    """Each child's chance once the node is reached, its token, and its place in the drafted pool."""
    drafted = _drafted_children(tree.drafted, node.source)
    if forced := tree.matcher.forced(node.path):
        _, source = drafted.get(forced[0], (0, _UNDRAFTED))
        return [(1.0, forced[0], source)]

    allowed = {token: child for token, child in drafted.items() if tree.matcher.allows(node.path, token)}
    forbidden = min(sum(chance for token, (chance, _) in drafted.items() if token not in allowed), _MOST_FORBIDDEN)
    total = max(1 - forbidden, sum(chance for chance, _ in allowed.values()))
    children = [(chance / total, token, source) for token, (chance, source) in allowed.items()]
    if drafted and forbidden < _ASTRAY:
        return children

    options = [token for token in tree.matcher.likely(node.path) if token not in allowed]
    if len(options) > _MOST_OPTIONS:
        return children
    left = _OPTIONS_CHANCE * max(1 - sum(chance for chance, _, _ in children), 0)
    return children + [(left / len(options), token, _UNDRAFTED) for token in options]


def _drafted_children(drafted: Candidates, source: int) -> dict[int, tuple[float, int]]:
    """Each child's chance and place, by its token. Of equal siblings, the best stands for all."""
    if source == _UNDRAFTED:
        return {}
    places = np.flatnonzero((drafted.parent == source) & (drafted.priority > -np.inf))
    above = 0.0 if source == _ANCHOR else drafted.priority[source]
    chances = np.exp(np.fmin(drafted.priority[places] - above, 0))
    children = sorted(zip(chances.tolist(), places.tolist(), drafted.token[places].tolist(), strict=True))
    return {token: (chance, place) for chance, place, token in children}
