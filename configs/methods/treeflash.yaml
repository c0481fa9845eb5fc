# TreeFlash (arXiv 2606.03819): the correction head for every pair of a depth and a likely parent, in one batch.
target: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
drafter:
  kind: block
  model: ../drafters/smollm2-135m-treeflash
  parents: 16
  width: 16
  children: 16
  survivors_only: true
forest: {budget: 15, shared: false}
