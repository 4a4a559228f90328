"""Moves arrays into the layouts that the compiler chose, and back."""

import math
from collections.abc import Sequence

import numpy as np

from snell.compiler.kernel.layout import Layout
from snell.ir.dtypes import Array, DType
from snell.ir.symbolic import as_expr


def pack(layout: Layout, array: Array, into: Array) -> None:
    """Write a plain array into the bytes of a buffer with this layout."""
    padded, split, order = _split(layout, array.shape)
    raw = array.view(f"u{array.itemsize}")
    if array.dtype == np.bool_:  # any byte but zero is true, and kernels take it to be 1
        raw = np.asarray(raw != 0).view(np.uint8)
    if list(raw.shape) != padded:
        raw = np.pad(raw, [(0, p - n) for p, n in zip(padded, raw.shape, strict=True)])
    raw = raw.reshape(split).transpose(order)
    if not layout.packed:
        return _copy(raw, into[: raw.nbytes].view(raw.dtype).reshape(raw.shape))
    bits, field = layout.packed, np.empty(raw.shape[:-1], np.uint8)
    planes = into[: layout.planes * field.size].reshape(layout.planes, *field.shape)
    planes[:] = 0
    for n in range(raw.shape[-1]):
        plane, shift = divmod(n * bits, 8)
        _copy(raw[..., n], field)
        field &= (1 << bits) - 1
        planes[plane] |= field * (1 << shift)
        if shift + bits > 8:
            planes[plane + 1] |= field >> 8 - shift


def unpack(layout: Layout, data: Array, shape: Sequence[int], dtype: DType) -> Array:
    """The plain array that a buffer with this layout holds."""
    padded, split, order = _split(layout, shape)
    if layout.packed:
        bits, count, fields = layout.packed, split[order[-1]], []
        planes = data[: math.prod(padded) * bits // 8].reshape(layout.planes, -1)
        for plane, shift in (divmod(n * bits, 8) for n in range(count)):
            above = planes[plane + 1] << 8 - shift if shift + bits > 8 else 0
            fields.append((planes[plane] >> shift | above) & (1 << bits) - 1)
        data = np.stack(fields, -1).ravel()
    raw = data[: math.prod(padded) * dtype.itemsize].view(dtype.numpy)
    raw = raw.reshape([split[n] for n in order]).transpose(np.argsort(order)).reshape(padded)
    return np.array(raw[tuple(map(slice, shape))])


def _split(layout: Layout, shape: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
    """The padded shape, that shape cut into digits, and where each of ours is among those."""
    sizes = [size.lo for size in layout.sizes(tuple(map(as_expr, shape)))]
    size_of = dict(zip(layout.digits, sizes, strict=True))
    natural = sorted(layout.digits, key=lambda digit: (digit[0], -digit[1]))
    padded = [max(size_of[x] * x[1] for x in natural if x[0] == d) for d in range(len(shape))]
    return padded, [size_of[x] for x in natural], [natural.index(x) for x in layout.digits]


def _copy(source: Array, target: Array) -> None:
    if source.ndim and source.strides[-1] == 1 and source.shape[-1] in (2, 4, 8):
        # NumPy moves one word much faster than its bytes.
        source, target = (x.view(f"u{x.shape[-1]}") for x in (source, target))
    np.copyto(target, source)
