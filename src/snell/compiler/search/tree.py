"""Monte Carlo tree search over the decisions that make a candidate.

A node is the decisions taken so far, and its value is that of the best candidate beneath it. A
simulation descends by the PUCT rule until it takes an option that is new there, finishes the
candidate much as the best ones are, and lets the cost model value it.
"""

import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress

from snell.schedulers.cpu.recipe import Candidate
from snell.schedulers.schedule import IllegalError

EXPLORATION = 0.6  # against values that are logarithms of time
FIRST_PLAY = 0.05  # how much worse than its parent an untried option is supposed to be
AFRESH = 0.25  # of candidates are finished by the recipe: what suits the best may not suit them
SIMULATIONS, THINKING = 60, 1.0  # at most, and seconds, for one batch

Path = tuple[tuple[str, str], ...]


class Tree:
    def __init__(self, build: Callable[[Mapping[str, str]], Candidate], seed: str) -> None:
        self.build, self.rng = build, random.Random(seed)
        self.leaves: dict[Path, Candidate] = {}
        self.visits = defaultdict[Path, int](int)
        self.decisions: dict[Path, tuple[str, Sequence[str]]] = {}  # what is asked at each node
        self.values: dict[Path, float] = {}

    def add(self, candidate: Candidate, value: float) -> None:
        path = tuple(candidate.choices.items())
        self.leaves[path] = candidate
        for depth in range(len(path) + 1):
            self.values[path[:depth]] = max(self.values.get(path[:depth], -math.inf), value)
            if depth < len(path):
                self.decisions[path[:depth]] = path[depth][0], candidate.space[path[depth][0]]

    def descend(self) -> Path:
        node: Path = ()
        while node in self.decisions:
            self.visits[node] += 1
            name, options = self.decisions[node]

            def promise(rank: int, parent: Path = node) -> float:
                child = (*parent, (name, options[rank]))  # noqa: B023
                value = self.values.get(child, self.values[parent] - FIRST_PLAY)
                prior = self.rng.uniform(0.5, 1.5) / (rank + 2)  # the recipe lists the best first
                novelty = math.sqrt(self.visits[parent]) / (4 + 4 * self.visits[child])
                return value + EXPLORATION * prior * novelty

            node = (*node, (name, options[max(range(len(options)), key=promise)]))
        self.visits[node] += 1
        return node

    def roll_out(self, node: Path) -> dict[str, str]:
        if node not in self.leaves and self.rng.random() < AFRESH:
            return dict(node)
        ranked = sorted(self.leaves, key=lambda path: -self.values[path])
        like = self.leaves[ranked[min(int(self.rng.expovariate(0.5)), len(ranked) - 1)]]
        wishes = dict(like.choices) | dict(node)
        stuck = node in self.leaves
        for name, options in like.space.items():
            is_open = stuck or name not in dict(node)
            if is_open and self.rng.random() < (1 + stuck) / (len(like.space) + 1):
                weights = [1 / (n + 2) for n in range(len(options))]
                (wishes[name],) = self.rng.choices(options, weights)
        return wishes

    def suggest(
        self,
        value: Callable[[Sequence[Candidate]], Sequence[float]],
        tried: Collection[str],
        count: int,
    ) -> list[Candidate]:
        """The most promising candidates that aren't yet tried."""
        known, self.values = list(self.leaves.values()), {}
        for candidate, worth in zip(known, value(known), strict=True):
            self.add(candidate, worth)
        deadline = time.monotonic() + THINKING
        for _ in range(SIMULATIONS):
            wishes = self.roll_out(self.descend())
            if tuple(wishes.items()) not in self.leaves:
                with suppress(IllegalError):
                    candidate = self.build(wishes)
                    self.add(candidate, *value([candidate]))
            untried = (x.label not in tried for x in self.leaves.values())
            if time.monotonic() > deadline and any(untried):
                break
        ranked = (self.leaves[x] for x in sorted(self.leaves, key=lambda path: -self.values[path]))
        return list({x.label: x for x in ranked if x.label not in tried}.values())[:count]
