"""How many tokens to draft for each text: those that make the most tokens a second likely."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from snell.llm.drafting.costs import StepCosts
from snell.llm.drafting.guesses import Followed, Guesser

WORTHWHILE = 1.08  # times the rate with no draft. The chances are only estimates


class Prospect(NamedTuple):
    """Of one text in a step."""

    length: int
    chances: Sequence[float]  # that its draft is right up to each token
    token_seconds: float = 0


@dataclass(frozen=True)
class Drafting:
    follow: Callable[[Followed], Guesser]
    costs: StepCosts

    def spare(self, texts: int) -> int:
        """The tokens that a step of so many texts has room to try."""
        return max(self.costs.counts[-1] - texts, 0)

    def counts(self, prospects: Sequence[Prospect]) -> list[int]:
        """The likeliest token of any text is added first, and each text's come in order."""
        offers = [(chance, n) for n, own in enumerate(prospects) for chance in own.chances]
        offers.sort(reverse=True)
        rows, keys = len(prospects), sum(x.length for x in prospects)
        expected, making = float(rows), 0.0
        counts, best = [0] * rows, [0] * rows
        best_rate = WORTHWHILE * expected / self.costs.step(rows, keys)
        for chance, n in offers[: self.spare(rows)]:
            counts[n] += 1
            rows, keys = rows + 1, keys + prospects[n].length
            expected, making = expected + chance, making + prospects[n].token_seconds
            rate = expected / (self.costs.step(rows, keys) + making)
            if rate > best_rate:
                best, best_rate = counts.copy(), rate
        return best
