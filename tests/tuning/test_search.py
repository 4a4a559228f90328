"""The course of a search, on benches that are scripted."""

import random
import time

import numpy as np
import pytest
from support.benches import Scripted, finish, steady, tuning
from support.compiling import builder, calls, heaviest, linear
from support.random_graphs import random_candidate

import snell
from snell.compiler.search.candidates import propose
from snell.compiler.search.cost_model import History, Model, Sample, fit_prior
from snell.compiler.search.records import Record
from snell.tuning import experience
from snell.tuning.rounds import KernelSubject, Subject, search


@pytest.fixture
def own(cache, monkeypatch):
    steady(monkeypatch)
    return builder()


@pytest.fixture
def kernel(own):
    return heaviest(linear("f32", 256, 512, rows=128))


@pytest.fixture
def target(own, kernel):
    """A schedule that differs from the first in two decisions, neither of which the counts see."""
    space = propose(kernel, own.scheduler).space
    chosen = (name for name in space if name.startswith(("unroll", "i in a task")))
    return propose(kernel, own.scheduler, {name: space[name].ranked[1] for name in chosen})


def nearness(target):
    return lambda x: 1 + len(set(target.schedule.steps) ^ set(x.steps)) / 8


def counted(own, costs):
    return lambda x: float(np.resize(costs, len(counts := own.scheduler.counts(x))) @ counts)


def searched(own, kernel, bench, **options):
    subject = KernelSubject(kernel, tuning(own, bench), **options)
    try:
        finish(subject)
    finally:
        subject.tuning.experience.save()
    return subject


def test_it_finds_the_fastest_and_then_stops(own, kernel, target):
    assert own.schedule(kernel) != target.schedule
    searched(own, kernel, Scripted(nearness(target)))
    assert own.schedule(kernel) == target.schedule
    searched(own, kernel, again := Scripted(nearness(target)))
    assert not again.seen


def test_an_interrupted_search_keeps_what_it_measured_and_resumes(own, kernel, target):
    with pytest.raises(KeyboardInterrupt):
        searched(own, kernel, before := Scripted(nearness(target), rounds=2))
    timed = {x for field in before.seen for x in field}
    assert len(own.records.get(kernel.record).trials) == len(timed)
    with pytest.raises(KeyboardInterrupt):
        searched(own, kernel, after := Scripted(nearness(target), rounds=2))
    assert timed.isdisjoint(x for field in after.seen for x in field[1:])


def test_a_challenger_that_was_only_lucky_does_not_win(own, kernel):
    class Fickle(Scripted):
        def screen(self, schedules, meanwhile):
            held, *others = super().screen(schedules, meanwhile)
            return [held, *(x / 2 for x in others)]

    subject = searched(own, kernel, Fickle(lambda _: 1.0))
    assert len(subject.record.trials) > 8
    assert own.schedule(kernel) == propose(kernel, own.scheduler).schedule


def test_time_goes_where_there_is_most_to_gain(own, kernel, monkeypatch):
    monkeypatch.setattr(Subject, "trial_seconds", property(lambda _: 0.1, lambda *_: None), False)
    monkeypatch.setattr(Subject, "estimate", 1 / 1.5)
    cases = {"light": (1, 0), "heavy": (50, 0), "heavy, at its roofline": (50, 100)}
    benches = [Scripted(lambda _: 1.0, rounds=4, least=least) for _, least in cases.values()]
    subjects = [
        Subject(name, lambda x: propose(kernel, own.scheduler, x), tuning(own, bench), share)
        for (name, (share, _)), bench in zip(cases.items(), benches, strict=True)
    ]
    with pytest.raises(KeyboardInterrupt):
        finish(*subjects)
    assert [len(x.seen) for x in benches] == [0, 4, 1]


def test_many_more_are_ranked_than_built_and_more_built_than_timed(own, kernel, target):
    subject = searched(own, kernel, Scripted(nearness(target)))
    tree = subject.proposer.tree
    assert tree.ranked > 10 * tree.built > 20 * len(subject.record.trials)


