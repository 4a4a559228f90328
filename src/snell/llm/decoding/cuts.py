"""Cuts: the ways to narrow the tokens that are sampled from.

Each takes scores, which are log-probabilities but for a constant, and tells which of them stay.
Scores are compared, and not probabilities, which a high temperature rounds to one value.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Mask = NDArray[np.bool_]
HEAD = 100  # the likeliest tokens, from which top-h and the first mirostat make their estimates


def probabilities(scores: Floats) -> NDArray[np.float64]:
    weights: NDArray[np.float64] = np.exp(scores - scores.max()).astype(np.float64)
    weights /= weights.sum()
    return weights


def _entropy_terms(chances: Floats) -> Floats:
    return -chances * np.log(np.where(chances > 0, chances, 1))


def _head(scores: Floats) -> Floats:
    """The likeliest first."""
    return np.sort(scores[top_k(scores, HEAD)])[::-1][:HEAD]


def _best(scores: Floats, count: int, least: float) -> Mask:
    """Exactly `count` tokens, the last of which scores `least`."""
    kept, ties = scores >= least, np.flatnonzero(scores == least)
    kept[ties[: np.count_nonzero(kept) - count]] = False
    return kept


def top_k(scores: Floats, count: int) -> Mask:
    """Tokens that tie with the last to make it stay too."""
    place = max(len(scores) - count, 0)
    return scores >= float(np.partition(scores, place)[place])


def top_p(scores: Floats, mass: float) -> Mask:
    rising = np.sort(scores)
    sums = np.exp(rising - rising[-1]).cumsum(dtype=np.float64)
    dropped = int(sums[:-1].searchsorted((1 - mass) * sums[-1], side="right"))
    return _best(scores, len(scores) - dropped, rising[dropped])


def min_p(scores: Floats, share: float) -> Mask:
    return scores - float(scores.max()) >= math.log(share)


def top_h(scores: Floats, share: float) -> Mask:
    """The likeliest, as long as they make up at most a share of the entropy."""
    head = _head(scores)
    sums = _entropy_terms(probabilities(head)).cumsum()
    count = max(int(np.count_nonzero(sums <= share * sums[-1])), 1)
    return _best(scores, count, head[count - 1])


def typical_p(scores: Floats, mass: float) -> Mask:
    """Those whose surprise is nearest to the entropy, until their probabilities reach `mass`."""
    chances = probabilities(scores)
    with np.errstate(divide="ignore"):
        distances: Floats = np.abs(np.log(chances) + _entropy_terms(chances).sum())
    nearest = distances.argsort()
    last = chances[nearest].cumsum()[:-1].searchsorted(mass)
    return distances <= float(distances[nearest[last]])


def epsilon_cutoff(scores: Floats, least: float) -> Mask:
    return (probabilities(scores) >= least) | (scores >= float(scores.max()))


def eta_cutoff(scores: Floats, least: float) -> Mask:
    entropy = _entropy_terms(probabilities(scores)).sum()
    return epsilon_cutoff(scores, min(least, math.sqrt(least) * math.exp(-entropy)))


def xtc(scores: Floats, threshold: float) -> Mask:
    """Excludes the top choices: of the tokens that reach the threshold, only the last stays."""
    kept = probabilities(scores) < max(threshold, 1e-30)  # what stays must be possible
    if len(top := np.flatnonzero(~kept)):
        kept[top[scores[top].argmin()]] = True
    return kept


CUTS: dict[str, Callable[[Floats, Any], Mask]] = {
    x.__name__: x for x in (top_k, top_p, min_p, top_h, typical_p, epsilon_cutoff, eta_cutoff)
}


class Mirostat:
    """A cut that moves, to keep the tokens' mean surprise at `tau` bits. `eta` is its pace."""

    def __init__(self, version: int, tau: float, eta: float) -> None:
        self.version, self.tau, self.eta = version, tau, eta
        self.most_surprise = 2 * tau

    def cut(self, scores: Floats, vocabulary: int) -> Mask:
        if self.version == 2:
            return epsilon_cutoff(scores, 2.0 ** -max(self.most_surprise, 0))
        # The first version fits Zipf's law to the likeliest tokens, and works a top-k out of that.
        head = _head(scores[scores > -np.inf]).astype(np.float64)
        ranks = np.diff(np.log(np.arange(1, len(head) + 1)))
        with np.errstate(all="ignore"):
            exponent = (ranks @ -np.diff(head)) / (ranks @ ranks)
            excess = exponent - 1
            scale = excess * np.exp2(self.most_surprise) / (1 - vocabulary**-excess)
            count = scale ** (1 / exponent)
        return top_k(scores, int(min(count, vocabulary)) if count > 1 else 1)

    def learn(self, chance: float) -> None:
        """From the probability of the token that was picked."""
        self.most_surprise -= self.eta * (-math.log2(chance) - self.tau)
