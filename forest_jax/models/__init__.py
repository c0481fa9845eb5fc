"""Target models, their caches, and everything that is read from a checkpoint."""
