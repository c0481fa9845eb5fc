# TreeGraft (arXiv 2608.26112): retrieval extends the tree, and a small model rescores it when a scheduler says so.
target: {model: HuggingFaceTB/SmolLM2-1.7B-Instruct}
drafter:
  kind: treegraft
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  scheduler: ../drafters/smollm2-1.7b-treegraft/scheduler.json
  table: ../drafters/smollm2-1.7b-treegraft/table.safetensors
forest: {budget: 15, shared: false}
