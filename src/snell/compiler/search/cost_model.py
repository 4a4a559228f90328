"""The cost model, which ranks candidates before any is compiled.

A scheduler counts what a schedule does, in several kinds of work. All that this machine has
measured, on any kernel, gives a `Prior`: what each kind really costs, and what each option adds.
One kernel's own trials then correct that, in a `Model`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from snell.compiler.decisions import Choices
from snell.compiler.search import heuristics
from snell.compiler.search.records import Trial
from snell.ir.dtypes import Array

Trait = tuple[str, str]  # a kind of decision, whichever stage it is for, and the option taken


class Sample(NamedTuple):
    choices: Choices
    counts: Sequence[float]  # guessed cycles, for each kind of work


class History(NamedTuple):
    """One subject's trials."""

    samples: Sequence[Sample]
    seconds: Sequence[float]

    @classmethod
    def of(cls, trials: Iterable[Trial], kinds: int) -> Self:
        """The fastest and the latest of those that ran, and have a count for each kind of work."""
        usable = [x for x in trials if x.seconds and len(x.features) == kinds]
        half = heuristics.REMEMBERED // 2
        kept = sorted(usable[:-half], key=lambda x: x.seconds or 0)[:half] + usable[-half:]
        return cls([Sample(x.choices, x.features) for x in kept], [x.seconds or 0 for x in kept])

    @property
    def slowness(self) -> Array:
        """The logarithm of each time over the least. A slow trial's time is rough, and says little
        of the candidates that matter."""
        return np.asarray(np.log(self.seconds) - np.log(min(self.seconds)))


def _traits(choices: Choices) -> list[Trait]:
    return [(name.partition(" of ")[0], option) for name, option in choices.items()]


class Prior(NamedTuple):
    costs: Array  # the logarithm of how much dearer each kind of work is than guessed
    effects: Mapping[Trait, float] = {}  # on the logarithm of the time

    def explain(self, samples: Sequence[Sample]) -> tuple[Array, Array]:
        """Each kind of work's share of the time, and the logarithm of that time."""
        cycles = np.array([x.counts for x in samples], np.float64) * np.exp(self.costs)
        total, effects = cycles.sum(1), self.effects
        added = [sum([effects.get(t, 0) for t in _traits(x.choices)]) for x in samples if effects]
        return cycles / total[:, None], np.log(total) + (added or 0)


def fit_prior(histories: Iterable[History], kinds: int) -> Prior:
    """Costs by Gauss-Newton, and then effects on what those leave, each with a ridge."""
    prior = Prior(np.zeros(kinds))
    informative = [x for x in histories if len(x.seconds) > 1]
    if not informative:
        return prior
    for _ in range(heuristics.FIT_STEPS):
        slopes = [prior.explain(x.samples)[0] for x in informative]
        step = _regress(informative, slopes, prior, heuristics.GUESS_WEIGHT, prior.costs)
        prior = Prior(prior.costs + np.clip(step, -1, 1))
    taken = [[_traits(x.choices) for x in history.samples] for history in informative]
    columns = _numbered(trait for rows in taken for row in rows for trait in row)
    slopes = [_one_hot(rows, columns) for rows in taken]
    effects = _regress(informative, slopes, prior, heuristics.TRAIT_RIDGE, np.zeros(len(columns)))
    return Prior(prior.costs, dict(zip(columns, effects.tolist(), strict=True)))


def _regress(
    histories: Sequence[History], slopes: Sequence[Array], prior: Prior, ridge: float, at: Array
) -> Array:
    """The step from `at` that best explains the prior's errors. Only differences within a subject
    count, so their sizes needn't agree."""
    rows, errors = [], []
    for history, slope in zip(histories, slopes, strict=True):
        weights = np.exp(-history.slowness / 2)
        error = np.log(history.seconds) - prior.explain(history.samples)[1]
        rows.append((slope - np.average(slope, 0, weights**2)) * weights[:, None])
        errors.append((error - np.average(error, 0, weights**2)) * weights)
    x, y = np.vstack(rows), np.concatenate(errors)
    return np.linalg.solve(x.T @ x + ridge * np.eye(len(at)), x.T @ y - ridge * at)


