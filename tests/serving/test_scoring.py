"""Log probabilities of prompts, and the places of tokens in their text."""

import unicodedata

import openai
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from forest_jax.engine.detokenizer import Detokenizer
from forest_jax.models.tokenization.files import TokenizerParts
from forest_jax.models.tokenization.tokenizer import Tokenizer
from forest_jax.serving.logprobs import Offsets, Vocabulary
from tests.serving import agent
from tests.serving.agent import END
from tests.serving.conftest import serving
from tests.tiny import byte_tokenizer

TEXT = "🦔 swims fast, and far"
IDS = byte_tokenizer().encode(TEXT).ids


def scores(naive, tokens):
    return [special.log_softmax(naive.logits(tokens[:place])) for place in range(1, len(tokens))]


def joined(chunks):
    """One choice's chunks, as the fields of a whole answer."""
    parts = [chunk.choices[0] for chunk in chunks]
    keys = ("tokens", "token_logprobs", "text_offset")
    lists = {key: [item for part in parts for item in getattr(part.logprobs, key)] for key in keys}
    return "".join(part.text for part in parts), lists


@pytest.mark.parametrize(("prompt", "count"), [(TEXT, 0), (IDS, 0), (IDS, 5)], ids=["text", "ids", "and-more"])
@pytest.mark.exhaustive("ids")
def test_echo_scores_the_prompt(client, naive, prompt, count):
    options = {"model": "tiny", "prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": count}
    answer = client.completions.create(**options)
    (choice,), generated = answer.choices, naive.greedy(IDS, count)
    tokens, found = IDS + generated, choice.logprobs
    assert (choice.text, choice.finish_reason) == (TEXT + byte_tokenizer().decode(generated), "length")
    assert (answer.usage.completion_tokens, found.token_logprobs[0], found.top_logprobs[0]) == (count, None, None)
    for place, expected in enumerate(scores(naive, tokens), 1):
        best = sorted({*sorted(expected)[-2:], expected[tokens[place]]})
        assert sorted(found.top_logprobs[place].values()) == pytest.approx(best, abs=1e-4)
        assert found.token_logprobs[place] == pytest.approx(expected[tokens[place]], abs=1e-4)
        assert found.top_logprobs[place][found.tokens[place]] == found.token_logprobs[place]
    assert found.text_offset[: len(IDS) + 1] == [0, 0, 0, *range(len(TEXT) + bool(count))]

    text, lists = joined(client.completions.create(**options, stream=True))
    assert (text, lists["tokens"], lists["text_offset"]) == (choice.text, found.tokens, found.text_offset)
    assert lists["token_logprobs"][1:] == pytest.approx(found.token_logprobs[1:], abs=1e-4)


def test_echo_without_logprobs(client):
    choices = client.completions.create(model="tiny", prompt=["a", "bc"], n=2, echo=True, max_tokens=0).choices
    assert [choice.to_dict() for choice in choices] == [
        {"index": index, "text": text, "logprobs": None, "finish_reason": "length"}
        for index, text in enumerate(["a", "a", "bc", "bc"])
    ]
    with pytest.raises(openai.BadRequestError, match="max_tokens"):
        client.completions.create(model="tiny", prompt="a", max_tokens=0)


def test_vllms_prompt_logprobs(client, naive):
    ids, body = byte_tokenizer().encode("<user>Hi>").ids, {"prompt_logprobs": 1, "return_token_ids": True}
    chat = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "extra_body": body}
    for holder in (
        client.completions.create(model="tiny", prompt=ids, max_tokens=2, extra_body=body).choices[0],
        client.chat.completions.create(**chat),
        list(client.chat.completions.create(**chat, stream=True))[0],  # noqa: RUF015 (the stream is read to its end)
    ):
        assert (holder.prompt_token_ids, holder.prompt_logprobs[0]) == (ids, None)
        for token, entry, expected in zip(ids[1:], holder.prompt_logprobs[1:], scores(naive, ids), strict=True):
            wanted = {str(other): expected[other] for other in (token, expected.argmax())}
            assert {other: about["logprob"] for other, about in entry.items()} == pytest.approx(wanted, abs=1e-4)
            assert entry[str(expected.argmax())]["rank"] == 1


def test_biases_and_min_tokens(client):
    (a,) = byte_tokenizer().encode("a").ids
    options = {"model": "tiny", "prompt": "x", "logit_bias": {str(a): 100}}
    assert client.completions.create(**options, max_tokens=3).choices[0].text == "aaa"
    body = {"stop_token_ids": [a], "min_tokens": 4, "return_tokens_as_token_ids": True}
    tokens = client.completions.create(**options, logprobs=0, extra_body=body).choices[0].logprobs.tokens
    assert [token == f"token_id:{a}" for token in tokens] == [False] * 4 + [True]


