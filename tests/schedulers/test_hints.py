"""A reduction in a hint is skipped where nothing needs it, and isn't planned for if it is rare."""

import random
from dataclasses import replace

import numpy as np
import pytest
from support.compiling import builder, problems
from support.devices import CUDA, on_webgpu
from support.random_graphs import random_candidate, random_schedule

from snell.compiler.kernel import masks, terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import Axis, Reduce, binary
from snell.compiler.roles import Role
from snell.compiler.search.candidates import propose
from snell.ir.dtypes import boolean, f32
from snell.ir.graph import Combiner, Op
from snell.ir.symbolic import Var, ceil_div
from snell.tuning.fixtures import Fixture

slow = pytest.mark.slow
DEVICES = [None, pytest.param(CUDA, marks=[pytest.mark.cuda, slow]), on_webgpu("webgpu")]


def read(name, role, *axes):
    buffer = Buffer.plain(name, (axis.extent for axis in axes), f32, role)
    return terms.load(buffer, (axis.expr for axis in axes))


def guarded(rows, columns, depth, share, is_hidden=True):
    """select(bad, exp2(x) @ w, fast), with one flag for every four rows."""
    i, j, k = Axis("i", rows), Axis("j", columns), Axis("k", depth)
    flags = Buffer.plain("bad", [ceil_div(i.extent, 4)], boolean, Role.SHARED)
    bad = terms.load(flags, [i.expr // 4])
    x = terms.apply(Op.EXP2, f32, [read("x", Role.INPUT, i, k)])
    direct = Reduce(f32, Combiner.SUM, (k,), binary(Op.MUL, x, read("w", Role.WEIGHT, j, k)))
    value = masks.only_where(bad, direct, share)
    value = terms.select(bad, value, read("fast", Role.SHARED, i, j)) if is_hidden else value
    return Kernel((i, j), (terms.fill("y", (i, j), value, Role.SHARED),)).canonical()[0]


@pytest.mark.parametrize("device", DEVICES)
def test_no_sum_is_taken_where_no_flag_is_set(device):
    kernel, own = guarded(70, 40, 48, 0, is_hidden=False), builder(device)
    (flags,) = (x for x in kernel.reads if x.dtype == boolean)
    fixture = Fixture(kernel, {}, "random", given={flags: np.zeros(18, bool)})
    (where, _), zeros = fixture.oracle.expected[0], np.zeros((), np.float32)
    fixture.oracle.expected[0] = where, (zeros, zeros)
    (binary,) = own.candidates([propose(kernel, own.scheduler).schedule], own.cache)
    assert own.worker(cold=False)().problem(fixture, binary) is None


@pytest.mark.parametrize("device", DEVICES[:2])
def test_a_rare_reduction_costs_nothing_and_is_not_tuned(device):
    scheduler = builder(device).scheduler
    rare, usual, deep = (guarded(512, 256, *x) for x in [(256, 0), (256, 1), (2048, 0)])
    assert scheduler.workload(rare).serial == pytest.approx(scheduler.workload(deep).serial)
    assert scheduler.workload(rare).serial < scheduler.workload(usual).serial / 4
    assert any(name.startswith("tile") for name in propose(usual, scheduler).space)
    assert not any(name.endswith("i j k") for name in propose(rare, scheduler).space)
    assert "w0" not in scheduler.arrange([rare], {})[1]


def test_the_work_that_only_a_skipped_reduction_reads_is_skipped_too():
    schedule = propose(guarded(512, 256, 256, 0), builder().scheduler).schedule
    assert [x.name for x in schedule.stages if schedule.guard(x)] == ["s1"]


def test_a_reduction_that_is_also_read_plainly_is_always_computed():
    kernel = guarded(64, 64, 64, 0)
    (out,), (direct,) = kernel.stores, kernel.reductions
    both = replace(kernel, stores=(replace(out, value=binary(Op.ADD, out.value, direct)),))
    assert not builder().scheduler.workload(both).conditions


@slow
@pytest.mark.parametrize("device", DEVICES[:2])
def test_random_schedules_agree_with_the_oracle(device):
    scheduler, rng = builder(device).scheduler, random.Random(0)
    draw = random_candidate if device else random_schedule
    for rows, share in (70, 0), (Var("d0", 17, 300).expr, 0), (Var("d0", 17, 300).expr, 0.5):
        kernel = guarded(rows, 40, 48, share)
        drawn = [draw(kernel, scheduler, rng) for _ in range(3)]
        assert not any(problems([x.schedule if device else x for x in drawn], device))