def _numbered(items: Iterable[Trait]) -> dict[Trait, int]:
    return {item: number for number, item in enumerate(dict.fromkeys(items))}


def _one_hot(rows: Sequence[Iterable[Trait]], columns: Mapping[Trait, int]) -> Array:
    table = np.zeros((len(rows), len(columns)))
    for cells, row in zip(table, rows, strict=True):
        cells[[columns[x] for x in row if x in columns]] = 1
    return table


class _Points(NamedTuple):
    """Samples, as the Gaussian process compares them."""

    options: Array  # one-hot
    decisions: Array  # how many each has
    shares: Array
    expected: Array  # by the prior


def _products(a: Array, b: Array) -> Array:
    """Of each row with each. BLAS would leave threads spinning while candidates are timed."""
    return np.asarray(np.einsum("ik,jk->ij", a, b))


def _covariance(a: _Points, b: _Points) -> Array:
    """Each option has its own effect. The rest is alike if few decisions and shares differ."""
    agreeing = _products(a.options, b.options)
    differing = (a.decisions[:, None] + b.decisions) / 2 - agreeing
    by_decisions = np.exp(-differing / heuristics.DECISION_SCALE)
    by_shares = np.exp(-abs(a.shares[:, None] - b.shares).sum(-1) / heuristics.SHARE_SCALE)
    likeness = by_decisions + heuristics.SHARE_WEIGHT * (by_shares - by_decisions)
    return np.asarray(heuristics.VARIANCE * likeness + heuristics.OPTION_VARIANCE * agreeing)


class Model:
    """For one subject: a Gaussian process over what the prior leaves unexplained."""

    def __init__(self, history: History, prior: Prior) -> None:
        self.prior = prior
        self.columns = _numbered(item for x in history.samples for item in x.choices.items())
        self.known = self._points(history.samples, self.columns)
        noise = heuristics.NOISE + heuristics.SLOW_NOISE * history.slowness
        self.inverse = np.linalg.inv(_covariance(self.known, self.known) + np.diag(noise**2))
        errors = np.log(history.seconds) - self.known.expected
        # A search favours what has been lucky, so what it hasn't tried is like the usual trial.
        self.level = np.median(errors)
        self.weights = self.inverse @ (errors - self.level)

    def _points(self, samples: Sequence[Sample], columns: Mapping[Trait, int]) -> _Points:
        options = _one_hot([x.choices.items() for x in samples], columns)
        decisions = np.array([len(x.choices) for x in samples])
        return _Points(options, decisions, *self.prior.explain(samples))

    def predict(self, samples: Sequence[Sample]) -> tuple[Array, Array]:
        """The logarithm of each one's seconds, and its standard deviation."""
        points = self._points(samples, self.columns)
        covariance = _covariance(points, self.known)
        unknown = heuristics.VARIANCE + heuristics.OPTION_VARIANCE * points.decisions
        variance = unknown - (_products(covariance, self.inverse) * covariance).sum(1)
        mean = points.expected + self.level + (covariance * self.weights).sum(1)
        return mean, np.sqrt(np.maximum(variance, 0))

    def pick(self, samples: Sequence[Sample], handicaps: Sequence[float], count: int) -> list[int]:
        """Those most worth timing together. Each takes away the doubt about those like it."""
        mean = self.predict(samples)[0] + handicaps
        across = _covariance(self._points(samples, self.columns), self.known)
        own = self._points(samples, _numbered(item for x in samples for item in x.choices.items()))
        doubt = _covariance(own, own) - across @ self.inverse @ across.T
        picked: list[int] = []
        for _ in range(min(count, len(samples))):
            hope = heuristics.OPTIMISM * np.sqrt(np.maximum(doubt.diagonal(), 0)) - mean
            hope[picked] = -np.inf
            picked.append(best := int(hope.argmax()))
            doubt -= np.outer(doubt[best], doubt[best]) / (doubt[best, best] + heuristics.NOISE**2)
        return picked
