"""`snell.linalg` against PyTorch in f64."""

import numpy as np
import pytest
import torch
from support.devices import CUDA, on_webgpu
from support.pairs import error, graph_of, normal, run
from torch import linalg as lapack

import snell
from snell import linalg


def one(function, place=None, **options):
    """A result of the function of this name, in either library."""

    def call(library, *args):
        result = getattr(library, function)(*args, **options)
        return result if place is None else result[place]

    return call


SQUARE, TALL, WIDE = (normal(*x, dtype=np.float64) for x in ((2, 5, 5), (2, 6, 3), (3, 4)))
SIDES = normal(3, 1, 5, 2, dtype=np.float64, seed=1)
DEFICIENT = TALL @ TALL.swapaxes(1, 2)
POSITIVE = SQUARE @ SQUARE.swapaxes(1, 2) + np.eye(5)
SMOOTH = {  # those that have gradients
    "cholesky": (one("cholesky"), POSITIVE),
    "upper cholesky": (one("cholesky", upper=True), POSITIVE),
    "lower solve": (one("solve_triangular", upper=False), SQUARE, SIDES),
    "unit solve from the right": (
        one("solve_triangular", upper=True, left=False, unitriangular=True),
        SQUARE,
        SIDES.swapaxes(2, 3),
    ),
    "solve": (one("solve"), SQUARE, SIDES),
    "solve for vectors": (one("solve"), SQUARE, SQUARE[:, 0] + 1),
    "solve from the right": (one("solve", left=False), SQUARE, SIDES.swapaxes(2, 3)),
    "inv": (one("inv"), SQUARE),
    "det": (one("det"), SQUARE),
    "logabsdet": (one("slogdet", 1), SQUARE),
    "tall L": (one("lu", 1), TALL),
    "wide U": (one("lu", 2), WIDE),
    "Q": (one("qr", 0), TALL),
    "R": (one("qr", 1), WIDE),
    "matrix_exp": (one("matrix_exp"), SQUARE * np.array([0.1, 3])[:, None, None]),
    "matrix_power": (one("matrix_power", n=-3), SQUARE),
}
OTHERS = {
    "sign": (one("slogdet", 0), SQUARE),
    "P": (one("lu", 0), TALL),
    "pivots": (one("lu_factor", 1), SQUARE),
    "singular U": (one("lu", 2), np.arange(3.0) * np.ones((3, 1))),
    "complete Q": (one("qr", 0, mode="complete"), TALL),
    "R of a triangle": (one("qr", 1), np.triu(SQUARE) * 1e200),
    "eigvalsh": (one("eigvalsh", UPLO="U"), SQUARE),
    "svdvals": (one("svdvals"), TALL * 1e-200),
    "pinv": (one("pinv"), WIDE),
    "deficient pinv": (one("pinv", hermitian=True), DEFICIENT),
    "truncated pinv": (one("pinv", rtol=0.5), TALL),
}
CASES = SMOOTH | OTHERS


def agree(name, device="reference", dtype=np.float64, tolerance=1e-12):
    call, *arrays = CASES[name]
    got = run(lambda *x: call(linalg, *x), *(x.astype(dtype) for x in arrays), device=device)
    expected = call(lapack, *map(torch.tensor, arrays)).numpy()
    scale = abs(expected).max()
    assert error(got / scale, expected / scale) < tolerance


@pytest.mark.parametrize("name", CASES)
def test_values(name):
    agree(name)


@pytest.mark.parametrize("name", SMOOTH)
def test_gradients(name):
    call, *arrays = SMOOTH[name]
    leaves = [torch.tensor(x, requires_grad=True) for x in arrays]
    expected = torch.autograd.grad(call(lapack, *leaves).sin().sum(), leaves)

    def slopes(*x):
        found = snell.autograd.grad(call(linalg, *x).sin().sum(), list(x))
        return snell.cat([y.flatten() for y in found])

    assert error(run(slopes, *arrays), torch.cat([x.flatten() for x in expected]).numpy()) < 1e-9


