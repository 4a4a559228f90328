"""Reads the arguments of `torch.fft`'s functions."""

# ruff: noqa: A002

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from snell.errors import ArgumentError, DTypeError
from snell.fft import spectra
from snell.ir.dtypes import DType, f32, f64
from snell.ir.symbolic import Size
from snell.tensor.base import as_size, fail
from snell.tensor.complex.tensor import ComplexTensor
from snell.tensor.complex_numbers import as_tensor
from snell.tensor.ops.arithmetic import Operand
from snell.tensor.ops.reductions import Dims
from snell.tensor.tensor import Tensor, arange

# The power of its size by which a forward transform is divided. Its inverse takes the rest.
NORMS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}
Sizes = Sequence[int] | None


@dataclass(frozen=True)
class _Family:
    """One transform, as PyTorch's functions for one dim, for two and for any number."""

    kind: Callable[..., Any]
    is_inverse: bool

    def one(
        self, input: Operand, n: int | None = None, dim: int = -1, norm: str | None = None
    ) -> Any:
        return self.many(input, None if n is None else [n], [dim], norm)

    def two(
        self, input: Operand, s: Sizes = None, dim: Dims = (-2, -1), norm: str | None = None
    ) -> Any:
        return self.many(input, s, dim, norm)

    def many(
        self, input: Operand, s: Sizes = None, dim: Dims = None, norm: str | None = None
    ) -> Any:
        x = as_tensor(input)
        if norm not in NORMS:
            fail(f"norm is 'backward', 'ortho' or 'forward', not {norm!r}", ArgumentError)
        if self.kind is spectra.halved and isinstance(x, ComplexTensor):
            fail(f"this transform takes a real tensor, not {x}", DTypeError)
        lengths = self._lengths(x.real, s, dim)
        power = 1 - NORMS[norm] if self.is_inverse else NORMS[norm]
        return self.kind(x, lengths, 1 if self.is_inverse else -1, spectra.factor(lengths, power))

    def _lengths(self, x: Tensor, given: Sizes, dim: Dims) -> dict[int, int]:
        """A size of -1 is the input's own, or twice that less two for the half of a spectrum."""
        if dim is None:
            dim = range(-(x.ndim if given is None else len(given)), 0)
        dims = x._dims(dim) if x.ndim or not dim else fail("a scalar has no dim to transform")
        sizes = [-1] * len(dims) if given is None else list(given)
        if len(sizes) != len(dims):
            fail(f"the sizes {given} don't match the dims {dim}")
        if not dims and self.kind is not spectra.whole:
            fail("this transform needs at least one dim")
        own = list(x.shape)
        if self.kind is spectra.from_half:
            own[dims[-1]] = 2 * (own[dims[-1]] - 1)
        return {
            n: _length(own[n] if size == -1 else size) for n, size in zip(dims, sizes, strict=True)
        }


def _length(size: Size) -> int:
    if as_size(size).leaves:
        fail(f"a transform's length is fixed, so it can't be {size}: pass a number as n or s")
    if (length := as_size(size).lo) < 1:
        fail(f"a transform's length is at least 1, not {length}")
    return length


def _functions(kind: Callable[..., Any], is_inverse: bool) -> tuple[Callable[..., Any], ...]:
    family = _Family(kind, is_inverse)
    return family.one, family.two, family.many


fft, fft2, fftn = _functions(spectra.whole, is_inverse=False)
ifft, ifft2, ifftn = _functions(spectra.whole, is_inverse=True)
rfft, rfft2, rfftn = _functions(spectra.halved, is_inverse=False)
ihfft, ihfft2, ihfftn = _functions(spectra.halved, is_inverse=True)
hfft, hfft2, hfftn = _functions(spectra.from_half, is_inverse=False)
irfft, irfft2, irfftn = _functions(spectra.from_half, is_inverse=True)


def fftfreq(n: Size, d: float = 1.0, *, dtype: DType = f32) -> Tensor:
    """The frequency of each result of `fft`, for samples that are `d` apart."""
    steps = arange(n)
    return _frequencies(steps.where(steps * 2 < n, steps - n), n, d, dtype)


def rfftfreq(n: Size, d: float = 1.0, *, dtype: DType = f32) -> Tensor:
    return _frequencies(arange(n // 2 + 1), n, d, dtype)


def _frequencies(steps: Tensor, n: Size, d: float, dtype: DType) -> Tensor:
    return (steps.to(f64) / n / d).to(dtype)


def fftshift(input: Operand, dim: Dims = None) -> Any:
    """Moves the frequency zero to the middle."""
    return _shifted(as_tensor(input), dim, 1)


def ifftshift(input: Operand, dim: Dims = None) -> Any:
    return _shifted(as_tensor(input), dim, -1)


def _shifted(x: Any, dim: Dims, direction: int) -> Any:
    for n in x.real._reduced(dim):
        x = x.roll(x.shape[n] // 2 * direction, n)
    return x
