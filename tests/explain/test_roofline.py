"""What kernels demand is checked against sums done by hand; the probe only for working at all."""

import math
from dataclasses import astuple, replace

import numpy as np
import pytest
from support.compiling import builder, cached_attention, calls, heaviest, linear

import snell
from snell.backends.cpu import probe, toolchain
from snell.backends.cpu.targets import INSTRUCTION_SETS, Target
from snell.tuning.bench import Bench
from snell.tuning.demand import Demand, demand
from snell.tuning.fixtures import Scene
from snell.tuning.roofline import Roofline

TARGETS = {x.name: Target(x, x.architecture or "x86_64", "linux") for x in INSTRUCTION_SETS}
AVX2 = TARGETS["avx2"]
ROOFS = Roofline(peak=1e10, memory=1e10, shared_cache=1e11, core_cache=1e12, core_bytes=1 << 20)


def typical(kernel, target=AVX2):
    return demand(kernel, target.hardware(2), Scene.typical(kernel))


def test_a_matmul_is_one_multiply_add_a_product_and_moves_each_operand_once():
    work = typical(heaviest(linear("f32", 96, 64, rows=40), AVX2))
    assert work.instructions == 40 * 96 * 64 / 8
    assert (work.nbytes, work.resident_bytes) == (4 * (40 * 96 + 96 * 64 + 40 * 64), 4 * 96 * 64)


@pytest.mark.parametrize(
    ("name", "quant", "cost", "bits"),
    [("avx512-vnni", "q8_0", 1, 8.5), ("avx2", "q8_0", 4, 8.5), ("avx2", "q4_0", 2, 4.5)],
)
def test_integer_dots_count_by_their_cheapest_exact_row(name, quant, cost, bits):
    target, weights = TARGETS[name], 1024 * 2048
    work = typical(heaviest(linear(quant, 1024, 2048, rows=64), target), target)
    dots = 64 * weights / target.isa.lanes * cost / 4
    scaling = 64 * weights / 32 / target.isa.lanes * 3  # convert, multiply, and multiply-add
    assert work.instructions == pytest.approx(dots + scaling, rel=0.02)
    assert work.resident_bytes == weights * bits / 8


def test_a_lookup_moves_only_the_rows_that_it_reads():
    graph = snell.Graph()
    table = graph.weight("table", np.ones((5000, 64), np.float32))
    graph.output("y", table[graph.input("rows", (3,), snell.i32)])
    assert sum(typical(kernel).resident_bytes for kernel in calls(graph, AVX2)) == 3 * 64 * 4


def test_a_causal_mask_halves_the_work_and_not_the_bytes():
    def row_sums(masked):
        graph, steps = snell.Graph(), snell.arange(1000)
        x = graph.input("x", (1000,)) * graph.input("y", (1000, 1))
        visible = steps <= steps[:, None] if masked else x.sin() > 0
        graph.output("z", snell.where(visible, x.sin(), 0).sum(-1))
        return typical(heaviest(graph, AVX2))

    causal, plain = row_sums(True), row_sums(False)
    assert causal.instructions / plain.instructions == pytest.approx(0.5, abs=0.02)
    assert causal.nbytes == plain.nbytes


def test_a_sliding_window_counts_only_the_keys_within_it():
    def attention(window):
        graph, n = snell.Graph(), snell.arange(4000)
        q, k, v = (graph.input(name, (4000, 64)) for name in "qkv")
        visible = (n <= n[:, None]) & (n > n[:, None] - window)
        graph.output("y", snell.where(visible, q @ k.T, -math.inf).softmax(-1) @ v)
        return typical(heaviest(graph, AVX2))

    assert attention(100).instructions / attention(200).instructions == pytest.approx(0.5, abs=0.02)


def test_given_positions_set_how_far_attention_reads():
    kernel = heaviest(cached_attention(context=4000), AVX2)
    (positions,) = (x for x in kernel.reads if x.dtype == snell.i32)

    def at(depth):
        given = {positions: np.arange(depth, depth + 20, dtype=np.int32)}
        return demand(kernel, AVX2.hardware(2), Scene(dict.fromkeys(kernel.dims, 20), given))

    assert 3020 in at(3000).sizes.values()
    assert at(3000).resident_bytes / at(280).resident_bytes == 3020 / 300
    assert at(3000).instructions / at(280).instructions == pytest.approx(3010 / 290, rel=0.05)


@pytest.mark.parametrize(
    ("instructions", "nbytes", "resident", "cold", "roof", "seconds"),
    [
        (1e9, 1e6, 1e6, True, "compute", 0.1),
        (0, 1e6, 1e6, True, "memory", 1e-4),
        (0, 1e6, 1e6, False, "core cache", 1e-6),
        (0, 1e7, 0, True, "shared cache", 1e-4),
        (0, 1e9, 0, False, "memory", 0.1),
    ],
)
def test_the_roof_that_binds_depends_on_where_the_data_can_stay(
    instructions, nbytes, resident, cold, roof, seconds
):
    bound = ROOFS.bound(Demand(instructions, nbytes, resident, resident, {}, instructions), cold)
    assert (bound.roof, bound.seconds) == (roof, pytest.approx(seconds))


def test_other_arithmetic_may_issue_beside_the_products_and_writes_beside_reads():
    roofs = replace(ROOFS, issue=2e10)
    assert roofs.bound(Demand(1.5e9, 0, 0, 0, {}, products=1e9), False).seconds == 0.1
    assert roofs.bound(Demand(3e9, 0, 0, 0, {}, products=1e9), False).seconds == 0.15
    assert roofs.bound(Demand(0, 1e9, 0, 0, {}, written=4e8), False).seconds == 0.06


def test_the_weights_that_only_a_guard_reads_are_not_counted():
    graph = snell.Graph()
    weight = graph.weight("w", np.ones((256, 256, 3, 3), np.float32))
    graph.output("y", graph.input("x", (1, 256, 14, 14)).conv2d(weight, padding=1))
    (guarded,) = (k for k in calls(graph, AVX2) if weight.shape in [x.shape for x in k.reads])
    assert typical(guarded).resident_bytes < 256 * 256


def test_what_a_window_reads_again_is_computed_once():
    graph = snell.Graph()
    graph.output("y", (graph.input("x", (100,)) + 1).unfold(0, 8, 1).sum(-1))
    (kernel,) = calls(graph, AVX2)
    assert typical(kernel).instructions == (93 * 8 + 100) / 8


def test_the_machine_is_measured_once_and_only_ever_raised(cache, monkeypatch):
    kernel = heaviest(linear("f32", 256, 256))
    with Bench(builder(), cold=False) as bench:
        first = bench.roofline()
        assert all(0 < x < math.inf for x in astuple(first))
        assert first.best(second := bench.roofline(again=True)) == second
    monkeypatch.setattr(Bench, "start", lambda _: pytest.fail("it was measured again"))
    with Bench(builder(), cold=False) as bench:
        assert bench.roofline() == second
        assert bench.bound(kernel) >= 256**3 / builder().hardware.lanes / second.peak


@pytest.mark.parametrize("name", [x for x in TARGETS if TARGETS[x].architecture != "wasm32"])
def test_the_probe_compiles_for_every_target(name):
    for system in ("linux", "macos", "windows"):
        target = replace(TARGETS[name], system=system)
        assert toolchain.compile_library(probe.source(target.hardware(2)), target)
