"""A state whose rows are read and written, as a recurrent layer's slots and a KV cache are."""

import numpy as np
import pytest
from support.compiling import calls

import snell
from snell.runtime import cancellation


def test_a_row_goes_to_another_with_no_copy_of_the_state():
    graph, first = snell.Graph(), np.arange(50 * 64, dtype=np.float32).reshape(50, 64)
    pool, (source, target) = graph.state("pool", first), graph.input("rows", (2, 1), snell.i32)
    row = pool.index_select(0, source).flip(1) * 2
    graph.update(pool, pool.index_copy(0, target, row))
    graph.output("sum", row.sum())
    assert not any(x.is_copy for x in calls(graph))
    program = graph.compile()
    for rows in ([3, 7], [7, 7]):
        first[rows[1]] = first[rows[0], ::-1] * 2
        assert program(rows=np.int32(rows)[:, None])["sum"] == first[rows[1]].sum()
    np.testing.assert_array_equal(program.state["pool"], first)


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_scatter_that_a_loop_reads_is_undone_if_the_call_is_stopped(device):
    graph = snell.Graph()
    cache, step = graph.state("cache", np.ones(1000, np.float32)), graph.input("step", (1,))
    new = cache.index_copy(0, graph.input("at", (1,), snell.i32), step)
    graph.update(cache, new)
    graph.output("old", cache[5] + 0)
    graph.output("y", snell.while_loop(lambda x: x < 3, lambda x: x + new[5], cache[4]))
    program, looks = graph.compile(device=device), iter([False] * 2)
    with pytest.raises(cancellation.CancelledError), cancellation.when(lambda: next(looks, True)):
        program(step=np.float32([0]), at=np.int32([5]))
    assert program(step=np.float32([4]), at=np.int32([5])) == {"old": 1, "y": 5}
    assert program.state["cache"].sum() == 1003
