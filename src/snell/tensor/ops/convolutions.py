"""Convolutions, with the arguments of `torch.nn.functional`: windows, a product and a sum."""

from collections.abc import Sequence
from functools import partialmethod
from typing import NamedTuple, Self

from snell.errors import ArgumentError, DTypeError
from snell.ir.dtypes import Scalar
from snell.ir.symbolic import Expr, Size, as_expr, ceil_div
from snell.tensor.base import as_shape, fail
from snell.tensor.ops.arithmetic import Operand
from snell.tensor.ops.placing import ZERO, Placing

Each = int | Sequence[int]  # one number for all spatial dims, or one for each


def each(value: Each, count: int, name: str, least: int = 1) -> list[int]:
    found = list(value) if isinstance(value, Sequence) else [value]
    found = found * count if len(found) == 1 else found
    if len(found) != count or not all(isinstance(x, int) and x >= least for x in found):
        fail(
            f"{name} takes {count} whole numbers, each {least} or more, not {value}", ArgumentError
        )
    return found


def span(size: Size, dilation: int) -> Expr:
    return (as_expr(size) - 1) * dilation + 1


class _Phases(NamedTuple):
    """Neighbouring phases of a stride, which each meet the same number of a kernel's taps."""

    first: int
    count: int  # type: ignore[assignment]
    taps: int


