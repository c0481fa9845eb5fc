# SmolLM2-1.7B with the 135M as its drafter, tuned for one request on a CPU. Downloads 3.7 GB.
target:   {model: HuggingFaceTB/SmolLM2-1.7B-Instruct, dtype: bfloat16}
drafter:  {kind: lm, model: HuggingFaceTB/SmolLM2-135M-Instruct, depth: 8, width: 3, stop_below: 0.4}
forest:   {budget: 11}  # with the anchor, the 12 rows that the CPU kernel holds in registers
sampling: {temperature: 0, seed: 0, max_tokens: 128}
engine:   {max_concurrency: 1, max_context: 2048}
