# The recipe of configs/drafters/smollm2-135m-dspark. Its card has the command.
target: {model: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: bfloat16}
sampling: {max_tokens: 128}
engine: {max_concurrency: 64, max_context: 384}
training:
  family: dspark
  backbone: ../drafters/smollm2-135m-dflash2
  freeze_backbone: true
  link_backbone: true
  rank: 64
  steps: 1200
  learning_rate: 0.003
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
