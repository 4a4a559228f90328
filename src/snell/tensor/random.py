"""Random numbers as a pure function of a seed and of each element's position (SplitMix64).

The seed is a number or an integer tensor. The same seed gives the same values on every device, so
take it from an input or a state to get new ones in each call, and give each use its own.
"""

import math
from collections.abc import Sequence
from typing import Any

from snell.errors import ArgumentError, DTypeError
from snell.ir import dtypes
from snell.ir.dtypes import DType
from snell.ir.symbolic import product
from snell.tensor.base import as_dtype, as_shape, fail, valid_shape
from snell.tensor.ops.arithmetic import Operand
from snell.tensor.surface.boundary import exposed
from snell.tensor.tensor import Tensor

GOLDEN = 0x9E3779B97F4A7C15
_PRECISION = {dtypes.bf16: 8, dtypes.f16: 11, dtypes.f32: 24, dtypes.f64: 53}


def _mixed(x: Tensor) -> Tensor:
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31


def _bits(size: Sequence[Any], seed: Operand) -> Tensor:
    shape, start = valid_shape(size)[0], Tensor._tensor(seed)
    if start.ndim or not start.dtype.is_integer:
        fail(f"a seed is one whole number, not {start}", DTypeError)
    counts = Tensor._iota(product(shape), 1).reshape(shape).to(dtypes.u64)
    return _mixed(_mixed(start.to(dtypes.u64)) + counts * GOLDEN)


def _fraction(bits: Tensor, dtype: DType) -> Tensor:
    """From the highest bits, as many as the type holds exactly."""
    if as_dtype(dtype) not in _PRECISION:
        fail(f"these random numbers are floats, not {dtype}", DTypeError)
    count = _PRECISION[dtype]
    whole = (bits >> 64 - count).to(dtypes.i32 if count < 32 else dtypes.i64)
    return (whole.to(dtypes.widened(dtype)) * 2.0**-count).to(dtype)


@exposed
def rand(*size: Any, seed: Operand, dtype: DType = dtypes.f32) -> Tensor:
    """Uniform from 0 up to, but never, 1."""
    return _fraction(_bits(as_shape(size), seed), dtype)


@exposed
def randn(*size: Any, seed: Operand, dtype: DType = dtypes.f32) -> Tensor:
    bits, wide = _bits(as_shape(size), seed), dtypes.widened(as_dtype(dtype))
    other = _mixed(bits) if wide == dtypes.f64 else bits << 32
    radius = ((1 - _fraction(bits, wide)).log() * -2).sqrt()
    return (radius * (_fraction(other, wide) * math.tau).cos()).to(dtype)


@exposed
def randint(
    low: Any, high: Any, size: Sequence[Any], *, seed: Operand, dtype: DType = dtypes.i64
) -> Tensor:
    if isinstance(high - low, int) and high <= low:
        fail(f"there is no whole number from {low} up to {high}", ArgumentError)
    return _bits(size, seed).fmod(high - low).to(dtypes.i64).add(low).to(dtype)


@exposed
def randperm(n: Any, *, seed: Operand) -> Tensor:
    return _bits([n], seed).argsort()


@exposed
def dropout(input: Tensor, p: float = 0.5, *, seed: Operand) -> Tensor:  # noqa: A002
    if not 0 <= p <= 1:
        fail(f"a probability is from 0 to 1, not {p}", ArgumentError)
    return input * (rand(input.shape, seed=seed) >= p) * (1 / (1 - p) if p < 1 else 0)
