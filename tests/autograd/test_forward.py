"""Forward mode agrees with PyTorch's, and is the transpose of snell's reverse mode."""

import numpy as np
import pytest
import support.cases.functions
import support.cases.layers  # noqa: F401
import torch
from support.cases.ops import CASES
from support.compiling import calls, normal

import snell
from snell.autograd import grad, jacobian, jvp, vjp
from snell.tensor.traces import flatten

QUICK = ["scatter", "stacked reshapes"]
WIDE = [name for name in CASES if name != "narrow floats round"]  # each mode rounds its own values


def _run(function, *args, device="reference"):
    return snell.jit(function, device=device)(*args)


def _doubles(*shapes):
    return [torch.from_numpy(normal(*x, seed=n, dtype=np.float64)) for n, x in enumerate(shapes)]


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in WIDE]
)
def test_a_tangent_is_the_transpose_of_a_gradient(name):
    """The gradients of these cases are held to PyTorch's, and u . Jv is the same as v . J'u."""
    given = [np.asarray(x) for x in CASES[name].arguments]
    floats = [n for n, x in enumerate(given) if x.dtype in (np.float32, np.float64)]

    def products(*xs):
        inputs = [xs[n] for n in floats]
        v = [snell.rand(x.shape, seed=n, dtype=x.dtype) for n, x in enumerate(inputs)]
        outputs = [x for x in flatten(CASES[name].function(snell, *xs))[1] if x.dtype.bits >= 32]
        found = []
        for output in (x for x in outputs if x.dtype.is_float):
            u = snell.rand(output.shape, seed=9, dtype=output.dtype)
            backward = [a.double() * b for a, b in zip(vjp(output, inputs, u), v, strict=True)]
            found.append([jvp(output, inputs, v).double() * u, *backward])
        return found

    for forward, *backward in _run(products, *given) if floats else ():
        with np.errstate(all="ignore"):
            scale = sum(abs(x).sum() for x in (forward, *backward))
            difference = forward.sum() - sum(x.sum() for x in backward)
        assert abs(difference) <= 1e-4 * scale or not scale < 1e30


def _layer(x, p):
    hidden = (x @ p["w"]).tanh().cumsum(0)[::2].softmax(-1) * p["b"].sigmoid()
    return {"y": hidden.unfold(1, 2, 1).amax(-1) + x.detach().sum(), "z": (x * 2).float()}


@pytest.mark.slow
def test_a_function_is_taken_as_in_pytorch(device):
    x, w, b, dx, dw, db = (x.float() for x in _doubles(*[(5, 3), (3, 4), (4,)] * 2))
    primals, tangents = (x, {"w": w, "b": b}), (dx, {"w": dw, "b": db})
    got = _run(lambda *xs: jvp(_layer, *xs), primals, tangents, device=device)
    expected = torch.autograd.functional.jvp(
        lambda x, w, b: tuple(_layer(x, {"w": w, "b": b}).values()), (x, w, b), (dx, dw, db)
    )
    torch.testing.assert_close(got, [dict(zip("yz", x, strict=True)) for x in expected])


def test_what_a_function_captures_is_constant():
    def function(x):
        return jvp(lambda y: (x * y, x + 1), (x,), (1.0,), has_aux=True)

    assert _run(function, np.float32([3])) == (9, 3, 4)


def test_what_a_where_leaves_out_has_no_slope():
    def slopes(x):
        outputs = [snell.where(x > 0, x.sqrt(), 0), snell.where(x > 0, x, 0).sqrt(), x.sigmoid()]
        return jvp(outputs, x, 1.0)

    got = _run(slopes, np.float32([-1e9, 0, 4e8]))
    np.testing.assert_allclose(got, [[0, 0, 2.5e-5], [0, 0, 2.5e-5], [0, 0.25, 0]])


@pytest.mark.parametrize("forward", [False, True])
def test_jacobians_hessians_and_their_products(forward):
    def function(x):
        return (x @ x.T).sin()[0] * x.tanh().sum()

    def derivatives(x, v):
        slope = grad(function(x).sum(), x)
        return [
            *(jacobian(y, x, forward=forward) for y in (function(x), slope)),
            jvp(slope, x, v),
            grad(jvp(function(x), x, v).sum(), x),
        ]

    x, v = _doubles((2, 3), (2, 3))
    hessian = torch.autograd.functional.hessian(lambda x: function(x).sum(), x)
    product = (hessian * v).sum((2, 3))
    expected = [torch.autograd.functional.jacobian(function, x), hessian, product, product]
    torch.testing.assert_close(_run(derivatives, x, v), expected)


def test_the_tangent_of_a_product_stores_no_products():
    graph = snell.Graph()
    a, b, da, db = (graph.input(name, (64, 64)) for name in ("a", "b", "da", "db"))
    graph.output("y", jvp(a @ b, [a, b], [da, db]))
    assert all(len(x.shape) == 2 for kernel in calls(graph) for x in kernel.writes)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: jvp(x, x, x.T), snell.ShapeError, "tangent of shape"),
        (lambda x: jvp(x, [x, x], [x]), snell.GraphError, "as many tangents"),
        (lambda x: jvp(x, x.long(), 1), snell.DTypeError, "only floats"),
        (lambda x: jvp(abs, x, x), snell.GraphError, "a tuple"),
    ],
)
def test_mistakes_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call(snell.Graph().input("x", (2, 3)))
