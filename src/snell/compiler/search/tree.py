"""Monte Carlo tree search over the decisions that make a candidate.

A node is the decisions taken so far, and its value is that of the best candidate beneath it. A
simulation descends by the PUCT rule until it takes an option that is new there. From there it
plays out many sets of choices, each much as one of the best candidates has them. The sketch ranks
those, and the first is built, and valued by the cost model.

Each option of the first decision is an *island*, since what suits one seldom suits another. In a
long search some simulations only improve an island's own best, however poor it is so far.
"""

import itertools
import math
import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from snell.compiler.decisions import Choices, IllegalError, Options
from snell.compiler.search import heuristics
from snell.compiler.search.candidates import Build, Candidate
from snell.compiler.search.sketch import Sketch

Value = Callable[[Sequence[Candidate[Any]]], Sequence[float]]  # the higher, the better


@lru_cache(maxsize=1024)
def _priors(count: int, likely: int) -> list[float]:
    """Of a decision's options. The unlikely ones share a fixed weight, however many they are."""
    unlikely = [heuristics.UNLIKELY / math.sqrt(count - likely or 1)] * (count - likely)
    return [1 / (rank + 2) for rank in range(likely)] + unlikely


@dataclass
class _Node:
    question: tuple[str, Options] | None = None
    children: dict[str, "_Node"] = field(default_factory=dict)  # by the option taken
    visits: int = 0
    value: float = -math.inf


class _Leaf:
    def __init__(self, candidate: Candidate[Any], value: float) -> None:
        self.candidate, self.value = candidate, value
        self.island = next(iter(candidate.choices.values()), None)
        # Each change of one choice, with the running total of their priors.
        self.changes, weights = list[tuple[str, str]](), list[float]()
        for name, options in candidate.space.items():
            priors = _priors(len(options.ranked), options.likely)
            for option, prior in zip(options.ranked, priors, strict=True):
                if option != candidate.choices[name]:
                    self.changes.append((name, option))
                    weights.append(prior)
        self.totals = list(itertools.accumulate(weights))


class _Playout(NamedTuple):
    model: _Leaf  # that it imitates
    taken: Choices  # on the way down
    changes: dict[str, str]


class Tree:
    def __init__(self, build: Build, seed: str) -> None:
        self.build, self.rng = build, random.Random(seed)
        self.root, self.sketch = _Node(), Sketch(self.rng)
        self.leaves: list[_Leaf] = []  # the best first
        self.asked: set[frozenset[tuple[str, str]]] = set()  # of `build`
        self.labels: set[str] = set()  # of what it gave
        self.ranked = self.built = 0

    def add(self, candidate: Candidate[Any], value: float) -> None:
        if candidate.label not in self.labels:
            self.labels.add(candidate.label)
            self.leaves.append(leaf := _Leaf(candidate, value))
            self.leaves.sort(key=lambda x: -x.value)
            self._back_up(leaf)

    def _back_up(self, leaf: _Leaf) -> None:
        node = self.root
        for name, option in leaf.candidate.choices.items():
            node.question = name, leaf.candidate.space[name]
            node.value = max(node.value, leaf.value)
            node = node.children.get(option) or node.children.setdefault(option, _Node())
        node.value = max(node.value, leaf.value)

    def revalue(self, value: Value) -> None:
        """For a model that has learnt more. The worst candidates are forgotten."""
        kept = self.leaves[: heuristics.KEPT_LEAVES]
        self.leaves = list(dict.fromkeys([*kept, *self._champions()]))
        for leaf, worth in zip(self.leaves, value([x.candidate for x in self.leaves]), strict=True):
            leaf.value = worth
        self.leaves.sort(key=lambda x: -x.value)
        for leaf in self.leaves:
            node = self.root
            for option in leaf.candidate.choices.values():
                node.value, node = -math.inf, node.children[option]
            node.value = -math.inf
        for leaf in self.leaves:
            self._back_up(leaf)

    def _champions(self) -> list[_Leaf]:
        """The best of each island."""
        return list({x.island: x for x in reversed(self.leaves)}.values())

    def _playouts(self) -> list[_Playout]:
        if self.built > heuristics.MATURE and self.rng.random() < heuristics.ISLAND_SHARE:
            champion = self.rng.choice(self._champions())
            return [self._play_out(champion, {}) for _ in range(heuristics.PLAYOUTS)]
        # Some stay where the best candidates are, in case the new option spoils all else.
        starts = itertools.cycle([self._descend(), {}])
        return [self._play_out(self._elite(), next(starts)) for _ in range(heuristics.PLAYOUTS)]

    def simulate(self, value: Value) -> None:
        distinct = {frozenset(x.changes.items()): x for x in self._playouts() if x.changes}
        self.ranked += len(distinct)
        for model, taken, changes in sorted(distinct.values(), key=self._promise, reverse=True):
            choices = {**self._inherited(model.candidate), **taken, **changes}
            if (asked := frozenset(choices.items())) in self.asked:
                continue
            self.asked.add(asked)
            self.built += 1
            try:
                candidate = self.build(choices)
            except IllegalError:
                self.sketch.learn(changes, -math.inf)
                return
            (worth,) = value([candidate])
            is_new = candidate.label not in self.labels
            self.sketch.learn(changes, worth - model.value if is_new else -heuristics.FIRST_PLAY)
            self.add(candidate, worth)
            return

    def _promise(self, playout: _Playout) -> float:
        return playout.model.value + self.sketch.gain(playout.changes)

    def _descend(self) -> dict[str, str]:
        node, taken = self.root, {}
        while node.question:
            node.visits += 1
            name, options = node.question
            priors = _priors(len(options.ranked), options.likely)
            scores = [self._score(node, *x) for x in zip(options.ranked, priors, strict=True)]
            taken[name] = option = options.ranked[scores.index(max(scores))]
            node = node.children.get(option) or node.children.setdefault(option, _Node())
        node.visits += 1
        return taken

    def _score(self, parent: _Node, option: str, prior: float) -> float:
        child = parent.children.get(option)
        is_known = child and child.value > -math.inf
        value = child.value if child and is_known else parent.value - heuristics.FIRST_PLAY
        jitter = 1 + heuristics.PRIOR_JITTER * (2 * self.rng.random() - 1)
        familiarity = heuristics.VISIT_DAMPING * (1 + (child.visits if child else 0))
        novelty = math.sqrt(parent.visits) / familiarity
        return value + heuristics.EXPLORATION * prior * jitter * novelty

    def _elite(self) -> _Leaf:
        rank = int(self.rng.expovariate(heuristics.ELITISM))
        return self.leaves[min(rank, len(self.leaves) - 1)]

    def _play_out(self, model: _Leaf, taken: Choices) -> _Playout:
        """A candidate's choices, with the options `taken` and perhaps a few others."""
        own = model.candidate.choices
        changes = {name: option for name, option in taken.items() if own.get(name) != option}
        count = int(self.rng.expovariate(heuristics.THRIFT)) + (not changes)
        if model.changes:
            changes.update(self.rng.choices(model.changes, cum_weights=model.totals, k=count))
        return _Playout(model, taken, changes)

    def _inherited(self, model: Candidate[Any]) -> dict[str, str]:
        """Often only the choices in which it departs from the heuristics, so that they can make
        the others suit what has changed."""
        return model.departures if self.rng.random() < heuristics.AFRESH else dict(model.choices)

    def untried(self, tried: Collection[str]) -> list[Candidate[Any]]:
        """The most promising first."""
        return [x.candidate for x in self.leaves if x.candidate.label not in tried]
