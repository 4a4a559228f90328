"""Drafts with the model's own head for further tokens, or from the text where that is likelier.

The head takes each token with what the model made of the text before it. The model caches that in
the text's own pages, and so does the head with its keys and values.
"""

from collections.abc import Sequence

from snell import Program
from snell.llm import graphs
from snell.llm.drafting.costs import StepCosts
from snell.llm.drafting.guesses import Followed, Guesser, Odds
from snell.llm.drafting.lookup import Lookup
from snell.llm.graphs import CHUNK

PRIOR = 0.75  # that a token is right


def follow(program: Program, costs: StepCosts, share: float, text: Followed) -> Guesser:
    """A token of the head's takes that `share` of the time of one of the model's."""
    return _Better([Lookup(text.tokens), _Head(program, costs.step(1, 0) * share, text)], costs)


class _Head:
    def __init__(self, program: Program, seconds: float, text: Followed) -> None:
        self._program, self._seconds, self._text = program, seconds, text
        self._odds, self._is_sound = Odds(PRIOR), True
        self._read = max(text.reused, 1)  # tokens that it has taken. The first follows nothing
        self._drafted: list[int] = []

    def chances(self, most: int) -> list[float]:
        self._odds.review(self._drafted, self._text.tokens[self._read :])
        self._drafted = []
        return [self._odds.chance**n for n in range(1, most + 1) if self._is_sound]

    def token_seconds(self) -> float:
        return self._seconds

    def draft(self, count: int) -> list[int]:
        """It reads a long prompt a chunk at a time, so that other texts aren't held up."""
        tokens, tables = self._text.tokens, self._text.tables()
        start, self._read = self._read, min(self._read + CHUNK, len(tokens))
        token = graphs.feed_further(self._program, tokens[start : self._read], start, tables)
        while self._read == len(tokens) and token >= 0:
            self._drafted.append(token)
            if len(self._drafted) == count:
                break
            position = len(tokens) + len(self._drafted) - 1
            token = graphs.feed_further(self._program, [token], position, tables)
        self._is_sound = token >= 0
        return self._drafted

    def close(self) -> None:
        """Its pages are the text's."""


class _Better:
    """Of several guessers, the one that promises the most tokens a second."""

    def __init__(self, guessers: Sequence[Guesser], costs: StepCosts) -> None:
        self._guessers, self._chosen, self._costs = guessers, guessers[0], costs

    def chances(self, most: int) -> list[float]:
        offers = {x: x.chances(most) for x in self._guessers}
        self._chosen = max(offers, key=lambda x: self._rate(offers[x], x.token_seconds()))
        return offers[self._chosen]

    def _rate(self, chances: Sequence[float], seconds: float) -> float:
        counts = range(len(chances) + 1)
        step = self._costs.step
        return max((1 + sum(chances[:n])) / (step(1 + n, 0) + n * seconds) for n in counts)

    def token_seconds(self) -> float:
        return self._chosen.token_seconds()

    def draft(self, count: int) -> list[int]:
        return self._chosen.draft(count)

    def close(self) -> None:
        for guesser in self._guessers:
            guesser.close()
