"""`snell.fft` against NumPy in f64."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.devices import CUDA, on_webgpu
from support.pairs import error, graph_of, normal, run

import snell
from snell import fft
from snell.fft import transform

F32_ERROR = 3e-7  # PyTorch's own reaches 2e-7 at these lengths
TAKES_REAL = "rfft", "ihfft"


def expected(name, x, *args):
    """NumPy has the Hermitian transforms in one dim only."""
    x = x.astype(np.promote_types(x.dtype, np.float64))
    if name not in ("hfftn", "ihfftn"):
        return getattr(np.fft, name)(x, *args)
    sizes, dims, norm = args
    norm = {"forward": "backward", "ortho": "ortho"}.get(norm, "forward")
    if name == "hfftn":
        return np.fft.irfftn(x.conj(), sizes, dims, norm)
    return np.fft.rfftn(x, sizes, dims, norm).conj()


@pytest.mark.parametrize("length", [1, 2, 7, 16, 30, 64, 97, 211, 400, 422, 1000, 1009, 8192])
@pytest.mark.parametrize("name", ["fft", "rfft", "irfft"])
def test_any_length_is_as_accurate_as_pytorch(name, length):
    x = normal(2, length, dtype=np.float32 if name in TAKES_REAL else np.complex64)
    got = run(lambda x: getattr(fft, name)(x, length), x)
    assert got.real.dtype == np.float32
    assert error(got, expected(name, x, length)) < F32_ERROR


@settings(max_examples=60)
@given(data=st.data())
def test_any_dims_sizes_and_norm(data):
    name = data.draw(st.sampled_from(["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]))
    shape = data.draw(st.lists(st.integers(1, 18), min_size=1, max_size=3))
    dims = data.draw(st.lists(st.sampled_from(range(-len(shape), 0)), min_size=1, unique=True))
    sizes = [data.draw(st.integers(1, 20)) for _ in dims]
    norm = data.draw(st.sampled_from([None, "backward", "ortho", "forward"]))
    is_real = name in TAKES_REAL or data.draw(st.booleans())
    x = normal(*shape, dtype=np.float64 if is_real else np.complex128)
    got = run(lambda x: getattr(fft, f"{name}n")(x, sizes, dims, norm), x)
    assert error(got, expected(f"{name}n", x, sizes, dims, norm)) < 1e-14


@pytest.mark.parametrize("name", ["fft2", "ifft2", "rfft2", "irfft2", "fftn", "irfft", "hfft"])
def test_the_defaults_are_numpys(name):
    x = normal(3, 6, 9)
    assert error(run(getattr(fft, name), x), expected(name, x)) < F32_ERROR


@pytest.mark.parametrize("dim", [0, 1])
def test_long_twiddles_come_from_two_tables(monkeypatch, dim):
    monkeypatch.setattr(transform, "LARGEST_TABLE", 64)
    x = np.moveaxis(normal(960, 8, dtype=np.complex64), 0, dim)
    assert error(run(lambda x: fft.fft(x, dim=dim), x), expected("fft", x, None, dim)) < F32_ERROR


@pytest.mark.parametrize("length", [1 << 16, 3**10, 65537])
def test_the_work_is_n_log_n_and_the_tables_are_linear(length):
    graph, _ = graph_of(fft.fft, np.zeros(length, np.complex64))
    nodes = graph._function().nodes
    sizes = {op: sum(x.bits // 32 for x in nodes if x.op is op) for op in snell.Op}
    assert sizes[snell.Op.MUL] < 70 * length * math.log2(length)
    assert sizes[snell.Op.WEIGHT] < 60 * length


@pytest.mark.parametrize("length", [8, 400, 422])
def test_a_frequency_that_is_its_own_conjugate_is_exactly_real(length):
    imag = run(fft.rfft, normal(4, length)).imag[:, [0, -1]]
    assert not imag.any() and not np.signbit(imag).any()


def test_a_nan_stays_in_its_own_row():
    x = normal(3, 48)
    x[1, 5] = np.nan
    assert np.isnan(run(fft.rfft, x)).all(1).tolist() == [False, True, False]


def test_a_batch_may_be_symbolic_and_a_signal_too_if_the_length_is_given():
    graph = snell.Graph()
    x = graph.input("x", (graph.dim("b", min=0, max=9), graph.dim("t", max=50)))
    graph.output("y", fft.irfft(fft.rfft(x, 40), 40))
    program = graph.compile(device="reference")
    for shape in (0, 7), (1, 40), (9, 50), (3, 1):
        signal = normal(*shape)
        padded = np.pad(signal, [(0, 0), (0, 40)])[:, :40]
        np.testing.assert_allclose(program(x=signal)["y"], padded, atol=1e-6)
    with pytest.raises(snell.ShapeError, match="length is fixed"):
        fft.rfft(x)


def test_the_gradient_follows_from_parsevals_theorem():
    def slope(x):
        return snell.autograd.grad(fft.fft(x, norm="ortho").abs().square().sum(), x)

    x = normal(2, 96)
    assert error(run(slope, x), 2 * x) < 1e-6


@pytest.mark.parametrize("n", [5, 8])
def test_frequencies_and_shifts(n):
    x = normal(n, 3)
    for name in ("fftfreq", "rfftfreq"):
        assert (
            error(run(lambda _, f=name: getattr(fft, f)(n, 0.1), x), getattr(np.fft, name)(n, 0.1))
            < 1e-7
        )
    for name in ("fftshift", "ifftshift"):
        np.testing.assert_array_equal(run(getattr(fft, name), x), getattr(np.fft, name)(x))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x: fft.fft(x, 0), snell.ShapeError, "at least 1, not 0"),
        (lambda x: fft.irfft(x[:, :1]), snell.ShapeError, "at least 1, not 0"),
        (lambda x: fft.fft(x, dim=2), snell.ShapeError, "out of range"),
        (lambda x: fft.fft(x.sum()), snell.ShapeError, "a scalar"),
        (lambda x: fft.fftn(x, dim=[0, 0]), snell.ShapeError, "twice"),
        (lambda x: fft.fftn(x, [4], [0, 1]), snell.ShapeError, "don't match"),
        (lambda x: fft.fft(x, norm="unit"), snell.ArgumentError, "'ortho'"),
        (lambda x: fft.rfft(x * 1j), snell.DTypeError, "takes a real tensor"),
    ],
)
def test_bad_arguments_name_the_line(call, kind, message):
    with pytest.raises(kind, match=rf"(?s){message}.*test_transforms.py"):
        call(snell.ones(3, 4))


@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param(CUDA, marks=[pytest.mark.cuda, pytest.mark.slow]), on_webgpu("webgpu")],
)
def test_a_convolution_by_transforms_on_each_device(device):
    def convolved(x, w):
        return fft.irfft(fft.rfft(x, 128) * fft.rfft(w, 128))[:, :100]

    x, w = normal(9, 100), normal(20, seed=1)
    exact = np.stack([np.convolve(row.astype(float), w)[:100] for row in x])
    assert error(run(convolved, x, w, device=device), exact) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape"),
    [("rfft", (64, 4096)), ("fft2", (3, 40, 48)), ("irfft2", (2, 24, 17)), ("ifft", (5, 211))],
)
def test_compiled_transforms(name, shape):
    x = normal(*shape, dtype=np.float32 if name in TAKES_REAL else np.complex64)
    assert error(run(getattr(fft, name), x, device="cpu"), expected(name, x)) < F32_ERROR
