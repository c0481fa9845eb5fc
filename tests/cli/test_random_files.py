"""Prompts files at random."""

import random

from forest_jax import InputError
from forest_jax.cli.prompts import read_prompts
from tests.cli.fuzzing import random_file


def test_a_file_at_random_is_read_or_refused(tmp_path):
    chance = random.Random(0)
    refused = 0
    for _ in range(2000):
        suffix, content = random_file(chance)
        (tmp_path / f"a{suffix}").write_bytes(content)
        try:
            read_prompts(tmp_path / f"a{suffix}")
        except InputError:
            refused += 1
    assert 200 < refused < 1800
