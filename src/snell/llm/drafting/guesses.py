"""What the engine asks of anything that drafts tokens."""

from dataclasses import dataclass
from typing import Protocol

PRIOR_WEIGHT = 3  # guesses, that the odds at the start count for
MEMORY = 0.95  # of what is known, that outlasts one more guess: a text changes its nature


class Guesser(Protocol):
    """Follows one text, whose list of tokens it shares."""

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
