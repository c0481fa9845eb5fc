"""A tiny random model whose template has reasoning and tools, as Qwen3's has."""

import json
from pathlib import Path
from typing import Literal

import pydantic
import tokenizers

from forest_jax import Engine, load_model
from tests.tiny import byte_tokenizer, write_checkpoint

END = "<|im_end|>"
TEMPLATE = """\
{%- if tools %}<|im_start|>system
Call {{ tools | map(attribute='function.name') | join(', ') }} in <tool_call></tool_call><|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or '' }}
{%- for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if reasoning_effort %}({{ reasoning_effort }}){% endif %}
{%- if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""

ASK = {"model": "tiny", "messages": [{"role": "user", "content": "Rain?"}]}
CALLS = "".join(
    f'<tool_call>\n{{"name": "Weather", "arguments": {{"city": "{city}", "hourly": true}}}}\n</tool_call>'
    for city in ("Oslo", "Zürich")
)


class Weather(pydantic.BaseModel):
    """Its schema allows only short answers, so that a random model ends them."""

    city: Literal["Oslo", "Zürich"]
    hourly: bool


def write_model(folder, context=512):
    write_checkpoint(folder, vocab=264, max_position_embeddings=context, eos_token_id=257)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<|im_start|>", END])
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": END}))
    return str(folder)


def read_tokenizer(folder):
    return tokenizers.Tokenizer.from_file(str(Path(folder) / "tokenizer.json"))


def make_engine(folder, max_tokens=300):
    config = {"drafter": {"kind": "retrieval"}, "forest": {"budget": 6}, "sampling": {"max_tokens": max_tokens}}
    config["engine"] = {"max_concurrency": 2, "page_size": 16, "prefill_chunk": 64}
    return Engine(load_model(folder), config)
