import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from forest_jax import Pool, accept, grow, pack
from forest_jax.forest.packing import candidate_paths, pack_known
from tests.forest.pools import pools
from tests.kernels.cases import ancestors

ROWS = 16
ANCHOR_TOKENS = np.array([7, 8, 9])
POSITIONS = st.lists(st.integers(-1, 3), min_size=3, max_size=3).map(np.array)


def packed(pool, positions):
    chosen = np.asarray(grow(pool, 11))
    return chosen, jax.device_get(pack(pool, chosen, ANCHOR_TOKENS, positions, ROWS))


@given(pools(), POSITIONS)
def test_rows_are_in_depth_first_order(pool, positions):
    chosen, forest = packed(pool, positions)
    expected = []

    def visit(request, node, parent_row, position):
        row = len(expected)
        expected.append(
            (ANCHOR_TOKENS[request] if node < 0 else pool.token[request, node], position, request, parent_row)
        )
        for child in np.flatnonzero((pool.parent[request] == node) & chosen[request]):
            visit(request, child, row, position + 1)

    for request in range(3):
        assert forest.offsets[request] == len(expected)
        assert forest.anchor[request] == (len(expected) if positions[request] >= 0 else -1)
        if positions[request] >= 0:
            visit(request, -1, -1, positions[request])
    live = len(expected)
    assert forest.offsets[-1] == live
    assert list(zip(forest.token, forest.position, forest.request, forest.parent, strict=True))[:live] == expected

    paths = np.asarray(jax.jit(candidate_paths)(forest, np.arange(ROWS)))
    for row in range(live):
        above = ancestors(forest.parent, row)
        assert [j for j in range(ROWS) if j <= row < forest.end[j]] == above
        assert paths[row][paths[row] >= 0].tolist() == forest.token[above[:0:-1]].tolist()


@given(pools(), POSITIONS, st.lists(st.integers(0, 2), min_size=ROWS, max_size=ROWS).map(np.array))
def test_accepts_the_longest_path_that_the_target_chose(pool, positions, choices):
    _, forest = packed(pool, positions)
    accepted = jax.device_get(accept(forest, choices))

    def walk(row):
        children = np.flatnonzero((forest.parent == row) & (forest.token == choices[row]))
        return [row, *max(map(walk, children), key=len, default=[])]

    paths = [walk(anchor) if anchor >= 0 else [] for anchor in forest.anchor]
    assert np.flatnonzero(accepted.keep).tolist() == [row for path in paths for row in path]
    for request, path in enumerate(paths):
        padding = [-1] * (pool.max_depth + 1 - len(path))
        assert accepted.count[request] == len(path)
        assert accepted.rows[request].tolist() == path + padding
        assert accepted.tokens[request].tolist() == choices[path].tolist() + padding


def test_known_tokens_are_accepted_whole():
    text = np.arange(30).reshape(3, 10)
    forest = pack_known(text, np.array([2, 0, 5]), np.array([5, 0, 6]), 6)
    assert forest.token[:4].tolist() == [2, 3, 4, 25]
    assert forest.end.tolist() == [3, 3, 3, 4, 0, 0]
    accepted = accept(forest, np.arange(100, 106))
    assert accepted.keep.tolist() == [True] * 4 + [False] * 2
    assert accepted.tokens.tolist() == [[102], [-1], [103]]


def test_too_few_rows_drop_the_last_candidates():
    pool = Pool(np.array([[1, 2, 3]]), np.array([[-1, 0, 1]]), np.zeros((1, 3)), 3)
    forest = pack(pool, np.ones((1, 3), bool), np.array([9]), np.array([0]), 3)
    assert (forest.token.tolist(), forest.end.tolist()) == ([9, 1, 2], [3, 3, 3])