@pytest.mark.parametrize(
    ("stop", "text", "offsets"),
    [(None, "🦔 swims", [0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7]), ("wim", "🦔 s", [0, 0, 0, 0, 1, 2, 3, 3, 3])],
)
def test_text_offsets_index_the_text(agent_client, say, stop, text, offsets):
    say("🦔 swims")
    options = {"model": "tiny", "prompt": f"a{END}", "logprobs": 0, "stop": stop}
    (choice,) = agent_client.completions.create(**options).choices
    assert (choice.text, choice.logprobs.text_offset) == (text, offsets)
    assert joined(agent_client.completions.create(**options, stream=True))[1]["text_offset"] == offsets
    echoed = agent_client.completions.create(**options, echo=True).choices[0].logprobs.text_offset
    assert echoed == [0, 1, *(1 + len(END) + offset for offset in offsets)]


def test_a_special_token_comes_after_an_unfinished_character(agent_client):
    first_byte, end, letter = IDS[0], 257, IDS[-1]
    options = {"model": "tiny", "prompt": [first_byte, end, letter, first_byte], "echo": True, "logprobs": 0}
    (choice,) = agent_client.completions.create(**options, max_tokens=0).choices
    assert choice.logprobs.text_offset == [0, 1, choice.text.index("r"), len(choice.text) - 1]

    biases = {str(end): 100, str(first_byte): 50}
    options = {"model": "tiny", "prompt": "a", "logprobs": 0, "logit_bias": biases, "extra_body": {"min_tokens": 1}}
    assert agent_client.completions.create(**options).choices[0].logprobs.text_offset == [0, 1]
    assert joined(agent_client.completions.create(**options, stream=True))[1]["text_offset"] == [0, 1]


def test_an_echo_has_the_offsets_of_the_text_as_it_was_sent(tmp_path):
    """This tokenizer composes characters as Qwen's does, trims its spans, and puts a token at each end."""
    tokenizer, steps = agent.read_tokenizer(agent.write_model(tmp_path)), tokenizers.processors
    tokenizer.normalizer = tokenizers.normalizers.NFC()
    ends = steps.TemplateProcessing(single=f"{END} $A {END}", special_tokens=[(END, 257)])
    tokenizer.post_processor = steps.Sequence([steps.ByteLevel(trim_offsets=True), ends])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    text = END + unicodedata.normalize("NFD", "한국어 텍스트입니다") + " ok"
    with serving(agent.make_engine(str(tmp_path))) as client:
        (choice,) = client.completions.create(model="tiny", prompt=text, echo=True, logprobs=0, max_tokens=0).choices
    offsets = choice.logprobs.text_offset
    assert (choice.text, offsets[:8]) == (text, [0, 0, *[len(END)] * 3, *[len(END) + 3] * 3])
    assert offsets[-3:] == [len(text) - 2, len(text) - 1, len(text)]


def pieces():
    """A vocabulary as SentencePiece's are: it strips a first space, and spells unknown characters in bytes."""
    names = ["<s>", "▁", "▁swims", "▁fast", "x", *(f"<0x{byte:02X}>" for byte in "🦔".encode())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({n: i for i, n in enumerate(names)}, [], byte_fallback=True))
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    backend.add_special_tokens(["<s>"])
    return Tokenizer(TokenizerParts(backend, {}, {}))


def offsets_of(tokenizer, tokens):
    """Placed as they are streamed, which must equal placing them all at once."""
    detokenizer, offsets, placed = Detokenizer(tokenizer.decode, ()), Offsets(Vocabulary(tokenizer)), []
    for token in tokens:
        detokenizer.add(token)
        placed += offsets.place([(token, None)], detokenizer.take(final=False), is_last=False)
    detokenizer.flush()
    placed += offsets.place([], detokenizer.take(final=True), is_last=True)
    assert placed == Offsets(Vocabulary(tokenizer)).place([(t, None) for t in tokens], detokenizer.text, is_last=True)
    return detokenizer.text, [offset for _, _, offset in placed]


def test_offsets_follow_a_decoder_that_changes_the_text():
    assert offsets_of(pieces(), [1, 5, 6, 7, 8, 2, 3]) == ("🦔 swims fast", [0, 0, 0, 0, 0, 1, 7])
    assert offsets_of(pieces(), [0, 2, 0, 3]) == ("swims fast", [0, 0, 5, 5])
    text, offsets = offsets_of(pieces(), [4, 5, 6, 7, 2, 3])  # a broken character becomes three replacements
    assert offsets[-2:] == [text.index(" swims"), text.index(" fast")]


BYTES = Tokenizer(TokenizerParts(byte_tokenizer(), {}, {}))


@given(st.lists(st.sampled_from(byte_tokenizer().encode("🦔é a\N{REPLACEMENT CHARACTER}").ids), max_size=20))
def test_each_byte_is_placed_at_its_character(tokens):
    _, offsets = offsets_of(BYTES, tokens)
    assert offsets == [len(BYTES.decode(tokens[: place + 1])) - 1 for place in range(len(tokens))]
