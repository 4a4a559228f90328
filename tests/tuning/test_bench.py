"""Candidates that are really compiled, checked and run."""

import math
import random
import time
from dataclasses import replace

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
from snell.backends.cpu import printer, toolchain
from snell.backends.cpu.builder import CpuBuilder
from snell.backends.cpu.targets import usable_targets
from snell.backends.cpu.worker import _job
from snell.compiler.search.candidates import propose
from snell.compiler.search.records import Record
from snell.tuning import bench
from snell.tuning.fixtures import Fixture
from snell.tuning.process import OutOfTimeError

HANG = 'for (;;) __asm__ volatile("");'


def planted(fault, monkeypatch):
    """A builder, a schedule whose code has a fault, and a good one."""
    own, (kernel,) = builder(), calls(linear("f32", rows=64))
    good = propose(kernel, own.scheduler).schedule
    bad, honest = type(good).naive(kernel, own.hardware), printer.source

    def source(nest, *others):
        ending = fault * (nest.schedule is bad) + "return OK;"
        return honest(nest, *others).replace("return OK;", ending)

    monkeypatch.setattr(printer, "source", source)
    monkeypatch.setattr(CpuBuilder, "twin", lambda _: None)  # which wouldn't have the fault
    return own, bad, good


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("y0[0] += 1;", "wrong"),
        ("y0[64 * 72] = 0;", "past the end"),
        ("__builtin_trap();", "ended with status"),
        ("this isn't C;", "didn't compile"),
        pytest.param(HANG, "no answer", marks=pytest.mark.slow),
    ],
)
def test_a_bad_candidate_is_reported_and_cannot_win(fault, cause, cache, monkeypatch):
    own, bad, good = planted(fault, monkeypatch)
    monkeypatch.setattr(bench, "PATIENCE", 10)
    with bench.Bench(own, cold=False) as timer, pytest.warns(snell.MiscompileWarning, match=cause):
        seconds = timer.measure([bad, good])
    assert seconds[0] == math.inf > seconds[1] > 0


def test_a_crash_in_a_batch_loses_only_the_culprit(cache, monkeypatch):
    own, bad, good = planted("__builtin_trap();", monkeypatch)
    with bench.Bench(own, cold=False) as timer, pytest.warns(snell.MiscompileWarning):
        seconds = timer.screen([good, bad], lambda: None)
    assert seconds[1] == math.inf > seconds[0] > 0


@pytest.mark.filterwarnings("error")
def test_the_deadline_ends_even_a_candidate_that_never_would(cache, monkeypatch):
    own, bad, good = planted(HANG, monkeypatch)
    with bench.Bench(own, cold=False) as timer:
        timer.deadline = time.monotonic() + 1
        with pytest.raises(OutOfTimeError):
            timer.screen([good, bad], lambda: None)
        timer.deadline = math.inf
        assert timer.measure([good])[0] < math.inf


def test_a_batch_compiles_in_other_processes_and_its_winner_not_again(cache, monkeypatch):
    own, rng = builder(), random.Random(0)
    kernel, thoughts = heaviest(graph := linear("f32", rows=64)), []
    own.pool()
    field = [random_candidate(kernel, own.scheduler, rng) for _ in range(4)]
    monkeypatch.setattr(toolchain, "compile_library", lambda *_: pytest.fail("it compiled here"))
    with bench.Bench(own, cold=False) as timer:
        rough = timer.screen([x.schedule for x in field], lambda: thoughts.append(1))
        careful = timer.measure([x.schedule for x in field])
        own.records.put(kernel.record, Record(field[-1].choices))
        timer.keep(field[-1].schedule)
    assert thoughts == [1]
    assert all(0 < x < math.inf for x in (*rough, *careful))
    x = normal(64, 96)
    got, expected = (graph.compile(device=name)(x=x)["y"] for name in ("cpu", "reference"))
    assert got == pytest.approx(expected, abs=1e-4)


def test_a_slice_runs_the_first_tasks_and_says_what_share_they_are(cache):
    graph, own = snell.Graph(), builder()
    graph.output("y", graph.input("x", (64, 4096)).exp())
    (kernel,) = calls(graph)
    choices = {"i in a task": "1", "j in a task": "4096"}
    (binary,) = own.candidates([propose(kernel, own.scheduler, choices).schedule], own.cache)
    fixture = Fixture.at(kernel, None, "random")
    result = fixture.packed[kernel.writes[0]][:-64].view("f4").reshape(64, 4096)
    result[:] = -1
    job = _job(fixture, binary)
    assert job.shorten(1 / 8, threads=2) == 1 / 8
    own.worker(cold=False)().pool.run(job, 0)
    assert (result[:8] > 0).all()
    assert (result[8:] == -1).all()


def test_a_recurrence_is_searched_and_checked_against_its_incumbent(cache, monkeypatch):
    graph, own, rng = snell.Graph(), builder(), random.Random(0)
    graph.output("y", graph.input("x", (200, 300)).cumprod(1))
    (kernel,) = executable(graph).tunable
    own.kernels([kernel])
    field = [random_candidate(kernel, own.scheduler, rng).schedule for _ in range(4)]
    bad, honest = type(field[0]).naive(kernel, own.hardware), printer.source

    def source(nest, *others):
        return honest(nest, *others).replace(
            "return OK;", "y0[9]++;" * (nest.schedule is bad) + "return OK;"
        )

    monkeypatch.setattr(printer, "source", source)
    with bench.Bench(own, cold=False) as timer, pytest.warns(snell.MiscompileWarning) as caught:
        seconds = timer.measure([bad, *field])
    assert seconds[0] == math.inf > max(seconds[1:])
    assert len(caught) == 1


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


def test_a_kernel_whose_index_is_a_sum_of_data_can_be_checked_and_timed():
    graph = snell.Graph()
    starts, gaps = (graph.input(name, (64, 1), snell.i32) for name in ("starts", "gaps"))
    ranks = graph.input("ranks", (64, 256), snell.i32)
    graph.output("y", graph.input("x", (5000,)).gather(0, (starts - gaps + ranks).flatten()))
    own, (kernel,) = builder(), calls(graph)
    with bench.Bench(own, cold=False) as timer:
        assert timer.measure([propose(kernel, own.scheduler).schedule])[0] < math.inf
