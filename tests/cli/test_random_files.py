"""Prompts files at random.

`FUZZ_SECONDS=600 pytest -s tests/cli/test_random_files.py` goes on for that long, from a new seed.
"""

import os
import random
import time

from forest_jax import InputError
from forest_jax.cli.prompts import read_prompts
from tests.cli.fuzzing import random_file


def test_a_file_at_random_is_read_or_refused(tmp_path):
    seconds = float(os.environ.get("FUZZ_SECONDS", 0))
    seed = random.randrange(1 << 32) if seconds else 0
    print(f"seed {seed}")
    chance, end = random.Random(seed), time.monotonic() + seconds
    files = refused = 0
    while files < 2000 or time.monotonic() < end:
        suffix, content = random_file(chance)
        (tmp_path / f"a{suffix}").write_bytes(content)
        files += 1
        try:
            read_prompts(tmp_path / f"a{suffix}")
        except InputError:
            refused += 1
    print(f"{refused} of {files} files were refused")
    assert 0.1 < refused / files < 0.9
