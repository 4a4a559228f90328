"""Monte Carlo tree search over the decisions that make a candidate.

A node is the decisions taken so far, and its value is that of the best candidate beneath it. A
simulation descends by the PUCT rule until it takes an option that is new there, finishes the
candidate much as the best ones are, and lets the cost model value it.
"""

import math
import random
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from snell.compiler.decisions import IllegalError, Options
from snell.compiler.search import heuristics
from snell.compiler.search.candidates import Build, Candidate

Path = tuple[tuple[str, str], ...]  # each decision's name, and the option taken
Value = Callable[[Sequence[Candidate[Any]]], Sequence[float]]  # the higher, the better


def _priors(options: Options) -> list[float]:
    ranks = range(len(options.ranked))
    return [(1 if rank < options.likely else heuristics.UNLIKELY) / (rank + 2) for rank in ranks]


class Tree:
    def __init__(self, build: Build, seed: str) -> None:
        self.build, self.rng = build, random.Random(seed)
        self.leaves: dict[Path, Candidate[Any]] = {}
        self.questions: dict[Path, tuple[str, Options]] = {}  # the decision at each inner node
        self.values: dict[Path, float] = {}
        self.visits = Counter[Path]()

    def add(self, candidate: Candidate[Any], value: float) -> None:
        path = tuple(candidate.choices.items())
        self.leaves[path] = candidate
        for depth in range(len(path) + 1):
            node = path[:depth]
            self.values[node] = max(self.values.get(node, -math.inf), value)
        for depth, (name, _) in enumerate(path):
            self.questions[path[:depth]] = name, candidate.space[name]

    def descend(self) -> Path:
        node: Path = ()
        self.visits[node] += 1
        while node in self.questions:
            name, options = self.questions[node]
            children = [(*node, (name, option)) for option in options.ranked]
            scores = list(map(self._score, children, _priors(options)))
            node = children[scores.index(max(scores))]
            self.visits[node] += 1
        return node

    def _score(self, child: Path, prior: float) -> float:
        parent = child[:-1]
        value = self.values.get(child, self.values[parent] - heuristics.FIRST_PLAY)
        jitter = self.rng.uniform(1 - heuristics.PRIOR_JITTER, 1 + heuristics.PRIOR_JITTER)
        familiarity = heuristics.VISIT_DAMPING * (1 + self.visits[child])
        novelty = math.sqrt(self.visits[parent]) / familiarity
        return value + heuristics.EXPLORATION * prior * jitter * novelty

    def best_first(self) -> list[Candidate[Any]]:
        return [self.leaves[x] for x in sorted(self.leaves, key=lambda path: -self.values[path])]

    def roll_out(self, node: Path) -> dict[str, str]:
        """Choices that begin as `node` does. If that is a known candidate, a few are changed."""
        taken, is_known = dict(node), node in self.leaves
        if not is_known and self.rng.random() < heuristics.AFRESH:
            return taken
        ranked = self.best_first()
        model = ranked[min(int(self.rng.expovariate(heuristics.ELITISM)), len(ranked) - 1)]
        choices = dict(model.choices) | taken
        contested = sum(options.likely > 1 for options in model.space.values())
        chance = (1 + is_known) / (1 + contested)  # so that about one changes, or else two
        for name, options in model.space.items():
            if (is_known or name not in taken) and self.rng.random() < chance:
                (choices[name],) = self.rng.choices(options.ranked, _priors(options))
        return choices

    def suggest(self, value: Value, tried: Collection[str], count: int) -> list[Candidate[Any]]:
        """The most promising candidates whose labels aren't yet `tried`."""
        known = list(self.leaves.values())
        self.values = {}  # the model has learnt since they were valued
        for candidate, worth in zip(known, value(known), strict=True):
            self.add(candidate, worth)
        deadline = time.monotonic() + heuristics.THINKING
        for _ in range(heuristics.SIMULATIONS):
            choices = self.roll_out(self.descend())
            if tuple(choices.items()) not in self.leaves:
                with suppress(IllegalError):
                    candidate = self.build(choices)
                    self.add(candidate, *value([candidate]))
            is_late = time.monotonic() > deadline
            if is_late and any(x.label not in tried for x in self.leaves.values()):
                break
        untried = {x.label: x for x in self.best_first() if x.label not in tried}
        return list(untried.values())[:count]
