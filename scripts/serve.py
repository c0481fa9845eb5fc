"""The same as `forest-jax serve`, from a checkout."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from forest_jax.cli.main import main

sys.exit(main(["serve", *sys.argv[1:]]))
