# SmolLM2-360M with the 135M as its drafter. Downloads 1.0 GB.
# The drafter costs over a third of the target here, so its trees are kept small.
target:   {model: HuggingFaceTB/SmolLM2-360M-Instruct, dtype: auto}
drafter:  {kind: lm, model: HuggingFaceTB/SmolLM2-135M-Instruct, depth: 4, width: 2, stop_below: 0.6}
forest:   {budget: 7}
sampling: {temperature: 0, seed: 0, max_tokens: 128}
engine:   {max_concurrency: 1, max_context: 2048}
