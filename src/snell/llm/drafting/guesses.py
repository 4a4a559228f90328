"""What the engine asks of anything that drafts tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from snell.llm.graphs import Tables
from snell.llm.pages import common_length

PRIOR_WEIGHT = 3  # guesses, that the odds at the start count for
MEMORY = 0.95  # of what is known, that outlasts one more guess: a text changes its nature


class Followed(NamedTuple):
    """A text of the engine's."""

    tokens: list[int]  # to which the engine appends
    reused: int  # of those, that were in the cache already
    tables: Callable[[], Tables]


class Guesser(Protocol):
    """Follows one text."""

    def chances(self, most: int) -> list[float]:
        """That a draft is right up to its first token, its second, and so on."""

    def token_seconds(self) -> float:
        """What each token of a draft takes to make."""

    def draft(self, count: int) -> list[int]:
        """Up to so many tokens. `chances` is called first."""

    def close(self) -> None: ...


@dataclass
class Odds:
    """How often a kind of guess has lately been right."""

    prior: float
    hits: float = 0
    guesses: float = 0

    @property
    def chance(self) -> float:
        return (self.hits + self.prior * PRIOR_WEIGHT) / (self.guesses + PRIOR_WEIGHT)

    def fade(self) -> None:
        self.hits *= MEMORY
        self.guesses *= MEMORY

    def learn(self, is_hit: bool) -> None:
        self.fade()
        self.hits += is_hit
        self.guesses += 1

    def review(self, drafted: Sequence[int], came: Sequence[int]) -> int:
        """Learns from a draft, and gives how many of its tokens were right.

        With no draft to learn from, the odds drift back until the guesser tries again.
        """
        if not drafted:
            self.fade()
        right = common_length(drafted, came)
        for n in range(min(right + 1, len(drafted), len(came))):
            self.learn(n < right)
        return right
