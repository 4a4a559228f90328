"""`interpolate`: along one dim after another, each result is a weighted sum of a few elements."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from snell.errors import ArgumentError
from snell.ir import dtypes
from snell.ir.dtypes import DType
from snell.ir.symbolic import Expr, as_expr
from snell.tensor.base import as_size, fail
from snell.tensor.ops.pooling import Pooling

NEAREST = "nearest", "nearest-exact"
TAPS = {"linear": 2, "bilinear": 2, "trilinear": 2, "bicubic": 4}


@dataclass(frozen=True)
class Resizing:
    """Of one dim. Positions follow `factor` where it is given, and else the ratio of the sizes."""

    old: Expr
    new: Expr
    factor: float | None
    mode: str
    align_corners: bool
    antialias: bool = False


class Resampling(Pooling):
    __slots__ = ()

    def interpolate(
        self,
        size: Any = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
        antialias: bool = False,
    ) -> Self:
        count, given = self.ndim - 2, scale_factor if size is None else size
        values: list[Any] = list(given) if isinstance(given, Sequence) else [given] * count
        if (size is None) == (scale_factor is None) or len(values) != count or count < 1:
            fail(
                f"interpolating shape {self.shape} takes a size or a scale_factor for {count} dims"
            )
        if mode not in (*NEAREST, *TAPS, "area") or (antialias and mode not in TAPS):
            fail(f"there is no mode {mode!r}{' with antialias' * antialias}", ArgumentError)
        olds = self._shape[2:]
        news = [
            as_size(x) if size is not None else _scaled(n, x)
            for n, x in zip(olds, values, strict=True)
        ]
        if mode == "area":
            return self._adaptive_avg_pool(count, [x if x.leaves else x.lo for x in news])
        factors = values if size is None and not recompute_scale_factor else [None] * count
        return self._resized(
            [
                Resizing(*x, mode, bool(align_corners), antialias)
                for x in zip(olds, news, factors, strict=True)
            ]
        )

    def _resized(self, resizings: Sequence[Resizing]) -> Self:
        is_nearest = resizings[0].mode in NEAREST
        if not (is_nearest or self.dtype.is_float):
            fail(f"mode {resizings[0].mode!r} needs floats, not {self.dtype}")
        x = self if is_nearest else self.to(dtypes.widened(self.dtype))
        for dim, how in reversed(list(enumerate(resizings, 2))):
            if how.antialias and how.new == how.old:  # whatever the factor, as in PyTorch
                continue
            times = how.new // how.old
            if (
                is_nearest
                and times * how.old == how.new
                and how.factor in (None, times.lo)
                and times.is_constant
            ):
                x = x.repeat_interleave(times, dim)
                continue
            places, weights = self._taps(how, self.dtype)
            x = x.index_select(dim, places.flatten())
            if weights is not None:
                x = x.unflatten(dim, places._shape)
                weights = self._along(weights, x._shape, dim)
                x = (x * weights).where(weights.ne(0) if how.antialias else True, 0).sum(dim + 1)
        return x.to(self.dtype)

    @classmethod
    def _taps(cls, how: Resizing, dtype: DType) -> tuple[Self, Self | None]:
        """The elements that each result reads, and their weights, rounded as PyTorch does."""
        real = dtypes.f64 if dtype == dtypes.f64 and how.mode not in NEAREST else dtypes.f32
        at, old, new = (cls._tensor(x, real) for x in (cls._iota(how.new), how.old, how.new))
        if how.align_corners:
            scale = cls._select(new > 1, (old - 1) / (new - 1), 0)
        else:
            scale = cls._tensor(1 / how.factor, real) if how.factor else old / new
        if how.mode in NEAREST:
            source = (at + 0.5 * (how.mode != "nearest")) * scale
            return source.to(dtypes.i64).minimum(how.old - 1)[:, None], None
        if how.antialias:
            return cls._wide_taps(how, (at + 0.5) * scale, scale.maximum(1))
        source, taps = at * scale if how.align_corners else (at + 0.5) * scale - 0.5, TAPS[how.mode]
        if taps == 2:
            source = cls._select(old.eq(new), at, source.maximum(0))
        left = source.floor().minimum(old - 1)
        steps = cls._iota(as_expr(taps), 1 - taps // 2)
        distances = (source - left).clamp(0, 1)[:, None] - steps
        places = (left.to(dtypes.i64)[:, None] + steps).clamp(0, how.old - 1)
        return places, distances._filter(taps, -0.75)

    @classmethod
    def _wide_taps(cls, how: Resizing, centres: Self, stretch: Self) -> tuple[Self, Self]:
        """When it shrinks, the filter is stretched to take in every element."""
        if how.old.leaves or how.new.leaves:
            fail("antialias takes fixed sizes")
        taps, old = TAPS[how.mode], how.old.lo
        most = max(old / max(how.new.lo - how.align_corners, 1), 1 / (how.factor or 1), 1)
        first, end = (
            (centres + stretch * x + 0.5).to(dtypes.i64)[:, None] for x in (-taps / 2, taps / 2)
        )
        places = first.maximum(0) + cls._iota(as_expr(min(math.ceil(taps * most) + 1, old)))
        weights = ((places - centres[:, None] + 0.5) / stretch)._filter(taps, -0.5)
        weights = weights.where(places < end.minimum(old), 0)
        total = weights.sum(1, True)
        return places.minimum(old - 1), weights / total.where(total.ne(0), 1)

    def _filter(self, taps: int, slope: float) -> Self:
        """The weight at each distance: a triangle, or Keys's cubic."""
        self = self.__abs__()
        if taps == 2:
            return (1 - self).maximum(0)
        near = ((slope + 2) * self - (slope + 3)) * self * self + 1
        far = (((self - 5) * self + 8) * self - 4) * slope
        return self._select(self <= 1, near, far.where(self < 2, 0))


def _scaled(size: Expr, factor: float) -> Expr:
    if size.is_constant:
        return as_expr(math.floor(size.lo * factor))
    top, bottom = float(factor).as_integer_ratio()
    if bottom > 1024:
        fail(f"scale_factor {factor} isn't an exact fraction, so size {size} must be fixed")
    return size * top // bottom
