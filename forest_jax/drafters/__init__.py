"""Sources of candidates, and the one place that knows them by name."""
