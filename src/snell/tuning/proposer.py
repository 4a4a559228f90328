"""What one subject should time next: its tree's best, by a cost model of its trials."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from snell.compiler.decisions import Choices, IllegalError, Options
from snell.compiler.scheduler import Scheduler
from snell.compiler.search.candidates import Build, Candidate
from snell.compiler.search.cost_model import History, Model, Sample
from snell.compiler.search.heuristics import OPTIMISM
from snell.compiler.search.records import Trial
from snell.compiler.search.tree import Tree
from snell.tuning import heuristics
from snell.tuning.experience import Experience


def _boldness(options: Options, taken: str) -> float:
    return 1 if taken in options.ranked[: options.likely] else heuristics.UNLIKELY_DEPARTURE


class Proposer:
    model: Model  # once it has learnt

    def __init__(
        self,
        build: Build,
        seed: str,
        scheduler: Scheduler[Any],
        experience: Experience,
        price: Callable[[Any], float],
    ) -> None:
        """`price` guesses the seconds that a schedule takes to compile."""
        self.tree = Tree(build, seed)
        self.scheduler, self.experience, self._price = scheduler, experience, price
        self.departure = heuristics.DEPARTURE
        self.trials: Mapping[str, Trial] = {}
        self.tried: set[str] = set()
        self._counts: dict[str, list[float]] = {}  # by label,
        self._prices: dict[str, float] = {}  # as these are

    def sample(self, candidate: Candidate[Any]) -> Sample:
        """The heuristics know things that the counts don't, so to depart from them counts too."""
        if candidate.label not in self._counts:
            by_kind = zip(*map(self.scheduler.counts, candidate.schedules), strict=True)
            counts = [sum(cycles) for cycles in by_kind]
            departures = candidate.departures.items()
            boldness = sum(_boldness(candidate.space[name], x) for name, x in departures)
            counts.append(sum(counts) * self.departure * boldness)
            self._counts[candidate.label] = [round(x, 1) for x in counts]
        return Sample(candidate.choices, self._counts[candidate.label])

    def history(self, best: Candidate[Any], trials: Mapping[str, Trial]) -> History:
        own = self.sample(best)
        found = History.of(trials.values(), len(own.counts))
        return found if found.samples else History([own], [1])

    def learn(self, best: Candidate[Any], trials: Mapping[str, Trial]) -> None:
        prior = self.experience.prior(len(self.sample(best).counts))
        self.model = Model(self.history(best, trials), prior)
        self.trials, self.tried = trials, {best.label, *trials}
        self.tree.add(best, 0)
        self.tree.revalue(self.value)

    def price(self, candidate: Candidate[Any]) -> float:
        if candidate.label not in self._prices:
            self._prices[candidate.label] = sum(map(self._price, candidate.schedules))
        return self._prices[candidate.label]

    def handicap(self, candidate: Candidate[Any]) -> float:
        """One that takes as long to compile as several others has to promise more."""
        return heuristics.HANDICAP * math.log2(1 + self.price(candidate) / heuristics.USUAL_TRIAL)

    def value(self, candidates: Sequence[Candidate[Any]]) -> list[float]:
        mean, deviation = self.model.predict([self.sample(x) for x in candidates])
        trials = (self.trials.get(x.label) for x in candidates)
        rejected = [trial is not None and not trial.seconds for trial in trials]
        handicaps = list(map(self.handicap, candidates))
        return list(map(float, OPTIMISM * deviation - mean - rejected - handicaps))

    def think(self, count: int) -> None:
        """Grow the tree, for a batch of so many."""
        deadline = time.monotonic() + heuristics.THINKING
        for _ in range(heuristics.SIMULATIONS * count):
            self.tree.simulate(self.value)
            if time.monotonic() > deadline:
                break

    def batch(
        self, seeds: Iterable[Choices], count: int, seconds_left: float
    ) -> list[Candidate[Any]]:
        """The seeds come first. The longer the others would take to compile, the longer it looks
        for better ones."""
        start, seeded = time.monotonic(), self._planted(seeds)
        if len(self.tree.untried(self.tried)) < 2 * count:
            self.think(2 * count)
        while True:
            picked = self._picked(count - len(seeded))
            excess = sum(map(self.price, picked)) - heuristics.CHEAP_BATCH
            if time.monotonic() - start >= min(excess, seconds_left) * heuristics.THINKING_SHARE:
                return seeded + picked
            self.think(heuristics.MOST_BATCH)

    def _planted(self, seeds: Iterable[Choices]) -> list[Candidate[Any]]:
        found = []
        for choices in seeds:
            with contextlib.suppress(IllegalError):
                candidate = self.tree.build(choices)
                self.tree.add(candidate, *self.value([candidate]))
                if candidate.label not in self.tried:
                    self.tried.add(candidate.label)
                    found.append(candidate)
        return found

    def _picked(self, count: int) -> list[Candidate[Any]]:
        shortlist = self.tree.untried(self.tried)[: heuristics.SHORTLIST]
        if not shortlist:
            return []
        samples, handicaps = list(map(self.sample, shortlist)), list(map(self.handicap, shortlist))
        return [shortlist[n] for n in self.model.pick(samples, handicaps, count)]
