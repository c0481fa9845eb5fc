import jax
import numpy as np
import pytest

from forest_jax.forest.selection import top_k


@pytest.mark.parametrize(("columns", "k"), [(300, 4), (513, 1), (5001, 8), (49152, 20)])
def test_equals_a_stable_sort(columns, k):
    scores = np.random.default_rng(0).integers(-columns // 3, 0, (5, columns)).astype(np.float32)  # with ties
    scores[0, -k:], scores[1, 2:] = 1, -np.inf
    values, found = jax.jit(top_k, static_argnums=1)(scores, k)
    expected = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(values, np.take_along_axis(scores, expected, 1))


def test_too_few_columns():
    assert top_k(np.float32([[1, 2]]), 3)[0].tolist() == [[2, 1, -np.inf]]
