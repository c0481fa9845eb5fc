"""A small template and vocabulary in the manner of each family, and what runs outputs through parsers and grammars."""

import collections
import functools
import json
from dataclasses import dataclass

import llguidance

from forest_jax import SamplingParams
from forest_jax.engine.detokenizer import Detokenizer
from forest_jax.engine.request import Request
from forest_jax.models.tokenization.files import TokenizerParts
from forest_jax.models.tokenization.tokenizer import Tokenizer
from forest_jax.parsers import output_format, read_tools
from tests.tiny import byte_tokenizer

TURN, END = "<|turn|>", "<|stop|>"
ASK = [{"role": "user", "content": "Hi"}]
CALL = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
PLAIN_VALUE = "{{ v if v is string else v | tojson }}"
GEMMA_VALUE = """{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ '{' }}
{%- for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ '' if loop.last else ',' }}{% endfor %}}
{%- elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ '' if loop.last else ',' }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}{% endmacro %}"""


def each_call(call, between=""):
    separator = "{{ '' if loop.last else " + json.dumps(between) + " }}"
    return "{% for c in m.tool_calls %}{% set f = c.function %}" + call + separator + "{% endfor %}"


def template(calls, reasoning="", *, head="", cue="\n"):
    """`calls` and `reasoning` show those parts of the message `m`."""
    reasoning = reasoning.replace("...", "{{ m.reasoning_content }}")
    return (
        head + "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|turn|>{{ m.role }}\n"
        "{% if m.reasoning_content %}" + reasoning + "{% endif %}{{ m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}<|stop|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant{{ " + json.dumps(cue) + " }}{% endif %}"
    )


THINK = "<think>\n...\n</think>\n\n"
LIST = f"[{each_call(CALL, ', ')}]"
HERMES = template(each_call("<tool_call>\n" + CALL + "\n</tool_call>", "\n"), THINK)
QWEN_XML = template(
    each_call(
        "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}<parameter={{ k }}>\n"
        + PLAIN_VALUE
        + "\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        "\n",
    ),
    THINK,
)
GLM = template(
    each_call(
        "<tool_call>{{ f.name }}\n{% for k, v in f.arguments.items() %}<arg_key>{{ k }}</arg_key>\n<arg_value>"
        + PLAIN_VALUE
        + "</arg_value>\n{% endfor %}</tool_call>",
        "\n",
    ),
    "{{ '\n' }}<think>...</think>\n",
)
HARMONY = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.reasoning_content %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}<|channel|>commentary to=functions.{{ f.name }} "
    "<|constrain|>json<|message|>{{ f.arguments | tojson }}{% else %}"
    "{% if m.role == 'assistant' %}<|channel|>final{% endif %}<|message|>{{ m.content }}{% endif %}<|stop|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


@dataclass(frozen=True)
class Family:
    template: str
    parsers: tuple[str | None, str | None]
    special: str = ""
    added: str = ""
    most_calls: int = 3
    has_text_with_calls: bool = True


FAMILIES = {
    "qwen3": Family(HERMES, ("hermes", "qwen3"), added="<think> </think> <tool_call> </tool_call>"),
    "hermes in plain text": Family(HERMES, ("hermes", "qwen3")),
    "qwen3.5": Family(QWEN_XML, ("qwen3_coder", "qwen3"), added="<think> </think> <tool_call> </tool_call>"),
    "glm": Family(
        GLM,
        ("glm45", "qwen3"),
        added="<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
    ),
    "llama": Family(
        template(each_call(CALL.replace('"arguments"', '"parameters"')), head="{# <|start_header_id|>ipython #}"),
        ("llama3_json", None),
        special="<|python_tag|>",
        most_calls=1,
        has_text_with_calls=False,
    ),
    "old mistral": Family(template("[TOOL_CALLS]" + LIST), ("mistral", None), special="[TOOL_CALLS]"),
    "mistral": Family(
        template(each_call("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"), "[THINK]...[/THINK]"),
        ("mistral", "mistral"),
        special="[TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK]",
    ),
    "granite": Family(
        template("<|tool_call|>" + LIST, "Here is my thought process:\n...\nHere is my response:\n"),
        ("granite", "granite"),
        special="<|tool_call|>",
    ),
    "phi": Family(
        template(f"<|tool_call|>{LIST}<|/tool_call|>", head="{# <|tool|> #}"),
        ("phi4_mini_json", None),
        added="<|tool_call|> <|/tool_call|>",
    ),
    "nemotron": Family(template(f"<TOOLCALL>{LIST}</TOOLCALL>", THINK), ("nemotron_json", "qwen3")),
    "gemma": Family(
        template(
            each_call("<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>"),
            "<|channel>thought\n...\n<channel|>",
            head=GEMMA_VALUE,
        ),
        ("gemma4", "gemma4"),
        special='<|tool_call> <tool_call|> <|"|> <|channel> <channel|>',
    ),
    "gpt-oss": Family(
        HARMONY,
        ("openai", "openai_gptoss"),
        special="<|start|> <|channel|> <|constrain|> <|message|> <|end|>",
        most_calls=1,
        has_text_with_calls=False,
    ),
}


