"""The three kinds of transform over several dims: complex, from real values, and back to them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from snell.fft import radices
from snell.fft.transform import Transform
from snell.ir.dtypes import Array, f16, f32, f64, widened
from snell.ir.graph import Op
from snell.ir.symbolic import minimum
from snell.tensor.complex.tensor import ComplexTensor
from snell.tensor.tensor import Tensor, arange

Lengths = Mapping[int, int]  # of the transform along each dim. The last may be halved


def factor(lengths: Lengths, power: float) -> float:
    """What a transform is scaled by, if it is divided by this power of its size."""
    return math.pow(math.prod(lengths.values()), -power)


def whole(x: Any, lengths: Lengths, sign: int, scale: float) -> ComplexTensor:
    if not lengths:
        return x if isinstance(x, ComplexTensor) else ComplexTensor(x, 0)
    pairs = _along(_pairs(x, lengths), lengths, sign, scale)
    return ComplexTensor._from_pairs(pairs.to(_part_type(x)))


def halved(x: Tensor, lengths: Lengths, sign: int, scale: float) -> ComplexTensor:
    """Of real values. The rest of the last dim would be the conjugate of its first half."""
    *others, (dim, length) = lengths.items()
    count = length // 2 + 1
    outputs = min(radices.whole_panels(count), length) if others else count
    pairs = Transform(length, outputs, sign, scale)(_pairs(x, lengths), dim)
    pairs = _along(pairs, dict(others), sign, 1).narrow(dim, 0, count)
    is_zero = arange(2).eq(1)
    for n, size in lengths.items():  # rounding would leave these a sign, and so another angle
        own = _own_conjugates(pairs.shape[n], size)
        is_zero = is_zero & own.reshape(-1, *[1] * (pairs.ndim - n - 1))
    return ComplexTensor._from_pairs(pairs.masked_fill(is_zero, 0).to(_part_type(x)))


def from_half(x: Any, lengths: Lengths, sign: int, scale: float) -> Tensor:
    """Real values. A frequency also stands for its conjugate, unless it is its own."""
    *others, (dim, length) = lengths.items()
    pairs = _along(_pairs(x, {**lengths, dim: length // 2 + 1}), dict(others), sign, 1)
    count = pairs.shape[dim]
    weights = np.full((count, *[1] * (pairs.ndim - dim - 2), 2), 2, pairs.dtype.numpy)
    weights[_own_conjugates(count, length)] = 1, 0
    pairs = pairs * weights[..., : pairs.shape[-1]]
    return Transform(length, length, sign, scale, parts=1)(pairs, dim).squeeze(-1).to(_part_type(x))


def _own_conjugates(count: int, length: int) -> Array:
    """Which of the first frequencies are."""
    found: Array = 2 * np.arange(count) % length == 0
    return found


def _along(pairs: Tensor, lengths: Lengths, sign: int, scale: float) -> Tensor:
    """The last dim comes first, since its results then give the others their vectors."""
    for n, dim in enumerate(sorted(lengths, reverse=True)):
        pairs = Transform(lengths[dim], lengths[dim], sign, 1 if n else scale)(pairs, dim)
    return pairs


def _part_type(x: Any) -> Any:
    return x.real.dtype if x.real.dtype in (f16, f64) else f32


def _pairs(x: Any, lengths: Lengths) -> Tensor:
    """Cut to the lengths, with the parts last. A real tensor has only one."""
    is_real = not isinstance(x, ComplexTensor) or _is_zero(x.imag)
    pairs: Tensor = x.real._kept().unsqueeze(-1) if is_real else x._pairs()
    for dim, length in lengths.items():
        pairs = pairs.narrow(dim, 0, minimum(pairs.shape[dim], length))
        pairs = pairs._placed(dim, 0, max(pairs._shape[dim].hi, 1))
    return pairs.to(widened(_part_type(x)))


def _is_zero(x: Tensor) -> bool:
    return x._node.op is Op.CONST and x._node.attrs[0] == 0
