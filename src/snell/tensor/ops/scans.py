"""Products, and running values other than sums."""

import math
from collections.abc import Callable
from typing import Self

from snell.ir import dtypes
from snell.ir.dtypes import DType, Scalar
from snell.ir.graph import Combiner
from snell.ir.symbolic import ceil_div
from snell.tensor.ops.functions import floating
from snell.tensor.ops.placing import Placing
from snell.tensor.ops.reductions import Extreme

FAN = 4  # elements that one level of a tree combines


class Scans(Placing):
    __slots__ = ()

    def prod(
        self, dim: int | None = None, keepdim: bool = False, *, dtype: DType | None = None
    ) -> Self:
        if dim is None or not self.ndim:
            return self.flatten().prod(0, dtype=dtype).reshape([1] * self.ndim * keepdim)
        (x, dtype), dim = self._summand(dtype), self._dim(dim)
        while (size := x._shape[dim]).hi > 1:
            first, *rest = x._in_groups(dim, 1).unbind(dim + 1)
            x = math.prod(rest, start=first)
        x = x._placed(dim, 0, 1, 1) if size != 1 else x
        return (x if keepdim else x.squeeze(dim)).to(dtype)

    def _in_groups(self, dim: int, identity: Scalar) -> Self:
        groups = ceil_div(self._shape[dim], FAN)
        return self._placed(dim, 0, groups * FAN, identity).unflatten(dim, (groups, FAN))

    def _running(self, dim: int, combine: Callable[[Self, Self], Self], identity: Scalar) -> Self:
        """In linear time: within small groups, and then over the groups' totals."""
        if not self.ndim or (size := self._shape[dim]).hi <= 1:
            return self
        steps = list(self._in_groups(dim, identity).unbind(dim + 1))
        for n in range(1, FAN):
            steps[n] = combine(steps[n - 1], steps[n])
        totals = steps[-1]._running(dim, combine, identity)
        before = totals._placed(dim, 1, totals._shape[dim], identity).unsqueeze(dim + 1)
        within = self._joined([x.unsqueeze(dim + 1) for x in steps], dim + 1)
        return combine(before, within).flatten(dim, dim + 1)._placed(dim, 0, size)

    def cumprod(self, dim: int, *, dtype: DType | None = None) -> Self:
        """Its slopes are those of a tree of products, which never divides by a zero factor."""
        (wide, dtype), dim = self._summand(dtype), self._dim(dim)
        wide = wide.to(dtypes.f64) if dtype.is_float else wide
        products = wide._scan(dim, Combiner.PRODUCT, dtype) if self.ndim else wide.to(dtype)
        return products._as_if(lambda: wide._running(dim, type(self).__mul__, 1).to(dtype))

    @floating
    def logcumsumexp(self, dim: int) -> Self:
        def combine(a: Self, b: Self) -> Self:
            top = a.maximum(b)
            return self._select(top.isinf(), top, top + (-abs(a - b)).exp().log1p())

        return self._running(self._dim(dim), combine, -math.inf)

    def cummax(self, dim: int) -> Extreme:
        """An index is the last of equal values."""
        if not self.ndim:
            return Extreme(self, self._const(0, dtypes.i64))
        top = self._scan(dim := self._dim(dim), Combiner.MAX, self.dtype)
        index = dtypes.i32 if self._shape[dim].hi < 2**31 else dtypes.i64
        at = self._positions(self._shape, dim).to(index)
        records = self._select((self >= top) | self.isnan(), at, 0)
        return Extreme(top, records._scan(dim, Combiner.MAX, dtypes.i64))

    def cummin(self, dim: int) -> Extreme:
        values, indices = self._reversed().cummax(dim)
        return Extreme(values._reversed(), indices)
