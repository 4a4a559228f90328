import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from support.compiling import builder, calls, normal

import snell
from snell import nn
from snell.autograd import grad, vjp
from snell.autograd.rules import RULES
from snell.ir.graph import CONTROL

EXTREMES = np.float32([-3e38, -1e4, -104, -89, -20, 0, 20, 89, 104, 1e4, 3e38])


def both(function, x, device="reference"):
    ours = snell.jit(lambda x: grad(function(x).sum(), x), device=device)(x)
    return ours, torch.func.grad(lambda x: function(x).sum())(torch.tensor(x)).numpy()


def test_each_primitive_and_view_has_a_rule():
    assert set(RULES) == set(snell.Op) - {*CONTROL, snell.Op.RESULT}


def test_the_compiler_never_imports_it():
    code = "import numpy, snell, sys; snell.jit(abs)(numpy.ones(1)); print(*sys.modules)"
    assert b"snell.autograd" not in subprocess.check_output([sys.executable, "-c", code])


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sigmoid() + x.tanh(),
        lambda x: (x / 4).softmax(0) * x.sign() + (x / 4).log_softmax(0)[-1],
    ],
)
def test_saturated_functions_have_finite_gradients(function, device):
    np.testing.assert_allclose(*both(function, EXTREMES, device), atol=1e-6, equal_nan=False)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.amax(1),
        lambda x: x.amin(),
        lambda x: x.max(),
        lambda x: x.max(1).values,
        lambda x: x.maximum(x.flip(1)),
        lambda x: x.relu(),
        lambda x: x.abs(),
    ],
)
def test_ties_share_a_gradient_as_in_pytorch(function):
    np.testing.assert_allclose(*both(function, np.float32([[2, 0, 2], [0, 0, 0]])))


def test_a_clamp_passes_the_gradient_at_its_bounds():
    """As PyTorch 2.13 does. Later releases give zero there."""
    got, _ = both(lambda x: x.clamp(0, 2), np.float32([-1, 0, 1, 2, 3]))
    assert got.tolist() == [0, 1, 1, 1, 0]


def test_a_gradient_takes_the_form_of_its_inputs():
    def function(x, y):
        return grad((x * x).sum(), {"x": x, "y": y}), vjp([x * y, x], [y], [x, 1.0])

    x, y = normal(3), normal(3, seed=1)
    named, (listed,) = snell.jit(function, device="reference")(x, y)
    np.testing.assert_allclose([named["x"], named["y"], listed], [2 * x, 0 * y, x * x])


def test_a_third_derivative_and_one_for_a_value_in_between():
    def function(x):
        y = x * 2
        return grad(grad(grad(y.sin(), x), x), x), grad(y.sin(), y)

    got = snell.jit(function, device="reference")(np.array(0.3))
    np.testing.assert_allclose(got, [-8 * math.cos(0.6), math.cos(0.6)])


def test_sizes_stay_symbolic(device):
    graph, w = snell.Graph(), normal(8, 8, seed=1)
    x, weight = graph.input("x", (graph.dim("s", max=64), 8)), graph.weight("w", w)
    for name, value in grad((x @ weight)[1:].tanh().mean(), {"dx": x, "dw": weight}).items():
        graph.output(name, value)
    program = graph.compile(device=device)
    for x in (normal(2, 8), normal(37, 8)):
        theirs = torch.func.grad(lambda x, w: (x @ w)[1:].tanh().mean(), (0, 1))
        expected = theirs(torch.tensor(x), torch.tensor(w))
        for got, wanted in zip(program(x=x).values(), expected, strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-6)


def test_bad_arguments_are_named():
    graph = snell.Graph()
    x, count = graph.input("x", (3,)), graph.input("count", (3,), snell.i32)
    with pytest.raises(snell.ShapeError, match=r"a loss is a scalar.*\(3,\)"):
        grad(x, x)
    with pytest.raises(snell.DTypeError, match=r"only floats have gradients.*input.*i32"):
        grad((x * count).sum(), count)
    with pytest.raises(snell.DTypeError, match=r"only floats have gradients.*output"):
        grad(count.sum(), x)
    with pytest.raises(snell.GraphError, match="another graph"):
        grad(x.sum(), snell.Graph().input("x", (3,)))
    with pytest.raises(snell.DTypeError, match="not ndarray"):
        grad(x.sum(), np.ones(3))
    with pytest.raises(snell.ShapeError, match=r"cotangent of shape \(2,\)"):
        vjp(x, x, np.ones(2, np.float32))


def test_an_embeddings_gradient_costs_its_rows_and_one_pass_over_the_table():
    rows, width, used = 50_000, 64, 300
    graph = snell.Graph()
    table, tokens = graph.input("table", (rows, width)), graph.input("tokens", (used,), snell.i64)
    graph.output("grad", grad(nn.Embedding(table)(tokens).square().sum(), table))
    workload = builder().scheduler.workload
    steps = (max(workload(kernel).volume(x.free) for x in kernel.terms) for kernel in calls(graph))
    assert sum(steps) <= (rows + 4 * used) * width
    table, tokens = normal(rows, width), np.arange(used) % 100 * 7
    expected = np.zeros_like(table)
    np.add.at(expected, tokens, 2 * table[tokens])
    np.testing.assert_allclose(graph.compile()(table=table, tokens=tokens)["grad"], expected)
