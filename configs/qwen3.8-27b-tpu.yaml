# Qwen3.8-27B on a v6e-8. Check it first: forest-jax plan --config qwen3.8-27b-tpu --topology v6e:2x4
target: {model: Qwen/Qwen3.8-27B, dtype: bfloat16}
drafter: {kind: retrieval}
forest: {budget: 384}
engine: {max_concurrency: 128, max_context: 4096}
mesh: {data: 2, tensor: 4}