def tool(name, properties=None, required=(), strict=None, **keywords):
    function = {"name": name} | ({} if strict is None else {"strict": strict})
    if properties is not None:
        function["parameters"] = {"type": "object", "properties": properties, "required": [*required], **keywords}
    return {"type": "function", "function": function}


def calling(calls, content=None, reasoning=None):
    """An assistant's message as a client sends it back."""
    sent = [
        {"id": f"call_{index}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": sent}


class Model:
    def __init__(self, template, special="", added="", **parsers):
        self.backend = byte_tokenizer()
        self.backend.add_special_tokens([TURN, END, *special.split()])
        self.backend.add_tokens(added.split())
        self.tokenizer = Tokenizer(TokenizerParts(self.backend, {}, {"default": template}))
        self.chat = self.tokenizer.chat_format(template)
        self.format = output_format(self.tokenizer, self.chat, **parsers)
        self.end = self.tokenizer.special_ids[END]

    @functools.cached_property
    def prompt(self):
        return self.chat.encode(ASK, {})

    def ids(self, text):
        return self.tokenizer.encode(text)

    def spelt(self, text):
        """With ordinary tokens only."""
        return byte_tokenizer().encode(text).ids

    def writes(self, message):
        """The tokens of an assistant's message as the template has it, without the token that ends it."""
        whole = self.chat.encode([*ASK, message], {"add_generation_prompt": False})
        assert whole[: len(self.prompt)] == self.prompt
        return whole[len(self.prompt) : -1]

    def parse(self, output, use=None, *, sizes=(10**9,), is_cut=False, stop=(), prompt=None):
        """Send an output through the engine's request, in rounds of some sizes. The deltas must join to the parts."""
        prompt = self.prompt if prompt is None else prompt
        output = self.ids(output) if isinstance(output, str) else output
        output = output if is_cut else [*output, self.end]
        detokenizer = Detokenizer(self.tokenizer.decode, stop, added_widths=self.tokenizer.added_widths)
        request = Request(
            index=0,
            tokens=[*prompt],
            params=SamplingParams(stop=stop),
            seed=(0, 0),
            limit=len(prompt) + len(output),
            stop_ids=frozenset([self.end]),
            detokenizer=detokenizer,
            outbox=collections.deque(),
        )
        parser, deltas, done = self.format.parser(prompt, use), [], 0
        while not request.finished:
            size = sizes[request.rounds % len(sizes)]
            request.extend(output[done : done + size], [])
            request.publish()
            deltas += parser.feed(request.outbox.pop())
            done += size

        assert "".join(delta.reasoning for delta in deltas) == parser.reasoning
        assert "".join(delta.content for delta in deltas) == parser.content
        for index, call in enumerate(parser.calls):
            first, *rest = [delta.call for delta in deltas if delta.call and delta.call.index == index]
            assert (first.id, first.name) == (call.id, call.name)
            assert not any(later.id or later.name for later in rest)
            assert "".join(piece.arguments for piece in [first, *rest]) == call.arguments
        parser.deltas = deltas
        return parser

    @functools.cached_property
    def vocabulary(self):
        return llguidance.LLTokenizer(self.tokenizer.to_json(), eos_token=self.end)

    def matcher(self, grammar):
        matcher = llguidance.LLMatcher(self.vocabulary, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def grammar(self, tools, choice=None, parallel=None, form=None, prompt=None):
        use = read_tools(tools, choice, parallel)
        return self.format.structured_outputs(prompt or self.prompt, use, form).grammar

    def allows(self, grammar, output):
        output = self.ids(output) if isinstance(output, str) else output
        matcher = self.matcher(grammar)
        return matcher.try_consume_tokens(output) == len(output) and matcher.is_accepting()


@functools.cache
def model_of(name):
    family = FAMILIES[name]
    return Model(family.template, family.special, family.added)


def parts(parser):
    return parser.reasoning, parser.content, [(call.name, call.arguments) for call in parser.calls]


def calls_of(parser):
    return [(call.name, json.loads(call.arguments)) for call in parser.calls]