@pytest.mark.parametrize("a", [TALL, WIDE, DEFICIENT, np.zeros((3, 3))])
def test_singular_vectors_are_orthonormal_and_give_the_matrix_back(a):
    u, values, vh = (run(lambda x, n=n: linalg.svd(x)[n], a) for n in range(3))
    count = values.shape[-1]
    np.testing.assert_allclose(
        u[..., :count] * values[..., None, :] @ vh[..., :count, :], a, atol=1e-13
    )
    for x in u, vh:
        np.testing.assert_allclose(x @ x.swapaxes(-1, -2) - np.eye(x.shape[-1]), 0, atol=1e-14)


@pytest.mark.parametrize("a", [DEFICIENT, np.array([[0.0, 1], [1, 0]]), np.zeros((3, 3))])
def test_eigenvectors_give_the_matrix_back(a):
    values, vectors = (run(lambda x, n=n: linalg.eigh(x)[n], a) for n in range(2))
    np.testing.assert_allclose(
        vectors * values[..., None, :] @ vectors.swapaxes(-1, -2), a, atol=1e-13
    )


@pytest.mark.parametrize("name", ["cholesky", "inv", "det", "matrix_exp", "svdvals", "pinv"])
@pytest.mark.parametrize("shape", [(0, 0), (0, 2, 2), (1, 1)])
def test_the_smallest_shapes(name, shape):
    a = np.full(shape, 2.0)
    expected = getattr(lapack, name)(torch.tensor(a))
    np.testing.assert_allclose(run(getattr(linalg, name), a), expected, strict=True)


def test_the_graph_has_one_size_for_any_matrix():
    small, large = (graph_of(linalg.inv, np.zeros((n, n)))[0] for n in (4, 400))
    assert len(str(small).splitlines()) == len(str(large).splitlines())


def test_a_size_may_be_symbolic():
    graph = snell.Graph()
    n = graph.dim("n", max=8)
    graph.output("y", linalg.inv(graph.input("a", (graph.dim("b", max=2), n, n), snell.f64)))
    program = graph.compile(device="reference")
    for a in SQUARE, SQUARE[:1, :1, :1], SQUARE[:, :3, :3]:
        assert error(program(a=a)["y"], np.linalg.inv(a)) < 1e-13


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (linalg.cholesky, "not positive-definite"),
        (linalg.inv, "inv: the matrix is singular"),
        (lambda a: linalg.solve(a, a), "solve: the matrix is singular"),
        (lambda a: linalg.svdvals(a * np.nan), "has a NaN"),
        (lambda a: linalg.lu_solve(a, a[0].int() * 3, a), "a pivot is a row's number"),
    ],
)
def test_what_pytorch_refuses_raises(call, message):
    with pytest.raises(snell.CheckError, match=message):
        run(call, np.ones((2, 2)))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (linalg.det, snell.ShapeError, "square"),
        (lambda a: linalg.qr(a[0]), snell.ShapeError, "a matrix or a batch"),
        (lambda a: linalg.qr(a.int()), snell.DTypeError, "f32 or f64, not i32"),
        (lambda a: linalg.qr(a * 1j), snell.DTypeError, "not complex64"),
        (lambda a: linalg.qr(a, "full"), snell.ArgumentError, "'reduced'"),
        (lambda a: linalg.solve(a @ a.T, a.T), snell.ShapeError, "can't have a right side"),
    ],
)
def test_bad_arguments_name_the_line(call, kind, message):
    with pytest.raises(kind, match=rf"(?s){message}.*test_factorisations.py"):
        call(snell.ones(3, 4))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cholesky", "solve", "Q", "matrix_exp", "eigvalsh", "pinv"])
def test_compiled_for_the_cpu(name):
    agree(name, "cpu", np.float32, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "device", [pytest.param(CUDA, marks=pytest.mark.cuda), on_webgpu("webgpu")]
)
def test_compiled_for_a_gpu(device):
    agree("solve", device, np.float32, 1e-5)
