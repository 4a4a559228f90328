"""Operators that compile only where they aren't much slower than PyTorch's, or can't fall back."""

import warnings

import pytest
import torch
from support.compiled_torch import compiled, exported
from torch.nn import functional
from torch.testing import assert_close

import snell


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def fallbacks(f, *args, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_close(compiled(f, **options)(*args), f(*args), rtol=1e-4, atol=1e-4)
    return [str(x.message) for x in caught if x.category is snell.FallbackWarning]


def test_only_a_large_or_dynamic_matrix_is_left_to_lapack():
    def f(x):
        return torch.linalg.inv(x + 20 * torch.eye(x.shape[-1]))

    assert not fallbacks(f, torch.randn(40, 3, 3), fallback=True)
    assert not fallbacks(f, torch.randn(17, 17), fallback=False)
    for x, dynamic in (torch.randn(17, 17), False), (torch.randn(3, 3), True):
        (message,) = fallbacks(f, x, fallback=True, dynamic=dynamic)
        assert "aten.linalg_inv_ex: PyTorch's own is faster" in message


@pytest.mark.slow
def test_only_a_large_transform_is_left_to_pytorch():
    def f(x):
        return torch.fft.irfft(torch.fft.rfft(x * 2).conj() * 1j)

    assert not fallbacks(f, torch.randn(4, 64), fallback=True)
    assert not fallbacks(f, torch.randn(2048, 64), fallback=False)
    assert len(fallbacks(f, torch.randn(2048, 64), fallback=True)) == 2


def test_a_matrix_that_eager_refuses_raises():
    def f(x):
        return torch.linalg.cholesky(x) * 2

    with pytest.raises(torch.linalg.LinAlgError, match="not positive-definite"):
        compiled(f, fallback=True)(-torch.eye(3))
    for call in compiled(f), exported(f, torch.eye(3)):
        with pytest.raises(snell.CheckError, match=r"(?s)not positive-definite.*at \S+tests"):
            call(-torch.eye(3))


@pytest.mark.slow
def test_info_names_the_first_failure():
    def f(x):
        return torch.linalg.cholesky_ex(x).info, torch.linalg.inv_ex(x).info

    x = torch.diag_embed(torch.tensor([[1.0, 2, 3], [1, -1, 0], [0, 1, 0]]))
    assert not fallbacks(f, x)


@pytest.mark.slow
@pytest.mark.parametrize("fallback", [False, True])
def test_the_gradient_of_a_gaussians_likelihood(fallback):
    def f(covariance, x):
        whitened = torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), x, upper=False)
        return whitened.square().sum() + (covariance + x @ x.mT.flip(-1)).slogdet()[1].sum()

    given = [x.requires_grad_() for x in (torch.eye(3) + 0.3, torch.randn(2, 3, 2) / 3)]
    slopes = (torch.autograd.grad(g(*given), given) for g in (compiled(f, fallback=fallback), f))
    assert_close(*slopes, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_scatter_that_multiplies_keeps_signs_zeros_and_infinities():
    def f(x, index, values):
        return x.scatter_reduce(0, index, values, "prod")

    x, index = torch.tensor([2.0, -3, 5, 7, 1]), torch.tensor([0, 0, 1, 2, 2, 3])
    values = torch.tensor([-3.0, 4, -0.0, -torch.inf, 2, -1])
    assert compiled(f)(x, index, values).equal(f(x, index, values))
    assert "PyTorch's own is faster" in fallbacks(f, x, index, values, fallback=True)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "f",
    [
        lambda x: torch.histc(x, 5) + torch.histogram(x, 5, range=(-1, 1), density=True)[0],
        lambda x: torch.nonzero_static(x > 0, size=20),
        lambda x: functional.pdist(x, 1.5),
        lambda x: torch.segment_reduce(x, "max", lengths=torch.tensor([1, 0, 3])),
        lambda x: torch.special.laguerre_polynomial_l(x, torch.arange(-1, 5)),
        lambda x: functional.grid_sample(
            x.view(1, 2, 2, 3, 2), x.view(1, 2, 2, 2, 3), "bilinear", "reflection", False
        ),
    ],
)
def test_other_last_resorts_compile_for_the_cpu(f):
    assert not fallbacks(f, torch.randn(4, 6), device="cpu")
