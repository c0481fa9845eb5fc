# SmolLM2-360M with the retrieval drafter, which needs no second model. Downloads 0.73 GB.
target:   {model: HuggingFaceTB/SmolLM2-360M-Instruct, dtype: auto}
drafter:  {kind: retrieval}
forest:   {budget: 11}
sampling: {temperature: 0, seed: 0, max_tokens: 128}
engine:   {max_concurrency: 1, max_context: 2048}
