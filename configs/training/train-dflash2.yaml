# The recipe of configs/drafters/smollm2-135m-dflash2. Its card has the command.
target: {model: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: bfloat16}
sampling: {max_tokens: 128}
engine: {max_concurrency: 64, max_context: 384}
training:
  family: dflash2
  layers: 2
  mlp_size: 1024
  kv_heads: 9
  block_size: 7
  shifted: true
  target_layers: [1, 15, 23, 28]
  draft_vocab_size: 4096
  rank: 64
  steps: 4800
  learning_rate: 0.001
  held_out: 48
  checkpoint_every: 500
  invent: 480
  openings:
    - ""
    - "Write a"
    - "Explain"
    - "How can I"
    - "Imagine"
    - "Find the value of"
    - "Write a Python function that"
    - "Complete this function:\n```python\ndef"
