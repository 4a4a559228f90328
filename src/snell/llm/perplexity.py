"""How well a model predicts a text."""

import math
import warnings
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from snell import ArgumentError, ModelError, Program
from snell.llm import graphs, room
from snell.llm.sources.source import Source
from snell.llm.text import long_text
from snell.llm.tokenizer import require_text

WINDOW = graphs.CHUNK


@dataclass(frozen=True)
class Score:
    perplexity: float
    scored_tokens: int
    windows: int


def windows(source: Source, text: str | Iterator[str]) -> list[Sequence[int]]:
    """Consecutive ones, of a text that may come in pieces. The last may be shorter."""
    pieces = text if isinstance(text, Iterator) else room.pieces_of(require_text(text, "the text"))
    tokens = array("i")
    for run in long_text.tokens(source.tokenizer.native, pieces):
        tokens.extend(source.vetted(run))
    size = min(WINDOW, source.context)
    if len(tokens) < 2 or size < 2:
        raise ArgumentError(f"perplexity needs two tokens, and has {min(len(tokens), size)}")
    if size < min(WINDOW, len(tokens)):
        warnings.warn(
            f"the context is short, so windows have {size} tokens, not {WINDOW}", stacklevel=3
        )
    return [tokens[n : n + size] for n in range(0, len(tokens) - 1, size)]


def scores(program: Program, each: Sequence[Sequence[int]]) -> Iterator[Score]:
    """So far, after each window. Each token but a window's first is scored."""
    total, count = 0.0, 0
    for done, window in enumerate(each, 1):
        total += float(graphs.losses(program, window).sum(dtype=np.float64))
        if math.isnan(total):
            raise ModelError(
                "the logits aren't finite: the weights are damaged, or the KV dtype overflows"
            )
        count += len(window) - 1
        yield Score(math.exp(min(total / count, 700)), count, done)
