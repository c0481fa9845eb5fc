# Qwen3.8-27B and DFlash2 on four H100s, with Request Forest's search. Not run on these weights; see docs/block-drafters.md.
target: {model: Qwen/Qwen3.8-27B, dtype: bfloat16}
drafter:
  kind: block
  model: z-lab/Qwen3.8-27B-DFlash2
  width: 16
  children: 16
  survivors_only: true
forest: {budget: 384}
engine: {max_concurrency: 128, max_context: 4096}
mesh: {data: 1, tensor: 4}
