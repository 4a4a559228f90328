"""The cost model, which ranks candidates before any is compiled.

A scheduler counts what a schedule does, in several kinds of work. This machine's own measurements
then say what each kind really costs, and what each decision adds to that.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from snell.compiler.decisions import Choices
from snell.compiler.search import heuristics
from snell.ir.dtypes import Array


class Sample(NamedTuple):
    choices: Choices
    counts: Sequence[float]  # guessed cycles, for each kind of work


class History(NamedTuple):
    """One subject's trials."""

    samples: Sequence[Sample]
    seconds: Sequence[float]


def _explained(samples: Sequence[Sample], costs: Array) -> tuple[Array, Array]:
    """Each kind of work's share of the time at these costs, and the logarithm of that time."""
    cycles = np.array([x.counts for x in samples], np.float64) * np.exp(costs)
    return cycles / cycles.sum(1, keepdims=True), np.log(cycles.sum(1))


def fit_costs(histories: Iterable[History], kinds: int) -> Array:
    """The logarithm of how much dearer each kind of work is than guessed, by Gauss-Newton with a
    ridge. Only differences within a subject count, so their sizes needn't agree."""
    costs = np.zeros(kinds)
    informative = [x for x in histories if len(x.seconds) > 1]
    if not informative:
        return costs
    ridge = heuristics.GUESS_WEIGHT
    for _ in range(heuristics.FIT_STEPS):
        slopes, errors = [], []
        for samples, seconds in informative:
            shares, expected = _explained(samples, costs)
            error = np.log(seconds) - expected
            slopes.append(shares - shares.mean(0))
            errors.append(error - error.mean())
        x, y = np.vstack(slopes), np.concatenate(errors)
        step = np.linalg.solve(x.T @ x + ridge * np.eye(kinds), x.T @ y - ridge * costs)
        costs += np.clip(step, -1, 1)
    return costs


class Model:
    """For one subject: a Gaussian process over what the fitted counts leave unexplained."""

    def __init__(self, history: History, costs: Array) -> None:
        self.costs = costs
        self.choices = [set(x.choices.items()) for x in history.samples]
        self.shares, expected = _explained(history.samples, costs)
        noise = heuristics.NOISE**2 * np.eye(len(history.samples))
        self.inverse = np.linalg.inv(self.covariance(history.samples) + noise)
        errors = np.log(history.seconds) - expected
        self.level = np.median(errors)
        self.weights = self.inverse @ (errors - self.level)

    def covariance(self, samples: Sequence[Sample]) -> Array:
        """With each known sample. It is high where few decisions and shares differ."""
        differing = [
            [len(x.choices.items() ^ known) / 2 for known in self.choices] for x in samples
        ]
        by_decisions = np.exp(-np.array(differing) / heuristics.DECISION_SCALE)
        shares, _ = _explained(samples, self.costs)
        by_shares = np.exp(-abs(shares[:, None] - self.shares).sum(-1) / heuristics.SHARE_SCALE)
        likeness = by_decisions + heuristics.SHARE_WEIGHT * (by_shares - by_decisions)
        return np.asarray(heuristics.VARIANCE * likeness)

    def predict(self, samples: Sequence[Sample]) -> tuple[Array, Array]:
        """The logarithm of each one's seconds, and its standard deviation."""
        covariance = self.covariance(samples)
        _, expected = _explained(samples, self.costs)
        variance = heuristics.VARIANCE - (covariance @ self.inverse * covariance).sum(1)
        return expected + self.level + covariance @ self.weights, np.sqrt(np.maximum(variance, 0))
