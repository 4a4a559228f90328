"""Complex tensors against NumPy in complex128."""

import numpy as np
import pytest
from support.pairs import error, normal, run

import snell

Z, W = (normal(4, 4, dtype=np.complex64, seed=seed) * 2 for seed in (1, 2))
X = normal(4, 4, seed=3)
SAME = {  # in NumPy and in snell
    "sums": lambda z, w, x: z + w - x + (x - z) + (2 - w) - (x + 1j) + (3j - x),
    "products": lambda z, w, x: z * w * x + x * z * (1 - 2j) + 1j * x,
    "quotients": lambda z, w, x: z / w + z / x + x / w + 2j / z + x / 1j + 1j / x,
    "whole powers": lambda z, w, x: z**3 + w**-2 + z**0,
    "other powers": lambda z, w, x: z**0.5 + w**-0.5 + z**1.3 + (z / 4) ** (w / 4) + 2**z + 1j**x,
    "matmuls": lambda z, w, x: z @ w + x @ z + w @ x + z[0] @ w,
    "constants": lambda z, w, x: x * W + W @ x + z * X + X @ z + (Z - x),
    "views": lambda z, w, x: z.T.reshape(2, 8)[1:, ::2] + w.diagonal() + w[[2, 0, 1, 1], 1],
    "reductions": lambda z, w, x: z.sum(0) + w.mean() + z.cumsum(1),
    "parts": lambda z, w, x: z.real * w.imag + abs(z) + z.conj().imag + x.real,
    "equality": lambda z, w, x: z * (z == z.T) + w * (w != w.T) + (x == x * (1 + 0j)) * z,
}


@pytest.mark.parametrize("name", SAME)
def test_operators(name):
    got = run(SAME[name], Z, W, X)
    assert got.real.dtype == np.float32
    assert error(got, SAME[name](Z.astype(complex), W.astype(complex), X.astype(float))) < 1e-6


@pytest.mark.parametrize(
    "name", ["exp", "log", "log2", "sqrt", "sin", "cos", "tan", "tanh", "cosh"]
)
def test_functions(name):
    z = np.concatenate([Z.ravel(), [-4, 4, 3j, -3j, -1 - 1e-9j, 1e-9 + 1j]]).astype(np.complex64)
    got = run(lambda z: getattr(z, name)(), z)
    np.testing.assert_allclose(got, getattr(np, name)(z.astype(complex)), rtol=2e-6)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda z, x: snell.polar(x, z.real), lambda z, x: x * np.exp(1j * z.real)),
        (lambda z, x: snell.complex(x, z.imag[0]), lambda z, x: x + 1j * z.imag[0]),
        (lambda z, x: z.angle() + snell.angle(x), lambda z, x: np.angle(z) + np.angle(x)),
        (lambda z, x: z.sigmoid() + z.sgn(), lambda z, x: 1 / (1 + np.exp(-z)) + z / abs(z)),
        (lambda z, x: snell.cat([z, x, W], 1), lambda z, x: np.concatenate([z, x, W], 1)),
        (lambda z, x: snell.stack([x, z.mH]), lambda z, x: np.stack([x, z.conj().T])),
        (lambda z, x: snell.where(x > 0, z, 1j), lambda z, x: np.where(x > 0, z, 1j)),
        (lambda z, x: snell.einsum("ij,jk,kl", z, x, z), lambda z, x: z @ x @ z),
        (lambda z, x: z.pad((1, 1), value=2j)[0], lambda z, x: np.array([2j, *z[0], 2j])),
    ],
)
def test_pytorchs_names(ours, theirs):
    assert error(run(ours, Z, X), theirs(Z.astype(complex), X.astype(float))) < 1e-6


def test_nothing_overflows_on_the_way():
    z = np.array([3e30 + 4e30j, 3e-30 - 4e-30j], np.complex64)
    np.testing.assert_allclose(run(abs, z), [5e30, 5e-30], rtol=1e-6)
    np.testing.assert_allclose(run(lambda z: z / z.conj(), z), [-0.28 + 0.96j, -0.28 - 0.96j], 1e-6)
    far = np.array([200, -200 + 1j, 0], np.complex64)
    np.testing.assert_allclose(run(lambda z: z.tanh() + z.sigmoid(), far), [2, -1, 0.5], atol=1e-6)
    assert run(lambda z: z.exp(), far)[0] == np.inf
    assert run(lambda z: z.sqrt() + z.sgn() + z**1.5, far)[2] == 0


def test_promotion():
    z, x = snell.complex(snell.ones(2), 0), snell.ones(2, dtype=snell.f64)
    assert (z * 1j).dtype == (snell.arange(2) * 1j).dtype == (z * x[0]).dtype == snell.complex64
    assert (z + x).dtype == (x * 1j).dtype == z.to(snell.complex128).dtype == snell.complex128
    assert z.abs().dtype == z.to(snell.f32).dtype == snell.f32


def test_a_part_has_its_gradient_however_the_whole_is_read():
    def slopes(z):
        loss = (snell.view_as_real(z) * np.array([2, 3], np.float32)).sum() + abs(z).sum()
        return snell.complex(*snell.autograd.grad(loss, [z.real, z.imag]))

    z = np.array([3 + 4j, 0], np.complex64)
    np.testing.assert_allclose(run(slopes, z), [2.6 + 3.8j, 2 + 3j], rtol=1e-6)


def test_interleaved_parts_on_each_device(device):
    z, w = normal(3, 37, dtype=np.complex64), normal(37, dtype=np.complex64, seed=1)
    assert error(run(lambda z, w: z * w, z, w, device=device), z.astype(complex) * w) < 1e-7


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x: snell.view_as_complex(x), snell.ShapeError, "doesn't end in 2"),
        (lambda x: snell.view_as_complex(x[:, :2].long()), snell.DTypeError, "not i64"),
        (lambda x: snell.view_as_real(x), snell.DTypeError, "takes a complex tensor"),
        (lambda x: snell.imag(x), snell.DTypeError, "takes a complex tensor"),
        (lambda x: x.maximum(x * 1j), snell.DTypeError, "not ComplexTensor"),
        (lambda x: snell.complex(x, x.T), snell.ShapeError, "don't broadcast"),
    ],
)
def test_bad_arguments_name_the_line(call, kind, message):
    with pytest.raises(kind, match=rf"(?s){message}.*test_complex.py"):
        call(snell.ones(3, 4))


def test_a_gradient_for_a_complex_tensor_is_complex():
    slope = snell.jit(
        lambda z, x: snell.autograd.grad(abs(z * x).square().sum(), [z, x]), device="reference"
    )
    for got, expected in zip(slope(Z, X), (2 * Z * X**2, 2 * abs(Z) ** 2 * X), strict=True):
        assert error(got, expected) < 1e-6


@pytest.mark.parametrize("z", [Z, Z.T[::2], Z[:0], Z[0, 0], Z.astype(complex)])
def test_jit_takes_and_gives_complex_arrays(z):
    f = snell.jit(lambda z: {"turned": z * 1j, "size": abs(z)}, device="reference")
    for _ in range(2):
        np.testing.assert_array_equal(f(z)["turned"], z * 1j, strict=True)
        np.testing.assert_allclose(f(z=z)["size"], abs(z), rtol=1e-6)


def test_a_captured_complex_array_is_read_at_each_call():
    turns = W.copy()
    inner = snell.jit(lambda z: z.conj())
    f = snell.jit(lambda x: inner(x * turns[1:2]), device="reference")
    for _ in range(2):
        turns *= 1j
        np.testing.assert_array_equal(f(X), (X * turns[1:2]).conj())
