"""Trees of tokens as arrays: growth, packing, sampling and acceptance. Nothing here knows a model."""
