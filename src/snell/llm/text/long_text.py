"""Tokenises a long text a piece at a time, since doing it whole takes gigabytes."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator

import tokenizers

MARGIN = 1024  # characters. What follows a text is taken not to change its tokens before these


def surrounding(native: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The special tokens that it puts before any text, and after it."""
    sample = native.encode("a")
    inside = [n for n, x in enumerate(sample.sequence_ids) if x is not None] or [len(sample) - 1]
    return sample.ids[: inside[0]], sample.ids[inside[-1] + 1 :]


def tokens(native: tokenizers.Tokenizer, pieces: Iterable[str]) -> Iterator[list[int]]:
    """In runs, the tokens of the whole text, with the tokenizer's own special ones around them."""
    before, after = surrounding(native)
    yield before
    text, given, enough = "", 0, 4 * MARGIN  # `given` counts the text's tokens that were yielded
    for piece in pieces:
        text += piece
        if len(text) < enough:
            continue
        encoding = native.encode(text, add_special_tokens=False)
        ids, starts = encoding.ids, [start for start, _ in encoding.offsets]
        settled = max(bisect_left(starts, len(text) - MARGIN) - 1, given)
        yield ids[given:settled]
        # The text is cut well before its unsettled tokens, and only if they stay as they are.
        cut = bisect_left(starts, len(text) - 3 * MARGIN)
        unsettled, overlap = len(ids) - settled, ids[(cut + settled) // 2 :]
        tail = text[starts[cut] :] if cut < settled else text
        again = native.encode(tail, add_special_tokens=False).ids
        if cut < settled and again[-len(overlap) :] == overlap:
            text, given, enough = tail, len(again) - unsettled, 4 * MARGIN
        else:
            given, enough = settled, 2 * len(text)
    yield native.encode(text, add_special_tokens=False).ids[given:]
    yield after
