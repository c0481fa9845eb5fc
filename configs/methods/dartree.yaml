# DARTree (arXiv 2608.13524): a head that reads the whole path, on a shortlist, then pruning with a depth penalty.
target: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
drafter:
  kind: block
  model: ../drafters/smollm2-135m-domino
  shortlist: 64
  width: 12
  children: 12
  survivors_only: true
  depth_penalty: 0.2
forest: {budget: 15, shared: false}
