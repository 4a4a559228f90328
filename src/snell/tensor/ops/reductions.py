"""Sums, maxima and what is made of them."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from snell.errors import DTypeError
from snell.ir import dtypes
from snell.ir.dtypes import DType, widened
from snell.ir.graph import Combiner, Guard, Op
from snell.ir.symbolic import as_expr, ceil_div, maximum, product
from snell.tensor.base import at_least, fail
from snell.tensor.ops.functions import Functions, floating

LONGEST_SCAN = 1 << 15  # steps
SCAN_CHUNK = 33 * 32  # whole vectors. A power of two would put all chunks in one set of a cache
FEW_SCANS = 16  # side by side, which lose little by a whole chunk each if a dim turns out short
_COMBINED: dict[Combiner, Callable[[Any, Any], Any]] = {
    Combiner.SUM: operator.add,
    Combiner.PRODUCT: operator.mul,
    Combiner.MAX: lambda a, b: a.maximum(b),
}
Dims = int | Sequence[int] | None  # None, or none at all, is every dim


class Extreme(NamedTuple):
    values: Any
    indices: Any


class Reductions(Functions):
    __slots__ = ()

    def _reduced(self, dim: Dims) -> list[int]:
        return list(range(self.ndim)) if dim is None or dim in ((), []) else sorted(self._dims(dim))

    def _reduce(self, op: Op, dim: Dims, keepdim: bool, guards: tuple[Guard, ...] = ()) -> Self:
        dims = self._reduced(dim)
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

    def _contract(self, other: Self, dims: Sequence[int]) -> Self:
        wide = widened(self.dtype)
        products = self.to(wide) * other.to(wide)
        return (products.sum(dims, dtype=wide) if dims else products).to(self.dtype)

    def cumsum(self, dim: int, *, dtype: DType | None = None) -> Self:
        (wide, dtype), dim = self._summand(dtype), self._dim(dim)
        wide = wide.to(dtypes.f64) if dtype == dtypes.f32 else wide  # a running f32 sum drifts
        return wide._scan(dim, Combiner.SUM, dtype) if self.ndim else wide.to(dtype)

    def _scan(self, dim: int, combiner: Combiner, dtype: DType) -> Self:
        """A scan is one thread's work, so a long one is cut into chunks, which start from the
        scan of those before. The result is cast to `dtype`."""
        size, whole = self._shape[dim], self._unary(Op.SCAN, dim, combiner).to(dtype)
        rows = product(x for n, x in enumerate(self._shape) if n != dim)
        if (size.hi if rows.hi <= FEW_SCANS else size.lo) <= LONGEST_SCAN:
            return whole
        count, none = ceil_div(size, SCAN_CHUNK), as_expr(0)
        identity = combiner.identity(self.dtype)
        padded = self._pad(dim, none, maximum(count * SCAN_CHUNK - size, 0), identity)
        padded = padded._slice(dim, none, count * SCAN_CHUNK)
        within = padded.unflatten(dim, (count, SCAN_CHUNK))._unary(Op.SCAN, dim + 1, combiner)
        before = within.narrow(dim + 1, SCAN_CHUNK - 1, 1)._scan(dim, combiner, self.dtype)
        before = before._pad(dim, none + 1, none, identity).narrow(dim, 0, count)
        joined: Self = _COMBINED[combiner](before, within).flatten(dim, dim + 1)
        return joined._slice(dim, none, size).to(dtype)._as_if(lambda: whole)

    def mean(self, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Self:
        wide, dtype = self._summand(dtype)
        if not dtype.is_float:
            fail(f"a mean needs floats, not {self.dtype}: cast them first", DTypeError)
        return (wide.sum(dim, keepdim) / product(self._shape[n] for n in self._reduced(dim))).to(
            dtype
        )

    @floating
    def var(
        self,
        dim: Dims = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Self:
        """In f64, as PyTorch's is: an f32 may hold the result, and not the sum of the squares."""
        correction = int(unbiased) if correction is None else correction
        count, wide = product(self._shape[n] for n in self._reduced(dim)), self.to(dtypes.f64)
        freedom = (self._tensor(count, dtypes.f64) - correction).maximum(0)
        return (wide - wide.mean(dim, True)).square().sum(dim, keepdim) / freedom

    @floating
    def std(
        self,
        dim: Dims = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Self:
        return self.to(dtypes.f64).var(dim, unbiased, keepdim, correction=correction)._root()

    def _root(self, p: float = 2) -> Self:
        """Of a sum of powers, which makes a cone with its tip at zero."""
        return (self ** (1 / p))._flat(lambda: self.eq(0))

    def amax(self, dim: Dims = None, keepdim: bool = False) -> Self:
        problem = f"there is no largest or smallest of no elements, in shape {self.shape}"
        sizes = (self._shape[n] for n in self._reduced(dim))
        guards = tuple(guard for size in sizes for guard in at_least(size, 1, problem))
        return self._reduce(Op.MAX_REDUCE, dim, keepdim, guards)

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

    def max(self, dim: Any = None, keepdim: bool = False) -> Any:
        """Of everything, of this and another tensor, or along a dim with its indices."""
        if isinstance(dim, int):
            return self._chosen(self.amax(dim, keepdim), self.argmax(dim, keepdim), dim)
        return self.amax() if dim is None else self.maximum(dim)

    def min(self, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, int):
            return self._chosen(self.amin(dim, keepdim), self.argmin(dim, keepdim), dim)
        return self.amin() if dim is None else self.minimum(dim)

    def _chosen(self, values: Self, indices: Self, dim: int) -> Extreme:
        """Each value stands for the element at its index alone, and not for its equals."""

        def formula() -> Any:
            rows = self.movedim(dim, -1)
            hits = self._iota(rows._shape[-1]).eq(indices.reshape(*rows._shape[:-1], 1))
            return rows.where(hits, 0).sum(-1).reshape(values._shape)

        return Extreme(values._as_if(formula) if self.ndim else values, indices)

    def _truth(self, value: Self) -> Self:
        return value.to(dtypes.u8) if self.dtype == dtypes.u8 else value  # as PyTorch does

    def any(self, dim: Dims = None, keepdim: bool = False) -> Self:
        truths = self.to(dtypes.boolean)
        return self._truth(truths if dim in ((), []) else truths.sum(dim, keepdim) > 0)

    def all(self, dim: Dims = None, keepdim: bool = False) -> Self:
        return self._truth(~(~self.to(dtypes.boolean)).any(dim, keepdim))

    def _shifted(self, dim: int) -> Self:
        return self - self._reduce(Op.MAX_REDUCE, dim, True).detach()

    def softmax(self, dim: int, dtype: DType | None = None) -> Self:
        return self.to(dtype or self.dtype)._softmax(dim)

    def log_softmax(self, dim: int, dtype: DType | None = None) -> Self:
        return self.to(dtype or self.dtype)._log_softmax(dim)

    @floating
    def _softmax(self, dim: int) -> Self:
        weights = self._shifted(dim).exp()
        return weights * weights.sum(dim, True).reciprocal()

    @floating
    def _log_softmax(self, dim: int) -> Self:
        shifted = self._shifted(dim)
        return shifted - shifted.exp().sum(dim, True).log()

    @floating
    def logsumexp(self, dim: Dims, keepdim: bool = False) -> Self:
        top = self._reduce(Op.MAX_REDUCE, dim, True).detach()
        top = top.masked_fill(abs(top) == math.inf, 0)
        total = (self - top).exp().sum(dim, keepdim).log()
        return total + top.reshape(total._shape)