class Convolutions(Placing):
    __slots__ = ()

    def _windows(
        self,
        kernel: Sequence[int],
        stride: Sequence[int],
        dilation: Sequence[int],
        margins: Sequence[tuple[Size, Size]],
        fill: Scalar = 0,
    ) -> Self:
        """Over the last dims, which then count windows. Each window's own dims follow them."""
        first = self.ndim - len(kernel)
        for dim, (before, after) in enumerate(margins, first):
            self = self._pad(dim, as_expr(before), as_expr(after), fill)
        self = self._kept()
        for dim, (size, step, gap) in enumerate(zip(kernel, stride, dilation, strict=True), first):
            self = self.unfold(dim, span(size, gap).lo, step)
            self = self._slice(self.ndim - 1, ZERO, as_expr(size), gap)
        return self

    def _filters(self, count: int, weight: Operand, groups: int, transposed: bool) -> Self:
        """The weight as (groups, its first dim within a group, its second, *kernel)."""
        w = self._tensor(weight)
        if w.dtype != self.dtype:
            fail(f"convolution of {self.dtype} and {w.dtype}: cast one of them first", DTypeError)
        fits = self.ndim == w.ndim == count + 2 and groups > 0 and w._shape[0] % groups == 0
        if not fits or self._shape[1] != (w._shape[0] if transposed else w._shape[1] * groups):
            fail(f"a {count}-d convolution of {self.shape} in {groups} groups can't take {w.shape}")
        return w.unflatten(0, (groups, w._shape[0] // groups))

    def _biased(self, bias: Operand) -> Self:
        return self if bias is None else self + self._along(self._tensor(bias), self._shape, 1)

    def _in_channel_groups(self, groups: Size) -> Self:
        return self.unflatten(1, (groups, self._shape[1] // groups))

    def _correlate(self, filters: Self) -> Self:
        """Of windows, (batch, channels, *places, *kernel), and grouped filters."""
        count = filters.ndim - 3
        windows = self._in_channel_groups(filters._shape[0]).unsqueeze(2)
        spread = filters.reshape(*filters._shape[:3], *[1] * count, *filters._shape[3:])
        return windows._contract(spread, [3, *range(-count, 0)]).flatten(1, 2)

    def _conv(
        self,
        count: int,
        /,
        weight: Operand,
        bias: Operand = None,
        stride: Each = 1,
        padding: Each | str = 0,
        dilation: Each = 1,
        groups: int = 1,
    ) -> Self:
        if self.ndim == count + 1:
            return self[None]._conv(count, weight, bias, stride, padding, dilation, groups)[0]
        filters = self._filters(count, weight, groups, False)
        kernel, steps = each(filters.shape[3:], count, "a kernel"), each(stride, count, "stride")
        gaps = each(dilation, count, "dilation")
        if padding == "same" and max(steps) == 1:
            margins = [
                (n * (k - 1) // 2, (n * (k - 1) + 1) // 2)
                for k, n in zip(kernel, gaps, strict=True)
            ]
        elif isinstance(padding, str) and padding != "valid":
            fail(
                f"padding is numbers, 'valid', or with a stride of 1 'same': not {padding!r}",
                ArgumentError,
            )
        else:
            margins = [
                (n, n)
                for n in each(0 if isinstance(padding, str) else padding, count, "padding", 0)
            ]
        return self._windows(kernel, steps, gaps, margins)._correlate(filters)._biased(bias)

    def _conv_transpose(
        self,
        count: int,
        /,
        weight: Operand,
        bias: Operand = None,
        stride: Each = 1,
        padding: Each = 0,
        output_padding: Each = 0,
        groups: int = 1,
        dilation: Each = 1,
    ) -> Self:
        if self.ndim == count + 1:
            rest = weight, bias, stride, padding, output_padding, groups, dilation
            return self[None]._conv_transpose(count, *rest)[0]
        filters = self._filters(count, weight, groups, True)
        steps, gaps = each(stride, count, "stride"), each(dilation, count, "dilation")
        cuts, extras = (
            each(padding, count, "padding", 0),
            each(output_padding, count, "output_padding", 0),
        )
        sizes = [
            (self._shape[2 + n] - 1) * steps[n]
            + span(filters._shape[3 + n], gaps[n])
            - 2 * cuts[n]
            + extras[n]
            for n in range(count)
        ]
        return self._spread_out(filters, steps, cuts, gaps, sizes)._biased(bias)

    def _spread_out(
        self,
        filters: Self,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        sizes: Sequence[Size],
    ) -> Self:
        """The transpose of `_correlate`. No zeros are put between elements to be multiplied."""
        count, dims = len(stride), range(2, self.ndim)
        kernel = each(filters.shape[3:], count, "a kernel")
        if max(stride) == 1:
            for dim, size, cut, k, gap in zip(dims, sizes, padding, kernel, dilation, strict=True):
                self = self._placed(dim, (k - 1) * gap - cut, size + (k - 1) * gap)
            turned = filters.transpose(1, 2).flip(list(range(3, filters.ndim)))
            return self._windows(kernel, stride, dilation, ())._correlate(turned)
        if max(dilation) == 1:
            return self._by_phases(filters, stride, padding, sizes)
        x = self._in_channel_groups(filters._shape[0]).unsqueeze(3)[(..., *[None] * count)]
        spread = filters.reshape(*filters._shape[:3], *[1] * count, *kernel)
        y = x._contract(spread, [2]).flatten(1, 2)
        for n in reversed(range(count)):
            y = y._overlapped(2 + n, stride[n], dilation[n])._placed(2 + n, -padding[n], sizes[n])
        return y

    def _by_phases(
        self, filters: Self, stride: Sequence[int], padding: Sequence[int], sizes: Sequence[Size]
    ) -> Self:
        """Results that lie a stride apart have the same phase, and meet the same taps. So each
        phase is a plain correlation with a part of the kernel, and the phases are interleaved."""
        count = len(stride)
        firsts = [cut // step for cut, step in zip(padding, stride, strict=True)]
        lengths = [
            ceil_div(as_expr(size) + cut % step, step)
            for size, cut, step in zip(sizes, padding, stride, strict=True)
        ]
        y = self._phases(filters.transpose(1, 2), stride, firsts, lengths, [])
        y = y.permute(0, 1, *(dim for n in range(count) for dim in (2 + count + n, 2 + n)))
        for dim, size, cut, step in zip(range(2, self.ndim), sizes, padding, stride, strict=True):
            y = y.flatten(dim, dim + 1)._slice(dim, as_expr(cut % step), as_expr(size))
        return y

    def _phases(
        self,
        filters: Self,
        stride: Sequence[int],
        firsts: Sequence[int],
        lengths: Sequence[Expr],
        chosen: Sequence[_Phases],
    ) -> Self:
        """As (batch, channels, *phases, *places), for those chosen in the leading dims."""
        if (dim := len(chosen)) < len(stride):
            taps, longer = divmod(filters._shape[3 + dim].lo, stride[dim])
            kinds = _Phases(0, longer, taps + 1), _Phases(longer, stride[dim] - longer, taps)
            return self._joined(
                [
                    self._phases(filters, stride, firsts, lengths, [*chosen, kind])
                    for kind in kinds
                    if kind.count
                ],
                2 + dim,
            )
        counts, kernel = [x.count for x in chosen], [x.taps for x in chosen]
        groups, channels = filters._shape[:2]
        if 0 in kernel:
            shape = as_shape([self._shape[0], groups * channels, *counts, *lengths])
            return self._const(0, self.dtype, shape)
        most = [
            ceil_div(size, step).lo for size, step in zip(filters._shape[3:], stride, strict=True)
        ]
        for n, (first, length, taps) in enumerate(zip(firsts, lengths, most, strict=True)):
            self = self._placed(2 + n, taps - 1 - first, length + taps - 1)
        self = self._kept()
        for n, (phases, step) in enumerate(zip(chosen, stride, strict=True)):
            self = self._slice(2 + n, as_expr(most[n] - phases.taps), lengths[n] + phases.taps - 1)
            reach = (phases.taps - 1) * step + phases.count
            filters = filters.narrow(3 + n, phases.first, reach).unfold(3 + n, phases.count, step)
        filters = filters.flip(list(range(3, 3 + dim)))
        windows = self._windows(kernel, [1] * dim, [1] * dim, ())._in_channel_groups(groups)
        windows = windows[(slice(None), slice(None), *[None] * (1 + dim))]
        filters = filters.permute(0, 1, *range(3 + dim, 3 + 2 * dim), *range(2, 3 + dim))
        spread = filters.reshape(*filters._shape[: 3 + dim], *[1] * dim, *kernel)
        return windows._contract(spread, [3 + dim, *range(-dim, 0)]).flatten(1, 2)

    conv1d, conv2d, conv3d = (
        partialmethod(_conv, 1),
        partialmethod(_conv, 2),
        partialmethod(_conv, 3),
    )
    conv_transpose1d = partialmethod(_conv_transpose, 1)
    conv_transpose2d = partialmethod(_conv_transpose, 2)
    conv_transpose3d = partialmethod(_conv_transpose, 3)
