"""A sketch of the cost model, which ranks a set of choices in microseconds, without building it.

It knows only how much each option has changed the values of the candidates that took it.
"""

import math
import random
from collections import Counter, defaultdict

from snell.compiler.decisions import Choices
from snell.compiler.search import heuristics


class Sketch:
    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.effects = defaultdict[tuple[str, str], float](float)
        self.seen = Counter[tuple[str, str]]()

    def gain(self, changes: Choices) -> float:
        """It is hopeful of options that it knows little of, and a little random."""
        doubt = max(1 / math.sqrt(1 + self.seen[x]) for x in changes.items())
        luck = heuristics.SKETCH_NOISE * (doubt + self.rng.expovariate(1))
        return sum([self.effects[x] for x in changes.items()]) + luck

    def learn(self, changes: Choices, gain: float) -> None:
        """The changes share what they weren't expected to do."""
        expected = sum(self.effects[x] for x in changes.items())
        surprise = (max(gain, -heuristics.WORST_EFFECT) - expected) / len(changes)
        for change in changes.items():
            self.seen[change] += 1
            self.effects[change] += surprise / min(self.seen[change], heuristics.SKETCH_MEMORY)
