"""Products of consecutive groups of rows, each with its own matrix, for a mixture of experts."""
