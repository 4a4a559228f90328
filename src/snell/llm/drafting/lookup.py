"""Drafts from the text itself: what followed the last time that it ended as it does now."""

import itertools
import operator
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from snell.llm.drafting.guesses import Followed, Odds

LONGEST_MATCH = 16  # tokens. A longer one is hardly more telling
# That a match goes on, if it has 1 token, 2 to 3, 4 to 7, 8 to 15, or more. They are low, so that
# a text has to show that it repeats itself.
PRIORS = 0.1, 0.25, 0.5, 0.7, 0.85
MOST_REVIEWED = 32  # tokens that it learns from, if it wasn't asked for a while


class Match(NamedTuple):
    """An earlier copy of a text's end."""

    stop: int  # the place of the token that followed it
    length: int


def longest_match(tokens: NDArray[np.int32]) -> Match | None:
    """Of several that are as long, the latest."""
    stops, found = np.flatnonzero(tokens[:-1] == tokens[-1]) + 1, None
    for length in range(1, LONGEST_MATCH + 1):
        if not len(stops):
            break
        found = Match(int(stops[-1]), length)
        stops = stops[stops > length]
        stops = stops[tokens[stops - length - 1] == tokens[-length - 1]]
    return found


class Lookup:
    """It learns from every token, drafted or not, so it sees when drafting would pay again."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens, self._seen = tokens, np.array(tokens, np.int32)
        self._match = longest_match(self._seen)
        self._odds = [Odds(prior) for prior in PRIORS]

    @classmethod
    def follow(cls, text: Followed) -> Self:
        return cls(text.tokens)

    def chances(self, most: int) -> list[float]:
        self._catch_up()
        if self._match is None:
            return []
        each = (self._odds_at(self._match.length + n).chance for n in range(most))
        return list(itertools.accumulate(each, operator.mul))

    def token_seconds(self) -> float:
        return 0

    def draft(self, count: int) -> list[int]:
        """A copy that reaches the end of the text goes on into itself."""
        assert self._match
        source = self._tokens[self._match.stop : self._match.stop + count]
        return list(itertools.islice(itertools.cycle(source), count))

    def close(self) -> None:
        """It holds nothing."""

    def _odds_at(self, length: int) -> Odds:
        return self._odds[min(length, LONGEST_MATCH).bit_length() - 1]

    def _catch_up(self) -> None:
        known, length = len(self._seen), len(self._tokens)
        self._seen = np.append(self._seen, np.array(self._tokens[known:], np.int32))
        if length - known > MOST_REVIEWED:
            known, self._match = length - MOST_REVIEWED, None
        for place in range(known, length):
            self._match = self._after(self._match, place)

    def _after(self, match: Match | None, place: int) -> Match | None:
        """The match once the token at `place` has come."""
        if match:
            is_hit = self._tokens[match.stop] == self._tokens[place]
            self._odds_at(match.length).learn(is_hit)
            if is_hit:
                return Match(match.stop + 1, match.length + 1)
        return longest_match(self._seen[: place + 1])
