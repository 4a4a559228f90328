"""Operators that read between the elements of a tensor."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from snell.ir import dtypes
from snell.ir.symbolic import Expr, as_expr
from snell.onnx.sizes import questions
from snell.onnx.sizes.questions import Given, dims, fitted, numbers, size
from snell.onnx.tables.pointwise import widely
from snell.onnx.tables.registry import operator
from snell.onnx.tables.views import axis_of
from snell.onnx.tables.windows import Numbers, Windows
from snell.tensor.ops import sampling
from snell.tensor.tensor import Tensor, where

MOST_TRIED = 1 << 22  # sizes, at which a fraction is compared with the float that it stands for
ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda x: (x - 0.5).ceil(),
    "round_prefer_ceil": lambda x: (x + 0.5).floor(),
    "floor": Tensor.floor,
    "ceil": Tensor.ceil,
}


@dataclass(frozen=True)
class _Axis:
    """How one is resized. Positions are computed in f32, as ONNX Runtime does."""

    old: Expr
    new: Expr
    factor: float | None  # or else the ratio of the sizes
    region: tuple[float, float]

    @property
    def scale(self) -> Tensor:
        old, new = (Tensor._tensor(x, dtypes.f32) for x in (self.old, self.new))
        return new / old if self.factor is None else Tensor._tensor(self.factor, dtypes.f32)

    def sources(self, mode: str) -> Tensor:
        """The fractional index that each result is read at."""
        at, old, new = (
            Tensor._tensor(x, dtypes.f32) for x in (Tensor._iota(self.new), self.old, self.new)
        )
        centred, (start, end) = (at + 0.5) / self.scale - 0.5, self.region
        match mode:
            case "half_pixel":
                return centred
            case "half_pixel_symmetric":
                return centred + old / 2 * (1 - new / (old * self.scale))
            case "pytorch_half_pixel":
                return centred.where(new > 1, 0)
            case "asymmetric":
                return at / self.scale
            case "tf_half_pixel_for_nn":
                return (at + 0.5) / self.scale
            case "align_corners":
                return (at * (old - 1) / (new - 1)).where(new > 1, 0)
            case "tf_crop_and_resize":
                spread = (old - 1) * start + at * (end - start) * (old - 1) / (new - 1)
                return where(new > 1, spread, (old - 1) * ((start + end) / 2))
        raise NotImplementedError(f"it has no transformation {mode!r}")


@functools.lru_cache(maxsize=256)
def _fraction(factor: float, unit: int, highest: int) -> Fraction | None:
    """One that scales all multiples of the unit, up to the highest, as the f32 does."""
    simple = Fraction(factor).limit_denominator(1 << 12)
    tried = np.arange(0, min(highest, MOST_TRIED) + 1, unit)
    rounded = np.floor(tried.astype(np.float32) * np.float32(factor))
    return (
        simple if np.array_equal(rounded, tried * simple.numerator // simple.denominator) else None
    )


def _scaled(old: Expr, factor: float) -> Expr:
    if old.leaves and (simple := _fraction(factor, math.gcd(*old.terms.values()), old.hi)):
        return old * simple.numerator // simple.denominator
    return size((Tensor._tensor(old, dtypes.f32) * factor).floor().long())


def _is_given(x: Any) -> bool:
    return x is not None and (not isinstance(x, Tensor) or x.numel() != 0)


def _axes(
    olds: list[Expr], roi: Any, scales: Any, sizes: Any, policy: str, is_cropped: bool
) -> list[_Axis]:
    corners = numbers(roi) if is_cropped else [0.0] * len(olds) + [1.0] * len(olds)
    regions = zip(corners[: len(olds)], corners[len(olds) :], strict=True)
    factors: list[Any] = [None] * len(olds)
    if not _is_given(sizes):
        factors = numbers(scales)
        news = [_scaled(*x) for x in zip(olds, factors, strict=True)]
    elif policy == "stretch":
        news = questions.sizes(sizes)
    else:
        lengths = [dims().fixed(x) for x in olds]
        ratios = [new / old for new, old in zip(numbers(sizes), lengths, strict=True)]
        factors = [{"not_larger": min, "not_smaller": max}[policy](ratios)] * len(olds)
        news = [as_expr(math.floor(factors[0] * x + 0.5)) for x in lengths]
    return [_Axis(*x) for x in zip(olds, news, factors, regions, strict=True)]


def _repeats(axis: _Axis, transformation: str, rounding: str) -> int | None:
    """How often the nearest elements are simply repeated, if they are."""
    times = axis.new // axis.old if axis.old.lo else as_expr(0)
    is_whole = (
        times.is_constant and times * axis.old == axis.new and axis.factor in (None, times.lo)
    )
    is_centred = "half_pixel" in transformation and "tf" not in transformation
    is_even = (
        rounding.startswith("round")
        if is_centred
        else (transformation, rounding) == ("asymmetric", "floor")
    )
    return times.lo if is_whole and is_even else None


def _interpolated(
    x: Tensor,
    dim: int,
    axis: _Axis,
    at: Tensor,
    taps: int,
    slope: float,
    antialias: int,
    excludes: int,
) -> Tensor:
    """When it shrinks with `antialias`, the filter is stretched to take in every element."""
    stretch = 1.0
    if antialias:
        stretch = max(1 / (axis.factor or dims().fixed(axis.new) / dims().fixed(axis.old)), 1)
    reach = math.ceil(taps / 2 * stretch)
    if taps == 2 and not (antialias or excludes):
        at = at.clamp(0, axis.old - 1)
    places = at.floor()[:, None] + Tensor._iota(as_expr(2 * reach), 1 - reach).float()
    weights = ((places - at[:, None]) / stretch)._filter(taps, slope)
    if excludes:
        weights = weights.where((places >= 0) & (places < axis.old), 0)
    if excludes or antialias:
        weights = weights / weights.sum(1, True)
    picked = x.index_select(dim, places.long().clamp(0, axis.old - 1).flatten())
    picked = picked.unflatten(dim, places._shape)
    return (picked * Tensor._along(weights, picked._shape, dim)).sum(dim + 1)


@operator("Resize")
def _resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Given | None = None,
    sizes: Tensor | None = None,
    *,
    opset: int,
    antialias: int = 0,
    axes: Numbers = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    transformation = coordinate_transformation_mode
    if opset < 11:
        scales, transformation = scales if roi is None else roi, "asymmetric"
    along = [axis_of(n, x.ndim) for n in axes or range(x.ndim)]
    is_cropped = transformation == "tf_crop_and_resize"
    olds = [x._shape[n] for n in along]
    own = _axes(olds, roi, scales, sizes, keep_aspect_ratio_policy, is_cropped)
    y = x if mode == "nearest" else widely(x) if x.dtype.is_float else x.float()
    for dim, axis in reversed(list(zip(along, own, strict=True))):
        if axis.new == axis.old and axis.factor in (None, 1) and axis.region == (0, 1):
            continue
        at = axis.sources(transformation)
        rounding = nearest_mode if opset >= 11 else "ceil" if (axis.factor or 1) < 1 else "floor"
        if mode != "nearest":
            taps = {"linear": 2, "bilinear": 2, "cubic": 4}[mode]
            y = _interpolated(y, dim, axis, at, taps, cubic_coeff_a, antialias, exclude_outside)
        elif times := _repeats(axis, transformation, rounding):
            y = y.repeat_interleave(times, dim)
        else:
            y = y.index_select(dim, ROUNDINGS[rounding](at).long().clamp(0, axis.old - 1))
        if is_cropped:
            is_outside = Tensor._along((at < 0) | (at > axis.old - 1), y._shape, dim)
            y = y.masked_fill(is_outside, extrapolation_value)
    return y.to(x.dtype)


@operator("Upsample")
def _upsample(x: Tensor, scales: Given, mode: str = "nearest") -> Tensor:
    return _resize(x, None, scales, opset=9, mode=mode)


@operator("GridSample")
def _grid_sample(
    x: Tensor,
    grid: Tensor,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    mode = mode.removeprefix("bi")
    if mode not in sampling.MODES or padding_mode not in sampling.PADDINGS:
        raise NotImplementedError(f"it has no mode {mode!r} with {padding_mode!r}")
    grid = fitted(grid, [x._shape[0], *[None] * (grid.ndim - 1)])
    y: Tensor = sampling.grid_sample(x, grid, mode, padding_mode, bool(align_corners))
    return y.to(x.dtype)


@operator("DeformConv")
def _deformable(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Numbers = None,
    group: int = 1,
    kernel_shape: Numbers = None,
    offset_group: int = 1,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Tensor:
    kernel = [dims().fixed(n) for n in w._shape[2:]]
    own, count = Windows.of(x._shape[2:], kernel, strides, dilations, pads, "NOTSET"), len(kernel)
    places = own.counts()

    def by_window(y: Tensor) -> Tensor:
        """From (batch, groups, *kernel, *places), as (batch, channels, *places, *kernel)."""
        y = y.movedim(list(range(2, 2 + count)), own.own_dims)
        return y.repeat_interleave(x._shape[1] // offset_group, 1)

    shifts = fitted(widely(offsets), places).unflatten(1, (offset_group, *kernel, count))
    shape, along = (*x._shape[:2], *places, *map(as_expr, kernel)), []
    for n in range(count):
        start = Tensor._positions(shape, 2 + n) * own.strides[n] - own.margins[n][0]
        at = start + Tensor._positions(shape, 2 + count + n) * own.dilations[n]
        along.append(sampling.taps(by_window(shifts.select(2 + count, n)) + at, own.sizes[n]))
    first, *rest = sampling.weighted(x, [Tensor._positions(shape, n) for n in range(2)], along)
    windows: Tensor = sum(rest, first)
    if mask is not None:
        windows = windows * by_window(fitted(mask, places).unflatten(1, (offset_group, *kernel)))
    return windows.to(x.dtype)._correlate(x._filters(count, w, group, False))._biased(bias)


@operator("RoiAlign")
def _align_regions(
    x: Tensor,
    rois: Tensor,
    images: Tensor,
    *,
    opset: int,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    is_shifted = coordinate_transformation_mode != "output_half_pixel" and opset >= 16
    corners, bins = widely(rois) * spatial_scale - 0.5 * is_shifted, (output_height, output_width)
    starts = corners[:, 1], corners[:, 0]
    lengths = [corners[:, 3 - n] - start for n, start in enumerate(starts)]
    steps = [(y if is_shifted else y.maximum(1)) / n for y, n in zip(lengths, bins, strict=True)]
    counts = [
        Tensor._tensor(float(sampling_ratio)).expand(y._shape) if sampling_ratio else y.ceil()
        for y in steps
    ]
    most = [sampling_ratio or size(y.pad((0, 1), value=1).amax().long()) for y in counts]
    shape = tuple(map(as_expr, (rois._shape[0], x._shape[1], *bins, *most)))
    along, are_taken = [], []
    for n, length in enumerate(x._shape[2:]):
        start, step, count = (Tensor._along(y[n], shape, 0) for y in (starts, steps, counts))
        sample = Tensor._positions(shape, 4 + n)
        at = start + Tensor._positions(shape, 2 + n) * step + (sample + 0.5) * step / count
        is_near = (at >= -1) & (at <= length) & (sample < count)
        along.append(
            [
                y._replace(is_inside=y.is_inside & is_near)
                for y in sampling.taps(at, length, padding="border")
            ]
        )
        are_taken.append(sample < count)
    image = Tensor._along(fitted(images, shape[:1]), shape, 0)
    first, *rest = sampling.weighted(x, [image, Tensor._positions(shape, 1)], along)
    if mode == "max":
        tops: Tensor = functools.reduce(Tensor.maximum, rest, first)
        return tops.where(are_taken[0] & are_taken[1], -math.inf).amax([4, 5]).to(x.dtype)
    samples = (counts[0] * counts[1]).maximum(1)[:, None, None, None]
    values: Tensor = sum(rest, first)
    return (values.sum([4, 5]) / samples).to(x.dtype)
