"""A model's tokenizer, as llguidance needs it."""

import llguidance
import tokenizers

from forest_jax.errors import InputError, first_line
from forest_jax.models.tokenization.tokenizer import Tokenizer

_END = "<end of grammar>"


def vocabulary_of(tokenizer: Tokenizer, vocab_size: int) -> llguidance.LLTokenizer:
    """Its end token is none of the model's."""
    extended = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    extended.add_special_tokens([_END])
    try:
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Speller(extended, max(vocab_size, tokenizer.size))))
    except ValueError as error:
        raise InputError(f"llguidance cannot read the model's tokenizer: {first_line(error)}") from None


class _Speller:
    """Splits the text that a grammar forces into tokens, which are then the only ones allowed.

    The tokenizer alone would normalise that text, and take the name of a special token for the token.
    """

    bos_token_id = None

    def __init__(self, tokenizer: tokenizers.Tokenizer, least_size: int) -> None:
        self.eos_token_id = tokenizer.token_to_id(_END)
        assert self.eos_token_id is not None
        size = max(least_size, self.eos_token_id + 1)
        self._usual = llguidance.LLTokenizer(tokenizer.to_str(), size, self.eos_token_id, slices=[])
        known = set(tokenizer.get_vocab().values())
        self.tokens = [self._usual.decode_bytes([token]) if token in known else b"" for token in range(size)]
        self.special_token_ids = sorted(filter(self._usual.is_special_token, known))
        self._special = frozenset(self.special_token_ids)

    def __call__(self, text: bytes) -> list[int]:
        usual = self._usual.tokenize_bytes(text)
        is_exact = self._special.isdisjoint(usual) and self._usual.decode_bytes(usual) == text
        return usual if is_exact else self._usual.greedy_tokenize(text.decode())
