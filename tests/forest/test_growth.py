import dataclasses
import heapq
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forest_jax import Pool, grow
from tests.forest.pools import as_nodes, depth_of, is_prefix_closed, pools

BUDGETS = st.sampled_from([0, 1, 5, 11, 30])
ROOMS = st.lists(st.integers(0, 8), min_size=3, max_size=3).map(np.array)


def best_first(pool, budget, room, requests=None, best_child_only=False):
    def children(request, parent):
        found = [(-pool.priority[request, n], request, n) for n in np.flatnonzero(pool.parent[request] == parent)]
        found = [item for item in found if item[0] < np.inf and depth_of(pool, request, item[2]) <= room[request]]
        return sorted(found)[: 1 if best_child_only else None]

    heap = sorted(item for request in requests or range(len(room)) for item in children(request, -1))
    chosen = set()
    while heap and len(chosen) < budget:
        _, request, node = heapq.heappop(heap)
        chosen.add((request, int(node)))
        for item in children(request, node):
            heapq.heappush(heap, item)
    return chosen


def total(pool, nodes):
    return sum(np.exp(np.float64(pool.priority[node])) for node in nodes)


@given(pools(), BUDGETS, ROOMS)
def test_equals_a_heap(pool, budget, room):
    chosen = as_nodes(grow(pool, budget, room))
    assert is_prefix_closed(pool, chosen)
    assert len(chosen) <= budget
    assert chosen == best_first(pool, budget, room)


@given(pools(requests=2, size=5), st.sampled_from([1, 3, 6]))
def test_no_forest_within_the_budget_has_more_priority(pool, budget):
    subsets = (set(s) for size in range(budget + 1) for s in itertools.combinations(np.ndindex(2, 5), size))
    best = max(total(pool, nodes) for nodes in subsets if is_prefix_closed(pool, nodes))
    assert total(pool, as_nodes(grow(pool, budget))) == pytest.approx(best)


@given(pools(), BUDGETS, ROOMS)
def test_equal_quotas(pool, budget, room):
    takers = np.flatnonzero(room).tolist()
    quotas = [len(range(place, budget, len(takers))) for place in range(len(takers))]
    expected = set().union(*(best_first(pool, quota, room, [r]) for r, quota in zip(takers, quotas, strict=True)))
    assert as_nodes(grow(pool, budget, room, shared=False)) == expected


@given(pools(), BUDGETS, ROOMS)
def test_chains(pool, budget, room):
    chosen = as_nodes(grow(pool, budget, room, branching=False))
    assert len({(request, pool.parent[request, node]) for request, node in chosen}) == len(chosen)
    assert chosen == best_first(pool, budget, room, best_child_only=True)


@given(pools(max_depth=3), st.lists(st.floats(width=32), min_size=24, max_size=24), st.booleans())
def test_any_priorities_give_a_valid_forest(pool, priorities, shared):
    pool = dataclasses.replace(pool, priority=np.array(priorities, np.float32).reshape(3, 8))
    chosen = as_nodes(grow(pool, 11, shared=shared))
    assert is_prefix_closed(pool, chosen)
    assert len(chosen) <= 11
    assert all(depth_of(pool, *node) <= 3 for node in chosen)


def test_a_confident_request_takes_the_budget_of_a_doubtful_one():
    chain = np.array([[-1, 0, 1, 2]] * 2)
    pool = Pool(np.zeros((2, 4), int), chain, np.log([[0.9, 0.8, 0.7, 0.6], [0.2, 0.1, 0.1, 0.1]]), 4)
    assert np.asarray(grow(pool, 4)).sum(1).tolist() == [4, 0]
    assert np.asarray(grow(pool, 4, shared=False)).sum(1).tolist() == [2, 2]


@given(pools(), st.lists(st.integers(-3, 9), min_size=24, max_size=24), st.booleans())
def test_any_parents_give_a_valid_forest(pool, parents, branching):
    pool = dataclasses.replace(pool, parent=np.array(parents, np.int32).reshape(3, 8))
    chosen = as_nodes(grow(pool, 11, branching=branching))
    assert all(-1 <= pool.parent[request, node] < node for request, node in chosen)
    assert is_prefix_closed(pool, chosen)


@given(pools(), st.sampled_from([5, 30]), ROOMS)
def test_a_threshold_ends_the_heap_early(pool, budget, room):
    likely = {node for node in best_first(pool, budget, room) if pool.priority[node] >= np.log(0.3)}
    assert as_nodes(grow(pool, budget, room, threshold=0.3)) == likely
