# Request Forest on SmolLM2-135M, with a drafter that ships in the package. Downloads 0.3 GB.
method:   request-forest
target:   {model: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: auto}
drafter:  {kind: block, model: drafters/smollm2-135m-dflash2}
forest:   {budget: auto}
sampling: {temperature: 0, seed: 0, max_tokens: 128}
engine:   {max_concurrency: 1, max_context: 2048}
