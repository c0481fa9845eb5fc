"""Random pools, with ties, dead places and duplicate siblings."""

import numpy as np
from hypothesis import strategies as st

from forest_jax import Pool
from tests.kernels.cases import ancestors

# Probability 1 ties a child with its parent, and 1e-30 twice underflows outside the log domain.
EDGES = st.sampled_from([1.0, 1.0, 0.9, 0.5, 0.5, 0.25, 0.1, 1e-30, 0.0])


@st.composite
def pools(draw, requests=3, size=8, max_depth=8):
    parent = np.array([[draw(st.integers(-1, node - 1)) for node in range(size)] for _ in range(requests)], np.int32)
    token = np.array([[draw(st.integers(0, 2)) for _ in range(size)] for _ in range(requests)], np.int32)
    priority = np.zeros((requests, size), np.float32)
    for request, node in np.ndindex(requests, size):
        above = priority[request, parent[request, node]] if parent[request, node] >= 0 else 0
        with np.errstate(divide="ignore"):
            priority[request, node] = above + np.log(draw(EDGES))
    return Pool(token, parent, priority, max_depth)


def depth_of(pool, request, node):
    return len(ancestors(pool.parent[request], node))


def is_prefix_closed(pool, nodes):
    return all(pool.parent[r, n] < 0 or (r, pool.parent[r, n]) in nodes for r, n in nodes)


def as_nodes(chosen):
    return {(int(r), int(n)) for r, n in np.argwhere(np.asarray(chosen))}
