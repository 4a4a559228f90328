"""Pooling, with the arguments of `torch.nn.functional`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partialmethod
from typing import Any, Self

import numpy as np

from snell.ir import dtypes
from snell.ir.graph import Combiner
from snell.ir.symbolic import Expr, Shape, maximum, minimum, product
from snell.tensor.base import fail
from snell.tensor.ops.convolutions import Convolutions, Each, each, span


@dataclass(frozen=True)
class Pool:
    """Where the windows lie along the last dims of a shape."""

    sizes: Shape
    kernel: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    ceil_mode: bool

    @classmethod
    def of(
        cls,
        shape: Shape,
        count: int,
        kernel: Each,
        stride: Each | None,
        padding: Each,
        dilation: Each,
        ceil_mode: bool,
    ) -> Self:
        if len(shape) not in (count + 1, count + 2):
            fail(f"{count}-d pooling takes channels and perhaps a batch, not shape {shape}")
        own, margins = each(kernel, count, "kernel_size"), each(padding, count, "padding", 0)
        gaps = each(dilation, count, "dilation")
        if any(2 * p > span(k, d).lo for p, k, d in zip(margins, own, gaps, strict=True)):
            fail(f"padding {padding} is more than half of the window {kernel}")
        return cls(
            shape[-count:], own, each(stride or own, count, "stride"), margins, gaps, ceil_mode
        )

    def count(self, n: int) -> Expr:
        """With `ceil_mode` the last window may overhang, but not start in the padding."""
        size, step, before = self.sizes[n], self.stride[n], self.padding[n]
        room = size + 2 * before - span(self.kernel[n], self.dilation[n])
        if not self.ceil_mode:
            return room // step + 1
        return minimum((room + step - 1) // step, (size + before - 1) // step) + 1

    def after(self, n: int) -> Expr:
        reach = (self.count(n) - 1) * self.stride[n] + span(self.kernel[n], self.dilation[n])
        return maximum(reach - self.sizes[n] - self.padding[n], 0)

    @property
    def own_dims(self) -> list[int]:
        return list(range(-len(self.kernel), 0))


class Pooling(Convolutions):
    __slots__ = ()

    def _pooled(self, pool: Pool, fill: Any) -> Self:
        dims = range(count := len(pool.kernel))
        margins = [
            (pool.padding[n], pool.after(n) if pool.ceil_mode else pool.padding[n]) for n in dims
        ]
        windows = self._windows(pool.kernel, pool.stride, pool.dilation, margins, fill)
        for n in dims:
            windows = windows._placed(self.ndim - count + n, 0, pool.count(n))
        return windows

    def _largest(self, places: Self, dims: list[int], return_indices: bool) -> Any:
        """Of windows. An index is that of the first largest value, or of the last NaN."""
        top = self.amax(dims)
        spread = (..., *[None] * len(dims))

        def formula() -> Any:
            """Of equal values, the first stands alone."""
            countdown = (product(self._shape[dims[0] :]) - self._places(len(dims))).to(dtypes.i32)
            hits = (self >= top[spread]) & (places >= 0) | self.isnan()
            first = self._select(hits, countdown, 0).amax(dims)
            return self.where(countdown.eq(first[spread]), 0).sum(dims)

        if not return_indices:
            return top._as_if(formula)
        hits = (self >= top[spread]) & (places >= 0)
        first = self._select(hits, places, dtypes.i64.range[1]).amin(dims)
        last_nan = self._select(self.isnan(), places, 0).amax(dims)
        return top._as_if(formula), self._select(top.isnan(), last_nan, first)

    def _places(self, count: int) -> Self:
        return self._iota(product(self._shape[-count:])).reshape(self._shape[-count:])

    def _max_pool(
        self,
        count: int,
        /,
        kernel_size: Each,
        stride: Each | None = None,
        padding: Each = 0,
        dilation: Each = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        pool = Pool.of(self._shape, count, kernel_size, stride, padding, dilation, ceil_mode)
        windows = self._pooled(pool, Combiner.MAX.identity(self.dtype))
        return windows._largest(
            self._places(count)._pooled(pool, -1), pool.own_dims, return_indices
        )

    @classmethod
    def _divisors(cls, pool: Pool, count_include_pad: bool, override: int | None) -> Any:
        if override or not (pool.ceil_mode or (any(pool.padding) and not count_include_pad)):
            return override or math.prod(pool.kernel)
        result: Any = 1
        for n, size in enumerate(pool.sizes):
            starts = cls._iota(pool.count(n)) * pool.stride[n] - pool.padding[n]
            margin = pool.padding[n] * count_include_pad
            inside = (starts + pool.kernel[n]).minimum(size + margin) - starts.maximum(-margin)
            result = result * inside[(..., *[None] * (len(pool.sizes) - n - 1))]
        return result

    def _avg_pool(
        self,
        count: int,
        /,
        kernel_size: Each,
        stride: Each | None = None,
        padding: Each = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Self:
        pool = Pool.of(self._shape, count, kernel_size, stride, padding, 1, ceil_mode)
        sums = self.to(dtypes.widened(self.dtype))._pooled(pool, 0).sum(pool.own_dims)
        divisors = self._divisors(pool, count_include_pad, divisor_override)
        return sums.div(divisors, rounding_mode=None if sums.dtype.is_float else "trunc").to(
            self.dtype
        )

    def _adaptive_sizes(self, count: int, output_size: Any) -> list[tuple[int, Any]]:
        given = output_size if isinstance(output_size, Sequence) else [output_size] * count
        if len(given) != count or self.ndim < count:
            fail(f"{count}-d pooling can't take shape {self.shape} to {output_size}")
        return [
            (n, self.shape[n] if x is None else x) for n, x in enumerate(given, self.ndim - count)
        ]

    def _adaptive_windows(self, dim: int, count: Any) -> tuple[Self, Any]:
        """Windows along a new last dim, and their lengths. A short one repeats its last element."""
        if count == 0:
            return self.narrow(dim, 0, 0).unsqueeze(-1), 1
        if count == 1 or (size := self.shape[dim]) == count or size % count == 0:
            length = self._shape[dim] // count
            return self.unflatten(dim, (count, length)).movedim(dim + 1, -1), length
        places, lengths = adaptive_places(size, count)
        picked = self.index_select(dim, places.ravel()).unflatten(dim, places.shape)
        return picked.movedim(dim + 1, -1), lengths.reshape(-1, *[1] * (self.ndim - dim))

    def _adaptive_avg_pool(self, count: int, /, output_size: Any) -> Self:
        x = self.to(dtypes.widened(self.dtype))
        for dim, size in self._adaptive_sizes(count, output_size)[::-1]:
            windows, lengths = x._adaptive_windows(dim, size)
            own = self._iota(windows._shape[-1]) < lengths
            x = (windows.where(own, 0).sum(-1, True) / lengths).squeeze(-1)
        return x.to(self.dtype)

    def _adaptive_max_pool(
        self, count: int, /, output_size: Any, return_indices: bool = False
    ) -> Any:
        windows, places = self, self._places(count).expand(self._shape)
        for dim, size in self._adaptive_sizes(count, output_size):
            windows, places = (x._adaptive_windows(dim, size)[0] for x in (windows, places))
        return windows._largest(places, list(range(-count, 0)), return_indices)

    max_pool1d, avg_pool1d = partialmethod(_max_pool, 1), partialmethod(_avg_pool, 1)
    max_pool2d, avg_pool2d = partialmethod(_max_pool, 2), partialmethod(_avg_pool, 2)
    max_pool3d, avg_pool3d = partialmethod(_max_pool, 3), partialmethod(_avg_pool, 3)
    adaptive_max_pool1d = partialmethod(_adaptive_max_pool, 1)
    adaptive_max_pool2d = partialmethod(_adaptive_max_pool, 2)
    adaptive_max_pool3d = partialmethod(_adaptive_max_pool, 3)
    adaptive_avg_pool1d = partialmethod(_adaptive_avg_pool, 1)
    adaptive_avg_pool2d = partialmethod(_adaptive_avg_pool, 2)
    adaptive_avg_pool3d = partialmethod(_adaptive_avg_pool, 3)


def adaptive_places(size: Any, count: Any) -> tuple[dtypes.Array, dtypes.Array]:
    """The elements of each window, and how many of them differ."""
    if not (isinstance(size, int) and isinstance(count, int) and count > 0):
        fail(f"adaptive pooling takes fixed sizes where they don't divide, not {size} and {count}")
    starts, ends = np.arange(count) * size // count, -(-np.arange(1, count + 1) * size // count)
    steps = np.arange((ends - starts).max())
    return np.minimum(starts[:, None] + steps, ends[:, None] - 1), ends - starts
