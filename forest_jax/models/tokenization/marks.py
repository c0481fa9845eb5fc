"""Ties an output's added tokens to its text, which neither shows the special ones nor tells the others from letters."""

from typing import NamedTuple


class Mark(NamedTuple):
    """One of the tokenizer's added tokens in a piece of text.

    Attributes:
        start: where it begins in the piece.
        end: where it ends, which for a special token is where it begins.
        token: its id.
        position: how many tokens of the output came before it.
    """

    start: int
    end: int
    token: int
    position: int
