# The baseline without a tree: the drafter's best token at each depth.
target: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
drafter:
  kind: block
  model: ../drafters/smollm2-135m-dflash2
forest: {budget: 15, shared: false, branching: false}
