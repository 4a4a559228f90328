"""The GPU scheduler follows the hardware description, and heuristics only order its options."""

from contextlib import suppress
from dataclasses import replace

import pytest
from support.compiling import builder
from support.gpu import attention, matmul, quantised

import snell
from snell import f16, f32
from snell.compiler.decisions import IllegalError
from snell.compiler.kernel import terms
from snell.compiler.pipeline import compile_functions
from snell.compiler.search.candidates import propose
from snell.schedulers.gpu.emit import nest
from snell.schedulers.gpu.emit.emitter import emit
from snell.schedulers.gpu.hardware import Fragment, Gpu, Matrix
from snell.schedulers.gpu.heuristics import contractions, registers, tiles
from snell.schedulers.gpu.scheduler import GpuScheduler
from snell.schedulers.instructions import Instruction

SQUARE = Matrix(
    name="square",
    text="square({acc}, {a}, {b})",
    operands=(f16, f16),
    result=f32,
    lanes=64,
    depth=16,
    rows=16,
    columns=16,
    a=Fragment("m0 m1 m2 m3 k2 k3", "k0 k1"),
    b=Fragment("n0 n1 n2 n3 k2 k3", "k0 k1"),
    c=Fragment("n0 n1 n2 n3 m2 m3", "m0 m1"),
)
MADE_UP = Gpu(
    name="made-up",
    lanes=64,
    registers=120,
    threads=40,
    private_cache=64 << 10,
    instructions=(Instruction("fma", "fma({a}, {b}, {acc})", (f32, f32), f32, 64), SQUARE),
    register_file=128 << 10,
    resident_threads=2560,
    issue_width=64,
    vector_bytes=8,
    sector_bytes=64,
    bank_bytes=256,
    most_threads=512,
)


def row_sums():
    graph = snell.Graph()
    graph.output("y", graph.input("x", (512, 8192)).sum(-1))
    return graph


GRAPHS = {
    "matrices": lambda: matmul(2048, 2048, 512, (f16, f16)),
    "patches": lambda: matmul(500, 300, 200, (f32, f32)),
    "attention": lambda: attention(8, 1024, 64, f16),
    "quantised": lambda: quantised("q4_0", 1, 1024, 1024),
    "row sums": row_sums,
}


def heaviest(name, hardware=MADE_UP):
    scheduler, functions = GpuScheduler(hardware), {"main": GRAPHS[name]()._function()}
    kernels = compile_functions(functions, scheduler, builder().records).kernels
    return max(kernels, key=lambda kernel: scheduler.workload(kernel).serial)


def first_schedule(name, hardware=MADE_UP):
    return propose(heaviest(name, hardware), GpuScheduler(hardware)).schedule


def statements(schedule, kind):
    return [x for x in nest.flattened(emit(schedule).body) if isinstance(x, kind)]


@pytest.mark.parametrize("name", GRAPHS)
def test_a_first_candidate_keeps_to_the_hardwares_limits(name):
    schedule = first_schedule(name)
    assert 64 <= schedule.threads <= 512
    assert registers.needed(schedule) <= 120
    assert emit(schedule).storage.shared_bytes <= 64 << 10
    assert max(x.nbytes for x in statements(schedule, nest.Move)) == 8
    assert not statements(schedule, nest.Copy | nest.CopyBox | nest.LoadMatrices)
    assert bool(statements(schedule, nest.MatrixMultiply)) == (name in ("matrices", "attention"))


def test_a_sum_is_merged_across_all_the_lanes_of_a_warp():
    stores = [x.store for x in statements(first_schedule("row sums"), nest.Assign)]
    masks = {x.mask for x in terms.walk(stores) if isinstance(x, nest.Exchange)}
    assert masks == {1, 2, 4, 8, 16, 32}


def test_more_registers_give_each_thread_more_accumulators():
    def accumulators(hardware):
        (stage,) = (x for x in first_schedule("matrices", hardware).stages if x.product)
        return 2 ** len(stage.registers(stage.axes))

    assert accumulators(replace(MADE_UP, registers=512)) > accumulators(MADE_UP)


@pytest.mark.parametrize("name", GRAPHS)
def test_any_options_are_refused_or_can_be_emitted(name):
    kernel, scheduler, schedules = heaviest(name), GpuScheduler(MADE_UP), []
    for seed in range(12):
        with suppress(IllegalError):
            schedules.append(propose(kernel, scheduler, shuffled=seed).schedule)
    assert len({x.label for x in schedules}) > 1
    for schedule in schedules:
        assert 64 <= schedule.threads <= 512
        assert emit(schedule).storage.shared_bytes <= 64 << 10


@pytest.mark.parametrize(("name", "first"), [("matrices", "tile"), ("row sums", "threads")])
def test_other_heuristics_give_the_same_options_in_another_order(name, first, monkeypatch):
    kernel = heaviest(name)

    def options():
        space = propose(kernel, GpuScheduler(MADE_UP)).space
        return next(x.ranked for decision, x in space.items() if decision.startswith(first))

    before = options()
    monkeypatch.setattr(contractions, "THREADS", (64,))
    monkeypatch.setattr(tiles, "THREADS", (64,))
    after = options()
    assert after[0] != before[0]
    assert set(after) == set(before)
