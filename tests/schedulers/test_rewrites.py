"""The speed is searched, not dictated: fast kernels are the naive loop nest plus named rewrites."""

import pytest
from support.compiling import builder, calls, heaviest, linear, problems

import snell
from snell.schedulers import rewrites
from snell.schedulers.cpu import nest
from snell.schedulers.cpu.emit import emit
from snell.schedulers.cpu.recipe import propose
from snell.schedulers.schedule import IllegalError, Schedule


def prefixes(kernel, hardware, steps):
    return [
        rewrites.replay(Schedule.naive(kernel, hardware), steps[:n]) for n in range(len(steps) + 1)
    ]


def register_tile(block):
    """The most accumulators that the body of one loop updates."""
    own = {x.register for x in block if isinstance(x, nest.Accumulate) and x.register.lanes}
    inner = (register_tile(x.body) for x in block if isinstance(x, nest.For | nest.If))
    return max([len(own), *inner])


@pytest.mark.parametrize("quant", ["f32", pytest.param("q8_0", marks=pytest.mark.slow)])
def test_every_step_from_the_naive_nest_to_the_winner_runs(quant, cache):
    graph = linear(quant, inputs=256, outputs=200, rows=70)
    graph.compile(budget=6)
    kernel, own = heaviest(graph), builder()
    assert own.records.get(kernel.record).trials
    winner = own.schedule(kernel)
    assert {"vectorise", "split", "unroll", "parallelise"} <= {step[0] for step in winner.steps}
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
    schedule = propose(kernel, builder().hardware).schedule
    assert register_tile(emit(schedule).body) >= 8
    assert problems([schedule]) == [None]


def test_sibling_reductions_can_share_their_loops():
    graph = snell.Graph()
    x = graph.input("x", (9, 50))
    graph.output("y", x.sum(1) * x.amax(1))
    (kernel,) = calls(graph)
    steps = [("share_loops", "s2", "s1"), ("vectorise", "s2", "j", 4)]
    shared = rewrites.replay(Schedule.naive(kernel, builder().hardware), steps)
    assert [len(stage.values) for stage in shared.stages] == [2, 1]
    assert problems([shared]) == [None]


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        ([("parallelise", "s1", "k/1")], "only the root"),
        ([("unroll", "out", "i/1")], "inner ones"),
        ([("split", "out", "j", 6), ("split", "out", "j", 4)], "must divide"),
        ([("split", "out", "j", 4), ("reorder", "out", "i/1", "j/1", "j/4")], "must divide"),
        ([("compute_at", "s1", "s1", "")], "doesn't enclose"),
        ([("offset", "s1", 0, 128)], "integer"),
        ([("fuse", "s1")], "no rewrite"),
    ],
)
def test_an_illegal_step_is_refused(steps, reason):
    naive = Schedule.naive(heaviest(linear("f32")), builder().hardware)
    with pytest.raises(IllegalError, match=reason):
        rewrites.replay(naive, steps)


def test_a_scatter_may_not_be_divided_along_its_indices():
    graph = snell.Graph()
    index = graph.input("index", (64,), snell.i32)
    graph.output("y", graph.input("x", (5,)).index_add(0, index, graph.input("v", (64,))))
    naive = Schedule.naive(calls(graph)[-1], builder().hardware)
    for step in (("parallelise", "out", "i/1"), ("vectorise", "out", "i", 4)):
        with pytest.raises(IllegalError, match="order"):
            rewrites.replay(naive, [step])
