# Graft (arXiv 2605.20104): stop drafting where the drafter is unsure, and fill the freed slots by retrieval.
target: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
drafter:
  kind: block
  model: ../drafters/smollm2-135m-dspark
  graft: true
  prune: {1: 0.19, 2: 0.29, 6: 0.16}
  table: ../drafters/smollm2-135m-graft/table.safetensors
forest: {budget: 15, shared: false}
