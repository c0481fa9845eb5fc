# PCTree (arXiv 2608.02123): a beam whose scores depend on the parent, then the best nodes of all that it scored.
target: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
drafter:
  kind: block
  model: ../drafters/smollm2-135m-dspark
  width: 4
  children: 4
forest: {budget: 15, shared: false}
