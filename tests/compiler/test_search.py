import math
import random
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from support.compiling import (
    builder,
    cached_attention,
    calls,
    executable,
    heaviest,
    linear,
    normal,
    problems,
)
from support.random_graphs import random_candidate, random_schedule

import snell
from snell.backends.cpu import printer
from snell.backends.cpu.targets import usable_targets
from snell.compiler import pipeline
from snell.compiler.search import heuristics, rounds
from snell.compiler.search.candidates import propose
from snell.compiler.search.cost_model import History, Model, Sample, fit_costs
from snell.compiler.search.records import Record
from snell.compiler.search.rounds import Subject, Tuning
from snell.schedulers.cpu.schedule import CpuSchedule
from snell.tuning import bench


class Scripted:
    """Times a schedule by how far its steps are from a target's."""

    def __init__(self, target, rounds=math.inf, least=0):
        self.target, self.rounds, self.least, self.seen = set(target.steps), rounds, least, []

    def measure(self, schedules):
        if len(self.seen) >= self.rounds:
            raise KeyboardInterrupt
        self.seen.append(schedules)
        return [1 + len(self.target ^ set(x.steps)) / 4 for x in schedules]

    def bound(self, kernel):
        return self.least


@pytest.fixture
def job(cache, monkeypatch):
    monkeypatch.setattr(heuristics, "THINKING", math.inf)  # so that a slow machine searches alike
    monkeypatch.setattr(heuristics, "SIMULATIONS", 25)
    own, (kernel,) = builder(), calls(linear("f32", 256, 512, rows=128))
    space = propose(kernel, own.scheduler).space
    choices = {
        name: x.ranked[x.likely - 1]
        for name, x in space.items()
        if name.startswith(("unroll", "i in"))
    }
    target = propose(kernel, own.scheduler, choices).schedule

    def run(timer):
        subject = Subject.of(kernel, own.scheduler, 1, Tuning(own.records, timer))
        rounds.search([subject], time.monotonic() + 600)

    return own, kernel, target, run


def test_it_finds_the_fastest_and_then_stops(job):
    own, kernel, target, run = job
    assert own.schedule(kernel) != target
    run(Scripted(target))
    assert own.schedule(kernel) == target
    run(again := Scripted(target))
    assert not again.seen


@pytest.mark.slow
def test_an_interrupted_search_keeps_what_it_measured_and_resumes(job):
    own, kernel, target, run = job
    with pytest.raises(KeyboardInterrupt):
        run(before := Scripted(target, rounds=2))
    trials = own.records.get(kernel.record).trials
    assert len(trials) >= len(before.seen[0])
    run(after := Scripted(target))
    assert own.schedule(kernel) == target
    assert {*before.seen[0][1:]}.isdisjoint(x for field in after.seen for x in field[1:])


def test_time_goes_where_there_is_most_to_gain(job):
    own, kernel, target, _ = job
    timers = {
        "light": (1, Scripted(target, rounds=6)),
        "heavy": (20, Scripted(target, rounds=6)),
        "heavy, at its roofline": (20, Scripted(target, rounds=6, least=100)),
    }
    build = partial(propose, kernel, own.scheduler)
    subjects = [
        Subject(name, build, own.scheduler, share, Tuning(own.records, x))
        for name, (share, x) in timers.items()
    ]
    with pytest.raises(KeyboardInterrupt):
        rounds.search(subjects, time.monotonic() + 600)
    light, heavy, finished = (len(x.seen) for _, x in timers.values())
    assert light == 0 < finished <= 2 < heavy


def test_the_model_learns_what_this_machine_finds_dear(job):
    """Here loops cost thirty times the guess. It is fitted to one kernel, and ranks another's."""
    own, kernel, *_ = job
    rng, dear = random.Random(0), np.array([1, 1, 1, 1, 1, 30, 1, 1, 1])

    def draw(kernel):
        found = [random_candidate(kernel, own.scheduler, rng) for _ in range(40)]
        samples = [Sample(x.choices, own.scheduler.counts(x.schedule)) for x in found]
        return History(samples, np.array([dear @ x.counts for x in samples]))

    known, (samples, seconds) = draw(kernel), draw(calls(linear("f32", 320, 192, rows=96))[0])
    errors = [
        np.std(Model(History(samples[:1], seconds[:1]), x).predict(samples)[0] - np.log(seconds))
        for x in (fit_costs([], len(dear)), fit_costs([known], len(dear)))
    ]
    assert errors[1] < errors[0] * 0.6


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_it_finds_a_fast_kernel_with_the_heuristics_replaced_by_a_shuffle(job, seed):
    """The clock is the scheduler's counts, with other costs than the search begins with."""
    own, kernel, target, _ = job
    costs = np.array([1, 2, 1, 2, 3, 2, 1, 1, 1])

    class Counted(Scripted):
        def measure(self, schedules):
            return [float(costs @ own.scheduler.counts(x)) for x in schedules]

    timer = Counted(target)
    build = partial(propose, kernel, own.scheduler, shuffled=seed)
    subject = Subject("shuffled", build, own.scheduler, 1, Tuning(own.records, timer))
    start = subject.best.schedule
    rounds.search([subject], time.monotonic() + 600)
    first = propose(kernel, own.scheduler).schedule
    shuffled, found, guided = timer.measure([start, subject.best.schedule, first])
    assert found < 1.15 * guided < shuffled


