"""Functions that make a tensor from numbers, or in the likeness of another."""

from __future__ import annotations

from typing import Any, NamedTuple

import ml_dtypes

from snell.errors import DTypeError
from snell.ir import dtypes
from snell.ir.dtypes import DType
from snell.runtime import arrays
from snell.tensor import random
from snell.tensor.base import Base, as_dtype, as_size, fail, valid_shape
from snell.tensor.ops.arithmetic import Operand
from snell.tensor.surface import aliases
from snell.tensor.surface.boundary import exposed
from snell.tensor.tensor import Tensor, arange, full, where, zeros

__all__ = [
    "as_tensor",
    "asarray",
    "empty",
    "empty_like",
    "eye",
    "finfo",
    "from_numpy",
    "full_like",
    "iinfo",
    "linspace",
    "logspace",
    "ones_like",
    "rand_like",
    "randn_like",
    "scalar_tensor",
    "zeros_like",
]


@exposed
def tensor(data: Any, dtype: DType | None = None) -> Tensor:
    """A copy of numbers, an array or tensors, in nested lists, which no gradient passes through.

    Python's floats become f32, and its ints i64.
    """
    return Tensor._from_data(data, dtype and as_dtype(dtype)).detach().clone()


def as_tensor(data: Any, dtype: DType | None = None, device: object = None) -> Tensor:
    """As `tensor`, but a tensor or an array that has the dtype already is taken as it is."""
    if isinstance(data, Tensor):
        return data.to(dtype)
    found = Tensor._from_data(data, dtype and as_dtype(dtype))
    return aliases.given(found) if arrays.is_array(data) else found.clone()


asarray = from_numpy = as_tensor
empty = zeros


def scalar_tensor(s: Operand, *, dtype: DType | None = None, device: object = None) -> Tensor:
    return full((), s, dtype=dtype or dtypes.f32)


def _form(input: Operand, dtype: DType | None) -> tuple[Any, DType]:  # noqa: A002
    like = input if isinstance(input, Base) else Tensor._tensor(input)
    return like.shape, as_dtype(dtype or like.dtype)


def full_like(
    input: Operand,  # noqa: A002
    fill_value: Operand,
    *,
    dtype: DType | None = None,
    **placement: Any,
) -> Tensor:
    shape, dtype = _form(input, dtype)
    return full(shape, fill_value, dtype=dtype, **placement)


def zeros_like(input: Operand, *, dtype: DType | None = None, **placement: Any) -> Tensor:  # noqa: A002
    return full_like(input, 0, dtype=dtype, **placement)


def ones_like(input: Operand, *, dtype: DType | None = None, **placement: Any) -> Tensor:  # noqa: A002
    return full_like(input, 1, dtype=dtype, **placement)


empty_like = zeros_like


def rand_like(input: Operand, *, seed: Operand, dtype: DType | None = None) -> Tensor:  # noqa: A002
    shape, dtype = _form(input, dtype)
    return random.rand(shape, seed=seed, dtype=dtype)


def randn_like(input: Operand, *, seed: Operand, dtype: DType | None = None) -> Tensor:  # noqa: A002
    shape, dtype = _form(input, dtype)
    return random.randn(shape, seed=seed, dtype=dtype)


@exposed
def eye(n: Any, m: Any = None, *, dtype: DType | None = None) -> Tensor:
    blank = zeros(n, n if m is None else m)
    return blank._offsets().eq(0).to(dtype or dtypes.f32)


@exposed
def linspace(start: Operand, end: Operand, steps: Any, *, dtype: DType | None = None) -> Tensor:
    """Each half counts from its own end, so both ends are exact."""
    dtype = as_dtype(dtype or dtypes.f32)
    (count,), _ = valid_shape([as_size(steps)])
    first, last = (Tensor._tensor(x, dtype).double() for x in (start, end))
    at, step = arange(count), (last - first) / Tensor._tensor(count - 1, dtypes.f64).clamp_min(1)
    is_early = (at < count // 2) | at.eq(0)
    return where(is_early, first + step * at, last - step * (-at + (count - 1))).to(dtype)


@exposed
def logspace(
    start: Operand, end: Operand, steps: Any, base: float = 10, *, dtype: DType | None = None
) -> Tensor:
    powers: Tensor = base ** linspace(start, end, steps, dtype=dtypes.f64)
    return powers.to(dtype or dtypes.f32)


class FloatLimits(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    tiny: float
    smallest_normal: float


class IntegerLimits(NamedTuple):
    bits: int
    max: int
    min: int


def finfo(dtype: DType = dtypes.f32) -> FloatLimits:
    if not (own := as_dtype(dtype)).is_float:
        fail(f"{own} isn't a float: use iinfo", DTypeError)
    known = ml_dtypes.finfo(own.numpy)  # type: ignore[no-untyped-call]
    return FloatLimits(own.bits, *(float(getattr(known, x)) for x in FloatLimits._fields[1:]))


def iinfo(dtype: DType) -> IntegerLimits:
    if not (own := as_dtype(dtype)).is_integer:
        fail(f"{own} isn't an integer type: use finfo", DTypeError)
    return IntegerLimits(own.bits, own.range[1], own.range[0])
