"""`python -m forest_jax` is the `forest-jax` command."""

import sys

from forest_jax.cli.main import main

sys.exit(main())
