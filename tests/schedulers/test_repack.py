"""An operand that a reduction reads at a long stride is copied into panels first."""

import numpy as np
import pytest
import torch
from support.compiling import builder, calls, normal

import snell
from snell.ir.dtypes import from_numpy
from snell.schedulers.cpu import repack


def steps(width, itemsize=4):
    """A ragged number of rows that a core's cache can't hold."""
    return builder().hardware.private_cache // (width * itemsize) + 37


def graph_of(function, *arrays):
    graph = snell.Graph()
    inputs = (graph.input(f"x{n}", x.shape, from_numpy(x.dtype)) for n, x in enumerate(arrays))
    graph.output("y", function(*inputs))
    return graph


def copies(graph):
    return sum("repack" in x.rules and len(x.terms) == 2 for x in calls(graph))


def run(graph, *arrays):
    return graph.compile()(**{f"x{n}": x for n, x in enumerate(arrays)})["y"]


def whole_numbers(*shape, dtype=np.float32, seed=0):
    """Sums of their products are exact, in any order."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


CASES = {
    "product": lambda a, b: a.T @ b,
    "both operands the same": lambda a, b: a.T @ a,
    "a slice": lambda a, b: a[5:, 3:-2].T @ b[5:],
    "backwards": lambda a, b: a.flip(0).T @ b,
    "an epilogue": lambda a, b: (a.T @ b).relu() + a[0][:, None],
}


@pytest.mark.parametrize("case", CASES)
def test_a_colliding_operand_is_copied_and_the_result_is_pytorchs(case):
    a, b = whole_numbers(steps(512), 512), whole_numbers(steps(512), 512, seed=1)
    graph = graph_of(CASES[case], a, b)
    assert copies(graph) == 1
    assert (run(graph, a, b) == CASES[case](torch.from_numpy(a), torch.from_numpy(b)).numpy()).all()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int32])
def test_batches_with_a_ragged_last_panel(dtype, monkeypatch, cache):
    monkeypatch.setattr(repack.Walk, "collides", True)
    rows = steps(2 * 301, np.dtype(dtype).itemsize)
    a, b = (whole_numbers(2, 1, rows, n, dtype=dtype, seed=n) for n in (301, 290))
    graph = graph_of(lambda a, b: a.transpose(-1, -2) @ b, a, b)
    assert copies(graph) == 1
    expected = torch.from_numpy(a).double().mT @ torch.from_numpy(b).double()
    assert (run(graph, a, b) == expected.numpy()).all()


def test_any_number_of_steps():
    graph = snell.Graph()
    rows, width = graph.dim("rows", max=300), builder().hardware.private_cache // 512
    graph.output("y", graph.input("x0", (rows, width)).T @ graph.input("x1", (rows, 256)))
    assert copies(graph) == 1
    for count in (1, 17, 300):
        a, b = whole_numbers(count, width), whole_numbers(count, 256, seed=1)
        assert (run(graph, a, b) == a.T @ b).all()


@pytest.mark.parametrize(
    ("function", "width", "columns"),
    [
        (lambda a, b: a.T @ b, 500, 300),
        (lambda a, b: a.T @ b, 512, 8),
        (lambda a, b: a @ a.T, 512, 300),
        (lambda a, b: a[:64].T @ b[:64], 512, 300),
    ],
    ids=["no collisions", "little reuse", "short strides", "a small part"],
)
def test_an_operand_stays_in_place(function, width, columns):
    a, b = normal(steps(width), width), normal(steps(width), columns)
    assert copies(graph_of(function, a, b)) == 0
