"""Sums, maxima and what is made of them."""

import math
from collections.abc import Sequence
from typing import Self

from snell.errors import DTypeError
from snell.ir import dtypes
from snell.ir.dtypes import DType, widened
from snell.ir.graph import Combiner, Op
from snell.ir.symbolic import maximum, product
from snell.tensor.base import at_least, fail
from snell.tensor.functions import Functions, floating

Dims = int | Sequence[int] | None  # None, or none at all, is every dim


class Reductions(Functions):
    __slots__ = ()

    def _reduced(self, dim: Dims) -> list[int]:
        return list(range(self.ndim)) if dim is None or dim in ((), []) else sorted(self._dims(dim))

    def _reduce(self, op: Op, dim: Dims, keepdim: bool) -> Self:
        dims = self._reduced(dim)
        problem = f"there is no largest or smallest of no elements, in shape {self.shape}"
        empty = [self._shape[n] for n in dims if op is Op.MAX_REDUCE and self._shape[n].lo < 1]
        guards = tuple(guard for size in empty for guard in at_least(size, 1, problem))
        shape = tuple(size for n, size in enumerate(self._shape) if n not in dims)
        result = self._unary(op, *dims, shape=shape, guards=guards) if dims else self
        return (
            result.reshape([1 if n in dims else x for n, x in enumerate(self._shape)])
            if keepdim
            else result
        )

    def _summand(self, dtype: DType | None) -> tuple[Self, DType]:
        """The tensor in the type that its sum is accumulated in, and the type of the result."""
        dtype = dtype or (
            self.dtype if self.dtype.is_float or self.dtype == dtypes.u64 else dtypes.i64
        )
        return self.to(dtype).to(dtypes.i64 if dtype == dtypes.boolean else widened(dtype)), dtype

    def sum(self, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Self:
        wide, dtype = self._summand(dtype)
        return wide._reduce(Op.SUM_REDUCE, dim, keepdim).to(dtype)

    def cumsum(self, dim: int, *, dtype: DType | None = None) -> Self:
        (wide, dtype), dim = self._summand(dtype), self._dim(dim)
        return (wide._unary(Op.SCAN, dim, Combiner.SUM) if self.ndim else wide).to(dtype)

    def mean(self, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Self:
        wide, dtype = self._summand(dtype)
        if not dtype.is_float:
            fail(f"a mean needs floats, not {self.dtype}: cast them first", DTypeError)
        return (wide.sum(dim, keepdim) / product(self._shape[n] for n in self._reduced(dim))).to(
            dtype
        )

    @floating
    def var(self, dim: Dims = None, *, correction: int = 1, keepdim: bool = False) -> Self:
        count = product(self._shape[n] for n in self._reduced(dim))
        return (self - self.mean(dim, True)).square().sum(dim, keepdim) / maximum(
            count - correction, 0
        )

    @floating
    def std(self, dim: Dims = None, *, correction: int = 1, keepdim: bool = False) -> Self:
        return self.var(dim, correction=correction, keepdim=keepdim).sqrt()

    def amax(self, dim: Dims = None, keepdim: bool = False) -> Self:
        return self._reduce(Op.MAX_REDUCE, dim, keepdim)

    def _reversed(self) -> Self:
        """Values in the opposite order. Negating wouldn't do for the lowest integer."""
        return -self if self.dtype.is_float else ~self

    def amin(self, dim: Dims = None, keepdim: bool = False) -> Self:
        return self._reversed().amax(dim, keepdim)._reversed()

    def argmax(self, dim: int | None = None, keepdim: bool = False) -> Self:
        """The first of equal values, or the first NaN."""
        if dim is None or not self.ndim:
            return self.flatten().argmax(0).reshape([1] * self.ndim * keepdim)
        size = self._shape[dim := self._dim(dim)]
        hits = (self >= self.amax(dim, True)) | self.isnan()
        countdown = (size - self._iota(size)).to(dtypes.i32 if size.hi < 2**31 else dtypes.i64)
        best = self._select(hits, countdown.reshape(size, *[1] * (self.ndim - dim - 1)), 0)
        return size - best.amax(dim, keepdim).to(dtypes.i64)

    def argmin(self, dim: int | None = None, keepdim: bool = False) -> Self:
        return self._reversed().argmax(dim, keepdim)

    def _truth(self, value: Self) -> Self:
        return value.to(dtypes.u8) if self.dtype == dtypes.u8 else value  # as PyTorch does

    def any(self, dim: Dims = None, keepdim: bool = False) -> Self:
        return self._truth(self.to(dtypes.boolean).sum(dim, keepdim) > 0)

    def all(self, dim: Dims = None, keepdim: bool = False) -> Self:
        return self._truth(~(~self.to(dtypes.boolean)).any(dim, keepdim))

    def _shifted(self, dim: int) -> Self:
        return self if 0 in self.shape else self - self.amax(dim, True)

    @floating
    def softmax(self, dim: int) -> Self:
        weights = self._shifted(dim).exp()
        return weights * weights.sum(dim, True).reciprocal()

    @floating
    def log_softmax(self, dim: int) -> Self:
        shifted = self._shifted(dim)
        return shifted - shifted.exp().sum(dim, True).log()

    @floating
    def logsumexp(self, dim: Dims, keepdim: bool = False) -> Self:
        if 0 in self.shape:
            return self.sum(dim, keepdim).log()
        top = self.amax(dim, True)
        top = top.masked_fill(abs(top) == math.inf, 0)
        total = (self - top).exp().sum(dim, keepdim).log()
        return total + top.reshape(total._shape)
