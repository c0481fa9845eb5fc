"""The `forest-jax` command, one module for each subcommand."""
