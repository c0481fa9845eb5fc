# Qwen3.8-27B on four H100s. Check it first: forest-jax plan --config qwen3.8-27b-gpu --topology h100:4
target: {model: Qwen/Qwen3.8-27B, dtype: bfloat16}
drafter: {kind: retrieval}
forest: {budget: 384}
engine: {max_concurrency: 128, max_context: 4096}
mesh: {data: 1, tensor: 4}