def test_the_prior_learns_what_this_machine_finds_dear(own, kernel):
    """Here loops cost thirty times the guess. It is fitted to one kernel, and ranks another's."""
    rng, clock = random.Random(0), counted(own, [1, 1, 1, 1, 1, 30, *[1] * 9])

    def draw(kernel):
        found = [random_candidate(kernel, own.scheduler, rng) for _ in range(60)]
        samples = [Sample(x.choices, own.scheduler.counts(x.schedule)) for x in found]
        return History(samples, [clock(x.schedule) for x in found])

    known, (samples, seconds) = draw(kernel), draw(calls(linear("f32", 320, 192, rows=96))[0])
    kinds = len(samples[0].counts)
    errors = [
        np.std(Model(History(samples[:1], seconds[:1]), x).predict(samples)[0] - np.log(seconds))
        for x in (fit_prior([], kinds), fit_prior([known], kinds))
    ]
    assert errors[1] < errors[0] * 0.6


def test_a_later_process_ranks_another_kernel_by_what_was_measured(own, kernel):
    """Here a sum that is unrolled is slow, which nothing counts."""

    def clock(schedule):
        is_unrolled = any(
            x.axis in y.reduced and not x.rolled for y in schedule.stages for x in y.loops
        )
        return counted(own, [1])(schedule) * (1 + is_unrolled)

    subject = searched(own, kernel, Scripted(clock))
    kinds = len(subject.proposer.sample(subject.best).counts)
    effects = experience.Experience(builder().records).prior(kinds).effects
    assert effects["unrolling", "1"] < effects["unrolling", "2"] - 0.1


def test_a_winner_is_tried_first_on_its_neighbours_in_shape(own, kernel, target):
    searched(own, kernel, Scripted(nearness(target)))
    graph = snell.Graph()
    graph.output("y", graph.input("x", (128, 4096)).sum(1))
    neighbour, stranger = heaviest(linear("f32", 320, 512, rows=128)), heaviest(graph)
    known = experience.Experience(builder().records)
    assert known.seeds(stranger) == known.seeds(kernel) == []
    with pytest.raises(KeyboardInterrupt):
        searched(own, neighbour, bench := Scripted(lambda _: 1.0, rounds=1))
    winner = own.records.get(kernel.record).choices
    assert bench.seen[0][1] == propose(neighbour, own.scheduler, winner).schedule


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_it_finds_a_fast_kernel_with_the_heuristics_replaced_by_a_shuffle(own, kernel, seed):
    """The clock is the scheduler's counts, with other costs than the search begins with."""
    clock = counted(own, [1, 2, 1, 2, 3, 2])
    found = searched(own, kernel, Scripted(clock), shuffled=seed).best.schedule
    guided, shuffled = (propose(kernel, own.scheduler, shuffled=x).schedule for x in (None, seed))
    assert clock(found) < 1.15 * clock(guided) < clock(shuffled)


def test_a_record_that_no_longer_applies_gives_the_first_candidate(own, kernel):
    own.records.put(kernel.record, Record({"tile of x y z": "(3, 3)"}))
    with pytest.warns(snell.CacheWarning, match="is stale"):
        assert own.schedule(kernel) == propose(kernel, own.scheduler).schedule


def test_a_round_that_would_outlast_the_budget_is_not_begun(own):
    graph, bench = snell.Graph(), Scripted(lambda _: 1.0, rounds=1)
    for name, size in (("small", 128), ("large", 16384)):
        graph.output(name, (x := graph.input(f"{name} x", (size, size))) @ x)
    subjects = [KernelSubject(x, tuning(own, bench)) for x in calls(graph) if x.reductions]
    for subject in subjects:
        subject.share = subject.estimate
    with pytest.raises(KeyboardInterrupt):
        search(subjects, time.monotonic() + 60)
    assert {x.kernel.axes[0].extent.hi for x in bench.seen[0]} == {128}
