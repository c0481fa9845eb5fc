"""Generates the training texts, which are the target's own answers, and keeps them in files so that a run resumes."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from forest_jax import json_lines
from forest_jax.config.sections import SamplingParams, TrainingConfig
from forest_jax.engine.input_processor import InputProcessor, Prompt
from forest_jax.engine.llm_engine import LLMEngine
from forest_jax.errors import InputError
from forest_jax.models.model import ModelInfo, Progress
from forest_jax.training.placement import is_first_host
from forest_jax.training.texts import Text

logger = logging.getLogger(__name__)

_INVENTED_TOKENS = 96
_ANSWER_SEEDS = 1 << 31  # keeps the answers' seeds apart from those of the invented prompts


class _Completion(TypedDict):
    """One line of a file of generated texts. `index` is its prompt's place in the run."""

    index: int
    prompt_token_ids: list[int]
    token_ids: list[int]
    finish_reason: str
    error: str | None


def invent_prompts(
    engine: LLMEngine, target: ModelInfo, settings: TrainingConfig, seed: int, file: Path, progress: Progress
) -> list[str]:
    """Let the target write the user's turn, as Magpie does (Xu et al.). Those that it does not finish are dropped."""
    count = settings.invent
    if not count:
        return []
    tokenizer = target.tokenizer
    if tokenizer is None or engine.input_processor.chat_format is None:
        raise InputError(f"training.invent needs a chat template, which {target.name} lacks")
    header = _user_turn_header(engine.input_processor)
    openings = [tokenizer.encode(opening, add_special_tokens=False) for opening in settings.openings]
    prompts = [header + openings[index % len(openings)] for index in range(count)]
    # Every key is given, since the config's own are for the answers.
    sampling = dict(SamplingParams()) | {"temperature": 1, "max_tokens": _INVENTED_TOKENS}
    params = [SamplingParams.model_validate(sampling | {"seed": _seed(seed, index)}) for index in range(count)]

    turns = []
    for completion in _generate(engine, prompts, params, file, "Inventing prompts", progress):
        if completion["finish_reason"] == "stop":
            opening = completion["prompt_token_ids"][len(header) :]
            turns.append(tokenizer.decode(opening + completion["token_ids"]).strip())
    kept = list(dict.fromkeys(turn for turn in turns if turn))
    if len(kept) < count / 2:
        logger.warning("kept %d of %d invented prompts; the others were repeats, or ran too long", len(kept), count)
    return kept


def answer(
    engine: LLMEngine,
    prompts: Sequence[Prompt],
    params: Sequence[SamplingParams | None],
    file: Path,
    progress: Progress,
) -> list[Text]:
    """The target's answers in the prompts' order, without those that failed or have only one token."""
    completions = _generate(engine, prompts, params, file, "Answering", progress)
    errors = [completion["error"] for completion in completions if completion["error"]]
    if errors:
        logger.warning("left out %d of %d prompts, such as one for which %s", len(errors), len(prompts), errors[0])
    texts = []
    for completion in completions:
        if not completion["error"] and len(completion["token_ids"]) > 1:
            prompt = completion["prompt_token_ids"]
            texts.append(Text.answering(prompt, completion["token_ids"]))
    return texts


def _user_turn_header(inputs: InputProcessor) -> list[int]:
    """The tokens that the chat template puts before a user's words, which any two conversations share."""
    first = inputs.encode([{"role": "user", "content": "Apple"}])
    second = inputs.encode([{"role": "user", "content": "Why"}])
    length = next(place for place, token in enumerate(first) if token != second[place])
    return first[:length]


def _seed(run_seed: int, index: int) -> int:
    return run_seed << 32 | index


def _with_seed(params: SamplingParams | None, run_seed: int, index: int) -> SamplingParams:
    """The engine would take a seed from the prompt's place in its call, and that place differs after a resume."""
    params = params or SamplingParams()
    if params.seed is not None:
        return params
    return params.model_copy(update={"seed": _seed(run_seed, index) + _ANSWER_SEEDS})


def _generate(
    engine: LLMEngine,
    prompts: Sequence[Prompt],
    params: Sequence[SamplingParams | None],
    file: Path,
    task: str,
    progress: Progress,
) -> list[_Completion]:
    """A completion for each prompt. Only those that the file lacks, or that failed before, are generated."""
    try:
        stored = [completion for _, completion in json_lines.read(file)]
        done = {completion["index"]: completion for completion in stored if not completion["error"]}
    except (json_lines.DamagedLineError, KeyError, TypeError):
        raise InputError(f"{file} is damaged; delete it to generate its texts again") from None
    left = [index for index in range(len(prompts)) if index not in done]
    writes = is_first_host(engine.mesh)
    if left and writes:
        json_lines.write(file, stored)  # without a line that a kill cut short

    run_seed = engine.input_processor.config.sampling.seed or 0
    seeded = [_with_seed(params[index], run_seed, index) for index in left]
    with json_lines.appending(file) if writes else contextlib.nullcontext(lambda _: None) as append:
        for update in engine.stream([prompts[index] for index in left], seeded):
            result = update.result
            if result is None:
                continue
            index = left[update.index]
            done[index] = _Completion(
                index=index,
                prompt_token_ids=[] if result.error else engine.input_processor.encode(prompts[index]),
                token_ids=result.token_ids,
                finish_reason=result.finish_reason,
                error=result.error,
            )
            append(done[index])
            progress(task, len(done), len(prompts))
    return [done[index] for index in range(len(prompts))]
