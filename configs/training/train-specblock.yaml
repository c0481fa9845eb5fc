# The recipe of configs/drafters/smollm2-135m-specblock. Its card has the command.
target: {model: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: bfloat16}
sampling: {max_tokens: 128}
engine: {max_concurrency: 64, max_context: 384}
training:
  family: specblock
  layers: 2
  mlp_size: 800
  block_size: 4
  target_layers: [1, 19, 28]
  draft_vocab_size: 4096
  export_head: false
  unroll: 2
  batch: 1
  anchors: 96
  steps: 1200
  learning_rate: 0.001
  held_out: 12
  checkpoint_every: 300
