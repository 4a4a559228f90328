"""Convolutions and pooling. A margin may differ on the two sides, and may follow from a size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from snell.errors import ShapeError
from snell.ir import dtypes
from snell.ir.graph import Combiner
from snell.ir.symbolic import Expr, as_expr, ceil_div, maximum, minimum, product
from snell.onnx.sizes.questions import dims, fitted, numbers, sizes
from snell.onnx.tables import integers
from snell.onnx.tables.integers import Coded
from snell.onnx.tables.pointwise import widely
from snell.onnx.tables.registry import operator, table
from snell.onnx.tables.views import padded
from snell.tensor.ops.convolutions import span
from snell.tensor.tensor import Tensor

Numbers = Sequence[int] | None


@dataclass(frozen=True)
class Windows:
    """Where they lie along the dims after the batch and the channels."""

    sizes: tuple[Expr, ...]
    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    margins: Sequence[tuple[Expr, Expr]]
    ceil_mode: bool = False

    @classmethod
    def of(
        cls,
        sizes: Sequence[Expr],
        kernel: Sequence[int],
        strides: Numbers,
        dilations: Numbers,
        pads: Numbers,
        auto_pad: str,
        ceil_mode: int = 0,
    ) -> Self:
        count = len(kernel)
        steps, gaps, given = (
            strides or [1] * count,
            dilations or [1] * count,
            pads or [0] * 2 * count,
        )
        if not len(sizes) == len(steps) == len(gaps) == count or min(*kernel, *steps, *gaps) < 1:
            raise ShapeError(
                f"a window of {list(kernel)} by {list(steps)} doesn't fit {list(sizes)}"
            )
        margins = [
            (as_expr(a), as_expr(b)) for a, b in zip(given[:count], given[count:], strict=True)
        ]
        if auto_pad.startswith("SAME"):
            reaches = zip(sizes, steps, map(span, kernel, gaps), strict=True)
            wholes = (maximum(reach - 1 - (size - 1) % step, 0) for size, step, reach in reaches)
            margins = [_halves(x, auto_pad == "SAME_UPPER") for x in wholes]
        return cls(tuple(sizes), kernel, steps, gaps, margins, bool(ceil_mode))

    def counts(self) -> list[Expr]:
        """With `ceil_mode` the last window may overhang, but not start in the margin."""
        found = []
        for n, (size, (before, after)) in enumerate(zip(self.sizes, self.margins, strict=True)):
            room, step = size + before + after - self._span(n), self.strides[n]
            last = minimum(ceil_div(room, step), (size + before - 1) // step)
            found.append((last if self.ceil_mode else room // step) + 1)
        return found

    def _span(self, n: int) -> Expr:
        return span(self.kernel[n], self.dilations[n])

    def over(self, x: Tensor, fill: Any = 0, beyond: Any = None) -> Tensor:
        """The last dims count windows, and each window's own dims follow. What overhangs the
        margin is `beyond`, or else the fill."""
        first, counts = x.ndim - len(self.kernel), self.counts()
        for n, margin in enumerate(self.margins):
            x = padded(x, first + n, *margin, fill)
            if self.ceil_mode:
                reach = (counts[n] - 1) * self.strides[n] + self._span(n)
                x = x._placed(first + n, 0, reach, fill if beyond is None else beyond)
        return x._windows(self.kernel, self.strides, self.dilations, ())

    @property
    def own_dims(self) -> list[int]:
        return list(range(-len(self.kernel), 0))


def _halves(whole: Expr, is_more_after: bool) -> tuple[Expr, Expr]:
    less = whole // 2
    return (less, whole - less) if is_more_after else (whole - less, less)


def _kernel(w: Tensor) -> list[int]:
    return [dims().fixed(size) for size in w._shape[2:]]


def _with_channels(x: Tensor, count: Expr) -> Tensor:
    return fitted(x, [count, *[None] * (x.ndim - 2)])


def by_channel(x: Any, rank: int) -> Any:
    """One value, or one for each channel of a result of that rank."""
    return x.reshape(-1, *[1] * (rank - 2)) if isinstance(x, Tensor) else x


@operator("Conv")
def convolve(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Numbers = None,
    group: int = 1,
    kernel_shape: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Tensor:
    windows = Windows.of(x._shape[2:], _kernel(w), strides, dilations, pads, auto_pad)
    if pair := integers.sources(x, w, weight_dim=0):
        y = convolve_codes(*pair, windows, group).float()
        return y.mul(by_channel(pair[0].scale * pair[1].scale, x.ndim))._biased(bias)
    x, w = _with_channels(x, w._shape[1] * group), fitted(w, windows.kernel)
    return windows.over(x)._correlate(x._filters(x.ndim - 2, w, group, False))._biased(bias)


def convolve_codes(a: Coded, b: Coded, windows: Windows, group: int) -> Tensor:
    """In i32. The margins hold the zero point, so they add nothing."""
    b, rank = b.signed(), a.codes.ndim
    x = _with_channels(a.codes, b.codes._shape[1] * group)
    zero = a.zero.reshape(()) if isinstance(a.zero, Tensor) else a.zero
    filters = x.int()._filters(rank - 2, b.codes.int(), group, False)
    around = windows.over(x, zero).int()
    x_ones = Tensor._const(
        1, dtypes.i32, (as_expr(1), x._shape[1], *[as_expr(1)] * (rank - 2), *filters._shape[3:])
    )
    w_ones = Tensor._const(1, dtypes.i32, filters._shape).narrow(1, 0, 1)

    def contract(windows: Tensor, own: Tensor) -> Tensor:
        y = windows._correlate(own)
        return y.repeat_interleave(filters._shape[1], 1) if own is w_ones and group > 1 else y

    zeros = zero, by_channel(b.zero, rank)
    return integers.products(contract, around, filters, zeros, (x_ones, w_ones))


@operator("ConvTranspose")
def _convolve_transposed(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Numbers = None,
    group: int = 1,
    kernel_shape: Numbers = None,
    output_padding: Numbers = None,
    output_shape: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Tensor:
    own = Windows.of(x._shape[2:], _kernel(w), strides, dilations, pads, "NOTSET")
    x, count = _with_channels(x, w._shape[0]), len(own.kernel)
    cuts, wanted = [], []
    for n, (size, (before, after)) in enumerate(zip(own.sizes, own.margins, strict=True)):
        full = (
            (size - 1) * own.strides[n]
            + own._span(n)
            + (output_padding[n] if output_padding else 0)
        )
        length = full - before - after
        if output_shape or auto_pad.startswith("SAME"):
            length = as_expr(output_shape[n - count]) if output_shape else size * own.strides[n]
            before, _ = _halves(
                as_expr(max(dims().fixed(full - length), 0)), auto_pad == "SAME_UPPER"
            )
        cuts.append(before.lo)
        wanted.append(length)
    filters = x._filters(count, fitted(w, own.kernel), group, True)
    return x._spread_out(filters, own.strides, cuts, own.dilations, wanted)._biased(bias)


@operator("MaxPool")
def _max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    outputs: int,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Numbers = None,
    pads: Numbers = None,
    storage_order: int = 0,
    strides: Numbers = None,
) -> Any:
    own = Windows.of(x._shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    windows = own.over(x, Combiner.MAX.identity(x.dtype))
    if outputs == 1:
        return windows.amax(own.own_dims)
    top, at = windows._largest(own.over(x._places(len(own.kernel)), -1), own.own_dims, True)
    if storage_order:
        columns_first = Tensor._iota(product(own.sizes)).reshape(own.sizes[::-1]).T
        at = columns_first.flatten().gather_nd([at])
    planes = Tensor._iota(product(x._shape[:2])).reshape(x._shape[:2])
    return top, at + Tensor._along(planes, top._shape, 0) * product(own.sizes)


@operator("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Tensor:
    own = Windows.of(x._shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if ceil_mode and count_include_pad and max(own.dilations) > 1:
        raise NotImplementedError(
            "with ceil_mode, count_include_pad and dilations together, ONNX's tests and ONNX"
            " Runtime differ on what a window that overhangs is divided by"
        )
    counts: Any = math.prod(kernel_shape)
    if ceil_mode or (not count_include_pad and any(size != 0 for x in own.margins for size in x)):
        ones = Tensor._const(1, dtypes.f32, own.sizes)
        counts = own.over(ones, count_include_pad, 0).sum(own.own_dims)
    return own.over(widely(x)).sum(own.own_dims).div(counts).to(x.dtype)


@operator("LpPool")
def _norm_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Numbers = None,
    p: int = 2,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Tensor:
    own = Windows.of(x._shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return own.over(x).norm(p, own.own_dims)


def _places(x: Tensor) -> Tensor:
    """With one more dim, so that there is something to reduce."""
    return x.flatten(2) if x.ndim > 2 else x.unsqueeze(2)


def _pooled(y: Tensor, x: Tensor) -> Tensor:
    return y.reshape(*x._shape[:2], *[1] * (x.ndim - 2))


def global_average(x: Tensor) -> Tensor:
    return x.mean(range(2, x.ndim), True) if x.ndim > 2 else x


table(
    {
        "GlobalAveragePool": global_average,
        "GlobalMaxPool": lambda x: _pooled(_places(x).amax(2), x),
        "GlobalLpPool": lambda x, p=2: _pooled(_places(x).norm(p, 2), x),
    }
)


@operator("MaxUnpool")
def _unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Numbers = None,
    strides: Numbers = None,
) -> Tensor:
    own = Windows.of(x._shape[2:], kernel_shape, strides, None, pads, "NOTSET")
    each = zip(own.sizes, own.strides, own.kernel, own.margins, strict=True)
    shape = [*x._shape[:2], *((n - 1) * step + k - a - b for n, step, k, (a, b) in each)]
    shape = shape if output_shape is None else sizes(output_shape)
    blank = Tensor._const(0, x.dtype, (product(shape),))
    return blank.scatter_nd([indices.flatten()], x.flatten()).reshape(shape)


@operator("Col2Im")
def _fold(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    dilations: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Tensor:
    own = Windows.of(sizes(image_shape), numbers(block_shape), strides, dilations, pads, "NOTSET")
    count, counts = len(own.kernel), own.counts()
    y = fitted(x, [product(counts)]).unflatten(2, counts).unflatten(1, (-1, *own.kernel))
    y = y.movedim(list(range(2, 2 + count)), own.own_dims)
    for n in reversed(range(count)):
        y = y._overlapped(2 + n, own.strides[n], own.dilations[n])
        y = y._placed(2 + n, -own.margins[n][0], own.sizes[n])
    return y
