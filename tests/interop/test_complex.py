"""Complex numbers and FFTs through `torch.compile` and `from_torch`, with no fallback."""

import numpy as np
import pytest
import torch
from support.compiled_torch import compiled
from torch.testing import assert_close

import snell


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def rotary(x, turns):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns[:, None]).flatten(3).type_as(x)


def convolution(x, w):
    n = 2 * x.shape[-1]
    return torch.fft.irfft(torch.fft.rfft(x, n) * torch.fft.rfft(w, n), n)[..., : n // 2]


def spectrogram(x, window):
    return torch.stft(x, 16, 4, window=window, return_complex=True).abs().square().log1p()


def spectral_layer(x, w):
    return torch.fft.ifft2(torch.einsum("bxy,yz->bxz", torch.fft.fft2(x), w.conj()), norm="ortho")


@pytest.mark.parametrize(
    ("f", "make"),
    [
        (rotary, lambda: [torch.randn(2, 5, 3, 8), torch.randn(5, 4, dtype=torch.cfloat)]),
        (convolution, lambda: [torch.randn(2, 3, 20), torch.randn(3, 20)]),
        pytest.param(
            spectrogram, lambda: [torch.randn(2, 60), torch.hann_window(16)], marks=pytest.mark.slow
        ),
        pytest.param(
            spectral_layer,
            lambda: [torch.randn(2, 6, 5), torch.randn(5, 5, dtype=torch.cfloat)],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_both_passes_compile(f, make):
    given = [x.requires_grad_() for x in make()]
    got, expected = compiled(f)(*given), f(*given)
    cotangent = torch.randn_like(expected)
    assert_close(got, expected, rtol=1e-4, atol=1e-4, check_stride=True)
    slopes = [torch.autograd.grad(y, given, cotangent) for y in (got, expected)]
    assert_close(*slopes, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_arguments_may_be_conjugated_strided_or_empty():
    def f(z):
        return z * 2j, z.conj(), z.imag + 1

    z = torch.randn(4, 6, dtype=torch.cdouble)
    for x in z.conj(), z.T[::2], z[:0], z[0, 0]:
        got = compiled(f)(x)
        assert_close(got, f(x), check_stride=True)
        assert [y.is_conj() for y in got] == [y.is_conj() for y in f(x)]


@pytest.mark.slow
def test_an_argument_is_written_through_its_parts():
    def f(z):
        z.real.mul_(2)
        return z.add_(1j).abs()

    z = torch.randn(5, dtype=torch.cfloat)
    twin = z.clone()
    assert_close((compiled(f)(z), z), (f(twin), twin))


@pytest.mark.slow
def test_a_dynamic_length_becomes_a_constant_of_each_program():
    f = compiled(lambda x: torch.fft.rfft(x).abs(), dynamic=True)
    for x in torch.randn(3, 10), torch.randn(4, 10), torch.randn(4, 15):
        assert_close(f(x), torch.fft.rfft(x).abs())


def test_an_operator_with_no_complex_row_is_refused():
    with pytest.raises(Exception, match=r"can't compile aten.asin: .* for complex numbers"):
        compiled(lambda z: z.asin())(torch.ones(3, dtype=torch.cfloat))


class Filter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gains = torch.nn.Parameter(torch.randn(6, dtype=torch.cfloat))
        self.register_buffer("total", torch.zeros(6, dtype=torch.cfloat))

    def forward(self, z):
        y = torch.fft.fft(z) * self.gains
        self.total += y.sum(0)
        return y + self.total


def test_an_exported_graph_holds_complex_values_as_pairs():
    model, rows = Filter(), torch.export.Dim("rows", max=8)
    example = torch.randn(3, 6, dtype=torch.cfloat)
    program = snell.from_torch(model, example, dynamic_shapes=({0: rows},)).compile(
        device="reference"
    )
    for z in example, example[:1]:
        got = program(z=torch.view_as_real(z).numpy())["output"]
        np.testing.assert_allclose(got, torch.view_as_real(model(z).detach()), atol=1e-5)


@pytest.mark.slow
def test_a_function_written_for_pytorch_runs_under_jit():
    turns = torch.randn(5, 4, dtype=torch.cfloat)

    def f(x, z):
        heads = rotary(x, turns)
        y = turns * torch.fft.fft(z.conj()) + torch.polar(x[0, :, 0, :4], z.real)
        return heads, y, torch.linalg.inv(x[0, :3, :, 0])

    x, z = torch.randn(2, 5, 3, 8), torch.randn(4, dtype=torch.cfloat)
    assert_close(
        snell.jit(f, device="reference")(x, z.conj()), f(x, z.conj()), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("backend", [None, pytest.param("aot_eager", marks=pytest.mark.slow)])
def test_pytorch_differentiates_a_jitted_function_of_complex_tensors(backend):
    block = snell.jit(lambda z: snell.fft.ifft(z.exp()) * z, device="reference")
    call = torch.compile(lambda z: block(z), backend=backend, fullgraph=True) if backend else block
    z, cotangent = torch.randn(2, 3, 4, dtype=torch.cfloat)
    got, expected = call(z.requires_grad_()), torch.fft.ifft(z.exp()) * z
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(y, z, cotangent) for y in (got, expected)))


@pytest.mark.slow
def test_jax_differentiates_one_too():
    jax = pytest.importorskip("jax")
    block, z = snell.jit(lambda z: z * z * 1j), jax.numpy.array([1 + 2j, 3 - 1j])
    slopes = (jax.grad(lambda z, f=f: f(z).real.sum())(z) for f in (block, lambda z: z * z * 1j))
    np.testing.assert_allclose(*slopes, rtol=1e-6)
    np.testing.assert_allclose(block(z), z * z * 1j, rtol=1e-6)
