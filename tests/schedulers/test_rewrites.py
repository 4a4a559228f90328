"""The speed is searched, not dictated: fast kernels are the naive loop nest plus named rewrites."""

import numpy as np
import pytest
from support.compiling import builder, calls, heaviest, linear, problems

import snell
from snell import nn
from snell.compiler.decisions import IllegalError
from snell.compiler.search.candidates import propose
from snell.schedulers.cpu import nest
from snell.schedulers.cpu.emit import emit
from snell.schedulers.cpu.rewrites import offset, unroll, vectorise
from snell.schedulers.cpu.schedule import CpuSchedule
from snell.schedulers.nest import For, If
from snell.schedulers.rewrites import compute_at, parallelise, reorder, split
from snell.schedulers.schedule import Step


def prefixes(kernel, hardware, steps):
    naive = CpuSchedule.naive(kernel, hardware)
    return [naive.replayed(steps[:n]) for n in range(len(steps) + 1)]


def step(rewrite, stage, *arguments):
    return Step(rewrite, stage, arguments)


def register_tile(body):
    """The most accumulators that the body of one loop updates."""
    own = {x.register for x in body if isinstance(x, nest.Accumulate) and x.register.lanes}
    inner = (register_tile(x.body) for x in body if isinstance(x, For | If))
    return max([len(own), *inner])


@pytest.mark.slow
@pytest.mark.parametrize("quant", ["f32", "q8_0"])
def test_every_step_from_the_naive_nest_to_the_winner_runs(quant, cache):
    graph = linear(quant, inputs=256, outputs=200, rows=70)
    graph.compile(budget=6)
    kernel, own = heaviest(graph), builder()
    assert own.records.get(kernel.record).trials
    winner = own.schedule(kernel)
    assert {"vectorise", "split", "unroll", "parallelise"} <= {x.name for x in winner.steps}
    schedules = prefixes(kernel, own.hardware, winner.steps)
    assert all(
        loop.rolled and loop.step == 1 for stage in schedules[0].stages for loop in stage.loops
    )
    assert schedules[-1] == winner
    assert problems(schedules) == [None] * len(schedules)


def test_the_same_rewrites_tile_a_contraction_that_no_model_has():
    graph = snell.Graph()
    x, y = graph.input("x", (60, 7, 33)), graph.input("y", (33, 70, 7))
    graph.output("z", snell.einsum("abk,kcb->ca", x, y))
    (kernel,) = calls(graph)
    schedule = propose(kernel, builder().scheduler).schedule
    assert register_tile(emit(schedule).body) >= 8
    assert problems([schedule]) == [None]


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        ([step(parallelise, "s1", "k/1")], "only the root"),
        ([step(unroll, "out", "i/1")], "inner ones"),
        ([step(split, "out", "j", 6), step(split, "out", "j", 4)], "must divide"),
        ([step(split, "out", "j", 4), step(reorder, "out", "i/1", "j/1", "j/4")], "must divide"),
        ([step(compute_at, "s1", "s1", "")], "doesn't enclose"),
        ([step(offset, "s1", 0, 128)], "integer"),
        ([step(split, "s9", "i", 4)], "no stage"),
    ],
)
def test_an_illegal_step_is_refused(steps, reason):
    naive = CpuSchedule.naive(heaviest(linear("f32")), builder().hardware)
    with pytest.raises(IllegalError, match=reason):
        naive.replayed(steps)


def test_a_scatter_may_not_be_divided_along_its_indices():
    graph = snell.Graph()
    index = graph.input("index", (64,), snell.i32)
    graph.output("y", graph.input("x", (5,)).index_add(0, index, graph.input("v", (64,))))
    naive = CpuSchedule.naive(calls(graph)[-1], builder().hardware)
    for illegal in (step(parallelise, "out", "i/1"), step(vectorise, "out", "i", 4)):
        with pytest.raises(IllegalError, match="order"):
            naive.replayed([illegal])


@pytest.mark.parametrize(("rows", "is_wanted"), [(1, False), (49, True), (5000, False)])
def test_a_cold_weight_is_prefetched_a_panel_ahead_where_a_few_tiles_share_it(rows, is_wanted):
    kernel = heaviest(linear("f32", 256, 256, rows))
    schedule = propose(kernel, builder().scheduler).schedule
    assert any(x.name == "prefetch_panel" for x in schedule.steps) == is_wanted
    if is_wanted:
        assert "__builtin_prefetch" in builder().source(schedule)
        assert problems([schedule]) == [None]


@pytest.mark.parametrize(("rows", "is_wanted"), [(1, False), (70, True)])
def test_packed_weights_are_unpacked_once_where_many_rows_share_them(rows, is_wanted):
    kernel = heaviest(linear("q4_0", 256, 72, rows))
    schedule = propose(kernel, builder().scheduler).schedule
    assert any(x.name == "vectorise_as_read" for x in schedule.steps) == is_wanted
    assert problems([schedule]) == [None]


def test_a_sum_that_is_offset_starts_at_its_correction():
    kernel = heaviest(linear("q8_0", 64, 40, rows=5))
    naive = CpuSchedule.naive(kernel, builder().hardware)
    name = next(x.name for x in naive.stages if x.reduced and x.values[0].dtype == snell.i32)
    shifted = naive.replayed([step(offset, name, 1, 128)])
    assert shifted[name].start is not None and problems([shifted]) == [None]
    correction = shifted.stages[shifted.stages.index(shifted[name]) - 1]
    with pytest.raises(IllegalError, match="doesn't enclose"):
        shifted.replayed([step(compute_at, correction.name, name, shifted[name].loops[-1].name)])


@pytest.mark.parametrize("rows", [1, 4])
def test_a_few_rows_read_their_weights_as_one_prefetched_stream(rows):
    own = builder()
    schedule = own.schedule(heaviest(linear("q4_0", 512, 512, rows)))
    (dots,) = (x for x in schedule.stages if x.vector and x.vector.depth in x.reduced)
    width = min(x.step for x in dots.loops if x.axis == dots.vector.axis and x.rolled)
    assert width == own.hardware.panel and (dots.prefetch or dots.next_panels)


def test_a_small_product_beside_a_large_one_has_its_weights_in_panels_too():
    graph, raw = snell.Graph(), np.zeros((512, 18 * 20), np.uint8)
    gate, up = (nn.Linear(nn.from_gguf(graph.weight(name, raw), "Q4_1")) for name in "gu")
    x = graph.input("x", (100, 576))
    graph.output("y", gate(x) * up(x))
    weights = [x for x in heaviest(graph).reads if x.role.name == "WEIGHT"]
    assert len(weights) >= 3 and all(x.layout.is_split for x in weights)
