"""`vmap` gives what a loop over the batch gives, and takes the arguments of `torch.vmap`."""

import numpy as np
import pytest
import support.cases.functions
import support.cases.layers  # noqa: F401
import torch
from support.cases.ops import CASES
from support.compiling import calls, normal

import snell
from snell.autograd import grad
from snell.runtime import arrays
from snell.tensor.traces import flatten

QUICK = ["scatter", "stacked reshapes"]


def _run(function, *args, device="reference"):
    return snell.jit(function, device=device)(*args)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in CASES]
)
def test_each_operation_is_batched(name):
    case = CASES[name]
    first = [arrays.like(np.array(x), torch.empty(0)) for x in case.arguments]
    if not first:
        pytest.skip("it has no argument to map over")
    second = [x.roll(1) if x.is_floating_point() else x for x in first]
    for mapped in dict.fromkeys([len(first), 1]):
        members = first, [*second[:mapped], *first[mapped:]]
        batch = [torch.stack(pair, -1) for pair in zip(*members, strict=True)]
        in_dims = [-1] * mapped + [None] * (len(first) - mapped)
        function = snell.vmap(lambda *xs: flatten(case.function(snell, *xs))[1], in_dims)
        got = _run(function, *batch[:mapped], *first[mapped:])
        for n, member in enumerate(members):
            alone = _run(lambda *xs: flatten(case.function(snell, *xs))[1], *member)
            torch.testing.assert_close([x[n] for x in got], alone, equal_nan=True)


def test_trees_dims_and_nesting_are_pytorchs():
    def function(lib):
        def inner(pair, scale):
            return {"dot": (pair["a"] * pair["b"][0]).sum() * scale, "same": pair["b"][0]}

        rows = lib.vmap(inner, ({"a": 1, "b": [None]}, None), {"dot": 0, "same": 0})
        return lib.vmap(lambda a, b: rows({"a": a, "b": [b]}, 2.0), (None, 0), 1)

    a, b = torch.randn(5, 3), torch.randn(4, 5)
    torch.testing.assert_close(_run(function(snell), a, b), function(torch)(a, b))


def _loss(w, x):
    hidden = (x @ w).tanh() + (x @ w).sigmoid() * x.detach().sum()
    return (hidden.softmax(-1).max(-1)[0] + hidden.abs().maximum(x[:2]).sum()).sum()


@pytest.mark.slow
def test_per_example_gradients(device):
    w, x = torch.randn(3, 2), torch.randn(6, 3)
    each = snell.vmap(lambda w, x: grad(_loss(w, x), [w, x]), (None, 0))
    expected = torch.vmap(torch.func.grad(_loss, (0, 1)), (None, 0))(w, x)
    torch.testing.assert_close(_run(each, w, x, device=device), expected)


@pytest.mark.slow
def test_first_and_second_gradients_of_a_batched_function():
    def gradients(lib, derive, w, x):
        first = derive(lib.vmap(_loss, (None, 0))(w, x).sum(), [w, x])
        return [*first, *derive(first[0].square().sum(), [w, x])]

    w, x = (torch.randn(shape, dtype=torch.float64) for shape in ((3, 2), (6, 3)))
    got = _run(lambda w, x: gradients(snell, grad, w, x), w, x)
    leaves = w.requires_grad_(), x.requires_grad_()
    expected = gradients(torch, lambda *xs: torch.autograd.grad(*xs, create_graph=True), *leaves)
    torch.testing.assert_close(got, expected)


def test_a_batch_of_any_size_is_one_contraction():
    graph, weight = snell.Graph(), normal(8, 5)
    x, w = graph.input("x", (graph.dim("n", min=0, max=99), 8)), graph.weight("w", weight)
    graph.output("y", snell.vmap(lambda row: row @ w)(x))
    assert len(calls(graph)) == 1
    program = graph.compile(device="reference")
    for rows in (normal(0, 8), normal(1, 8), normal(37, 8)):
        np.testing.assert_allclose(program(x=rows)["y"], rows @ weight, atol=1e-5)


@pytest.mark.slow
def test_checks_and_guards_hold_for_each_member():
    graph = snell.Graph()

    def member(row):
        graph.require(row > 0, "not positive")
        return row.narrow(0, 2, 1)

    graph.output("y", snell.vmap(member)(graph.input("x", (2, graph.dim("n", max=9)))))
    program, x = graph.compile(), np.ones((2, 3), np.float32)
    assert program(x=x)["y"].tolist() == [[1], [1]]
    with pytest.raises(snell.ShapeError, match="out of range"):
        program(x=x[:, :2])
    x[1, 0] = 0
    with pytest.raises(snell.CheckError, match="not positive"):
        program(x=x)


def test_jit_sees_what_a_mapped_function_captures():
    held = {"scale": np.float32([2]), "shift": 1}
    function = snell.jit(
        snell.vmap(lambda x: x * held["scale"] + held["shift"]), device="reference"
    )
    assert function(np.ones((1, 1), np.float32)).item() == 3
    held.update(scale=np.float32([5]), shift=2)
    assert function(np.ones((1, 1), np.float32)).item() == 7


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: snell.vmap(snell.Tensor.add)(x, x.T), snell.ShapeError, "got 2 and 3"),
        (lambda x: snell.vmap(abs, 2)(x), snell.ShapeError, "dim 2 is out of range"),
        (lambda x: snell.vmap(abs, (0, 0))(x), snell.ArgumentError, "doesn't fit"),
        (lambda x: snell.vmap(abs, None)(x), snell.ArgumentError, "at least one"),
        (lambda x: snell.vmap(snell.Tensor.add)(x, 1), snell.ArgumentError, "not int"),
        (lambda x: snell.vmap(abs, 0, None)(x), snell.ArgumentError, "differs across"),
        (
            lambda x: snell.vmap(lambda r: x.graph.output("y", r) or r)(x),
            snell.GraphError,
            "one member",
        ),
    ],
)
def test_mistakes_name_the_users_line(call, error, words):
    with pytest.raises(error, match=f"(?s){words}.*test_vmap.py"):
        call(snell.Graph().input("x", (2, 3)))
