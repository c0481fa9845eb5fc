# The recipe of configs/drafters/smollm2-1.7b-treegraft. Its card has the command.
target: {model: HuggingFaceTB/SmolLM2-1.7B-Instruct, dtype: bfloat16}
drafter: {kind: treegraft, model: HuggingFaceTB/SmolLM2-135M-Instruct, calls: ssssss}
forest: {budget: 60}
sampling: {max_tokens: 96}
engine: {max_concurrency: 4, max_context: 512}
training: {family: treegraft, patterns: 5}
