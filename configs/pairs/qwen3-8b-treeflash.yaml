# Qwen3-8B and TreeFlash. Not run on these weights; see docs/block-drafters.md.
target: {model: Qwen/Qwen3-8B, dtype: bfloat16}
drafter:
  kind: block
  model: peerrh/treeflash-qwen3-8b
  parents: 16
  width: 16
  children: 16
forest: {budget: 63}
chat: {variables: {enable_thinking: false}}
