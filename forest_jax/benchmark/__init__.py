"""What `bench` times beside the engine: other engines, and the kernels alone."""
