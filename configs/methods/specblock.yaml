# SpecBlock (arXiv 2605.07243): blocks that inherit a position's hidden state, with a rank head that sets the branching.
target: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
drafter:
  kind: specblock
  model: ../drafters/smollm2-135m-specblock
  blocks: 2
forest: {budget: 15, shared: false}