@pytest.mark.slow
def test_a_plan_that_is_timed_as_faster_is_taken_and_kept(cache):
    class Favours(Scripted):
        def measure(self, schedules):
            return [1e3 if "rescale" in x.kernel.rules else 1e-3 for x in schedules]

    graph, own = cached_attention(context=600), builder()
    assert "rescale" in heaviest(graph).rules
    timer = Favours(CpuSchedule.naive(heaviest(graph), own.hardware))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(heuristics, "PLAN_SHARE", 1e9)
        patch.setattr(heuristics, "PATIENCE", 12)
        functions = {"main": graph._function()}
        pipeline.compile_functions(functions, own.scheduler, Tuning(own.records, timer, 1e-3))
    assert "rescale" not in heaviest(graph).rules


def test_a_record_that_no_longer_applies_gives_the_first_candidate(job):
    own, kernel, _, _ = job
    own.records.put(kernel.record, Record({"tile of x y z": "(3, 3)"}))
    with pytest.warns(snell.CacheWarning, match="is stale"):
        assert own.schedule(kernel) == propose(kernel, own.scheduler).schedule


def test_a_tiny_graph_is_not_searched(monkeypatch):
    monkeypatch.setattr(bench.Bench, "start", lambda _: pytest.fail("a worker was started"))
    assert snell.jit(lambda x: x + 1, budget=600)(np.ones(3, np.float32)).tolist() == [2, 2, 2]


def test_a_round_that_would_far_outlast_the_budget_is_not_begun(cache):
    class Counts(Scripted):
        def measure(self, schedules):
            timed.update(x.kernel for x in schedules)
            return [1.0] * len(schedules)

    graph, own, timed = snell.Graph(), builder(), set()
    for name, size in (("small", 128), ("large", 4096)):
        graph.output(name, (x := graph.input(f"{name} x", (size, size))) @ x)
    timer = Counts(CpuSchedule.naive(heaviest(graph), own.hardware))
    kernels = sorted(calls(graph), key=lambda x: x.axes[0].extent.hi)
    tuning = Tuning(own.records, timer)
    rounds.search([Subject.of(x, own.scheduler, 1, tuning) for x in kernels[::-1]], 0)
    assert {x.axes[0].extent.hi for x in timed} == {128}


@pytest.mark.slow
def test_searching_real_kernels_keeps_the_answer(cache):
    graph = cached_attention(context=600, kv_dtype=snell.f32)
    arrays = {
        name: normal(heads, 23, 32, seed=heads)
        for name, heads in zip("qkv", (6, 2, 2), strict=True)
    }
    got, expected = (
        graph.compile(**options)(positions=np.arange(23, dtype=np.int32), **arrays)["y"]
        for options in ({"budget": 8}, {"device": "reference"})
    )
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)
    assert any(builder().records.get(x.record).trials for x in executable(graph).tunable)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("y0[0] += 1;", "wrong"),
        ("y0[64 * 72] = 0;", "past the end"),
        ("__builtin_trap();", "ended with status"),
        pytest.param('for (;;) __asm__ volatile("");', "no answer", marks=pytest.mark.slow),
    ],
)
def test_a_bad_candidate_is_reported_and_cannot_win(fault, cause, cache, monkeypatch):
    own, (kernel,) = builder(), calls(linear("f32", rows=64))
    good = propose(kernel, own.scheduler).schedule
    bad, honest = type(good).naive(kernel, own.hardware), printer.source
    monkeypatch.setattr(bench, "PATIENCE", 10)
    monkeypatch.setattr(
        printer,
        "source",
        lambda x: honest(x).replace("return OK;", fault * (x.schedule is bad) + "return OK;"),
    )
    with bench.Bench(own, cold=False) as timer, pytest.warns(snell.MiscompileWarning, match=cause):
        seconds = timer.measure([bad, good])
    assert seconds[0] == math.inf > seconds[1] > 0


def test_extreme_values_catch_an_instruction_that_saturates(cache):
    """The offset that makes q8_0 unsigned is wrong for vpmaddubsw, and only its ranges say so."""
    target = usable_targets()[0]
    rows = [
        replace(x, product=None, cost=0) for x in target.isa.instructions if x.name == "vpmaddubsw"
    ]
    if not rows:
        pytest.skip("this CPU has no saturating dot product")
    careless = replace(target, isa=replace(target.isa, instructions=tuple(rows)))
    kernel = calls(linear("q8_0"), careless)[-1]
    (problem,) = problems([propose(kernel, builder(careless).scheduler).schedule], careless)
    assert "wrong" in problem


@pytest.mark.parametrize(
    "graph",
    [linear("q4_0"), pytest.param(cached_attention(), marks=pytest.mark.slow)],
    ids=["q4_0", "attention"],
)
def test_the_check_accepts_every_legal_schedule(graph):
    rng, scheduler = random.Random(0), builder().scheduler
    for kernel in calls(graph):
        assert problems([random_schedule(kernel, scheduler, rng) for _ in range(5)]) == [None] * 5
