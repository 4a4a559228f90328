"""Timings on a made-up machine, whose speed changes while they are taken."""

import itertools

import pytest
from support.compiling import calls, linear

from snell.tuning.screening import Entrant
from snell.tuning.worker import Worker

MILLISECOND = 1e-3


class Disturbed(Worker):
    """A binary is its true seconds. The samples in a `spell` take so many times as long."""

    problem = probe = None

    def __init__(self, spell, slowness):
        super().__init__(cold=False)
        self.spell, self.slowness = spell, slowness
        self.numbers, self.sampled = itertools.count(), []

    def stage(self, kernel, scene):
        return lambda seconds, repeats: lambda: self.sample(seconds)

    def sample(self, seconds):
        self.sampled.append(seconds)
        return seconds * (self.slowness if next(self.numbers) in self.spell else 1)


def field_of(*milliseconds):
    (kernel,) = calls(linear("f32", rows=8))
    return [Entrant(kernel, x * MILLISECOND) for x in milliseconds]


@pytest.mark.parametrize("spell", [range(4, 12), range(4, 40), range(10, 25), range(8)])
def test_a_slow_spell_condemns_no_candidate(spell):
    field = field_of(1, 1.3, 0.8, 2.5, 0.9, 1.1)
    assert Disturbed(spell, 2.2).screen(field) == [x.binary for x in field]


def test_in_a_calm_a_loser_gets_one_glance():
    worker = Disturbed((), 1)
    worker.screen(field_of(1, 5, 0.99))
    assert worker.sampled.count(5 * MILLISECOND) == 1
    assert worker.sampled.count(0.99 * MILLISECOND) > 4


def test_one_stall_does_not_cost_the_incumbent_its_place():
    field = field_of(5, 6)
    assert Disturbed([2], 30).time(field) == [x.binary for x in field]
