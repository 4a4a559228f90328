import os
import time

import numpy as np
import pytest
from support.compiling import linear, normal

import snell


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_any_number_of_threads_gives_the_same_bits_awake_or_asleep(threads):
    graph, x = linear("f32", 256, 512, rows=64), normal(64, 256)
    expected, program = graph.compile(device="reference")(x=x)["y"], graph.compile(threads=threads)
    first = program(x=x)["y"]
    np.testing.assert_allclose(first, expected, rtol=1e-4, atol=1e-4)
    for n in range(300):
        time.sleep(0.001 * (n % 7) * (n % 5 == 0))  # around the time that workers take to doze off
        np.testing.assert_array_equal(program(x=x)["y"], first)


@pytest.mark.parametrize("threads", [2, 7])
def test_each_task_runs_once_however_they_divide_among_the_threads(threads):
    graph, sizes = snell.Graph(), {"few": 20_000, "some": 70_001, "many": 500_000}
    for name, size in sizes.items():
        counts = graph.state(name, np.zeros(size, np.float32))
        graph.update(counts, counts + 1)  # in place, so a task that ran twice would add two
    program = graph.compile(threads=threads)
    for _ in range(500):
        program()
    assert all((program.state[name] == 500).all() for name in sizes)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_can_run_its_parents_program():
    program, x = linear("f32", 256, 512, rows=64).compile(), normal(64, 256)
    expected = program(x=x)["y"]
    if (child := os.fork()) == 0:
        os._exit(int((program(x=x)["y"] != expected).any()))
    assert os.waitpid(child, 0)[1] == 0
