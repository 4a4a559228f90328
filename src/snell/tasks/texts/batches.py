"""Sorts texts into batches that waste little on padding."""

from collections.abc import Iterator, Sequence

from snell.tasks.traced import MOST_TEXTS

# A call reads every weight once, which takes about as long as this many more tokens would. So a
# batch ends where its padding would cost more than another call.
CALL_TOKENS = 32


def batches(lengths: Sequence[int], most_tokens: int, can_pad: bool) -> Iterator[list[int]]:
    """The places of each batch's texts, with the longest first."""
    allowed = CALL_TOKENS if can_pad else 0
    batch, padding = list[int](), 0
    for place in sorted(range(len(lengths)), key=lambda n: -lengths[n]):
        if batch:
            width = lengths[batch[0]]
            padding += width - lengths[place]
            is_full = len(batch) == MOST_TEXTS or (len(batch) + 1) * width > most_tokens
            if is_full or padding > allowed:
                yield batch
                batch, padding = [], 0
        batch.append(place)
    if batch:
        yield batch
