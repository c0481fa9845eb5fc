# Qwen3.8-27B and DFlash2 on a v6e-8, with Request Forest's search. Not run on these weights; see docs/block-drafters.md.
method: request-forest
target: {model: Qwen/Qwen3.8-27B, dtype: bfloat16}
drafter: {kind: block, model: z-lab/Qwen3.8-27B-DFlash2}
forest: {budget: 384}
engine: {max_concurrency: 128, max_context: 4096}
mesh: {data: 2, tensor: 4}
