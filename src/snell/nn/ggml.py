"""GGML's block types, from their bytes. Each is read once, at load time, into fields of its own."""

from collections.abc import Callable
from dataclasses import dataclass

import snell
from snell import DType, Tensor
from snell.ir.dtypes import u2, u3, u4, u5, u6
from snell.nn.formats import Mxfp4, look_up
from snell.nn.quantised import Quantised, in_blocks

_IQ4 = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113


@dataclass(frozen=True, eq=False, kw_only=True)
class Shifted(Quantised):
    minima: Tensor

    @property
    def offsets(self) -> Tensor:
        return self.minima.float()


@dataclass(frozen=True, eq=False, kw_only=True)
class Grouped(Quantised):
    """A K-quant. Its scales are integers, which an f16 for each 256 elements multiplies."""

    group_scales: Tensor

    def _times_groups(self, groups: Tensor, own: Tensor) -> Tensor:
        return groups.float().repeat_interleave(own.shape[-1] // groups.shape[-1], -1) * own.float()

    @property
    def factors(self) -> Tensor:
        return self._times_groups(self.group_scales, self.scales)


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupedShifted(Grouped):
    minima: Tensor
    group_minima: Tensor  # negated, so that the offset is added

    @property
    def offsets(self) -> Tensor:
        return self._times_groups(self.group_minima, self.minima)


class Q2K(GroupedShifted):
    """Its scales and minima are the halves of the same bytes."""

    @property
    def factors(self) -> Tensor:
        return self._times_groups(self.group_scales, self.scales.to(snell.u32) & 15)

    @property
    def offsets(self) -> Tensor:
        return self._times_groups(self.group_minima, self.minima.to(snell.u32) >> 4)


class Q3K(Grouped):
    """Two blocks share a row of codes, since eight steps of three bits fill whole bytes."""

    @property
    def integers(self) -> Tensor:
        return super().integers.unflatten(-1, (2, -1)).flatten(-3, -2)


class NonLinear(Quantised):
    @property
    def integers(self) -> Tensor:
        return look_up(_IQ4, self.codes)


class GroupedNonLinear(Grouped, NonLinear):
    pass


# Each of these takes bytes of the shape (..., blocks in the file, some of a block's bytes).


def _fields(raw: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes hold the lowest fields of so many elements, then the next lowest."""
    runs = raw.unflatten(-1, (-1, run))
    fields = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return snell.stack(fields, -2).flatten(-3)


def _codes(values: Tensor, dtype: DType, block: int = 32) -> Tensor:
    return values.flatten(-2).unflatten(-1, (-1, block)).to(dtype)


def _half(raw: Tensor) -> Tensor:
    return (raw[..., 0].to(snell.u16) + (raw[..., 1].to(snell.u16) << 8)).view(snell.f16)


def _bytes(raw: Tensor, dtype: DType = snell.i8) -> Tensor:
    """An operation, since a mere view would keep all of the file's bytes."""
    return raw.flatten(-2).view(dtype)


def _five_bits(high: Tensor, low: Tensor) -> Tensor:
    return _codes(_fields(low, 4, 16) + (_fields(high, 1, 1) << 4), u5)


def _with_minima(codes: Tensor, scale: Tensor, minimum: Tensor, packed: Tensor) -> Quantised:
    """Twelve bytes hold eight scales and eight minima, of six bits each."""
    first, second, last = packed.split(4, -1)
    scales, minima = (
        _bytes(snell.cat([x & 63, low + (x >> 6 << 4)], -1), snell.u8)
        for x, low in ((first, last & 15), (second, last >> 4))
    )
    return GroupedShifted(
        codes, scales, group_scales=_half(scale), minima=minima, group_minima=-_half(minimum)
    )


def _q8_0(scale: Tensor, codes: Tensor) -> Quantised:
    return Quantised(codes.view(snell.i8), _half(scale))


def _q4_0(scale: Tensor, codes: Tensor) -> Quantised:
    return Quantised(_codes(_fields(codes, 4, 16), u4), _half(scale), 8)


def _q4_1(scale: Tensor, minimum: Tensor, codes: Tensor) -> Quantised:
    return Shifted(_codes(_fields(codes, 4, 16), u4), _half(scale), minima=_half(minimum))


def _q5_0(scale: Tensor, high: Tensor, low: Tensor) -> Quantised:
    return Quantised(_five_bits(high, low), _half(scale), 16)


def _q5_1(scale: Tensor, minimum: Tensor, high: Tensor, low: Tensor) -> Quantised:
    return Shifted(_five_bits(high, low), _half(scale), minima=_half(minimum))


def _q2_k(both: Tensor, codes: Tensor, scale: Tensor, minimum: Tensor) -> Quantised:
    codes, both = _codes(_fields(codes, 2, 32), u2, 16), _bytes(both, snell.u8)
    return Q2K(codes, both, group_scales=_half(scale), minima=both, group_minima=-_half(minimum))


def _q3_k(high: Tensor, low: Tensor, lower: Tensor, upper: Tensor, scale: Tensor) -> Quantised:
    codes = _codes(_fields(low, 2, 32) + (_fields(high, 1, 32) << 2), u3)
    scales = _bytes(_fields(lower, 4, 8) + (_fields(upper, 2, 4) << 4) - 32)
    return Q3K(codes, scales, 4, group_scales=_half(scale))


def _q4_k(scale: Tensor, minimum: Tensor, packed: Tensor, codes: Tensor) -> Quantised:
    return _with_minima(_codes(_fields(codes, 4, 32), u4), scale, minimum, packed)


def _q5_k(scale: Tensor, minimum: Tensor, packed: Tensor, high: Tensor, low: Tensor) -> Quantised:
    codes = _codes(_fields(low, 4, 32) + (_fields(high, 1, 32) << 4), u5)
    return _with_minima(codes, scale, minimum, packed)


def _q6_k(low: Tensor, high: Tensor, scales: Tensor, scale: Tensor) -> Quantised:
    codes = _codes(_fields(low, 4, 64) + (_fields(high, 2, 32) << 4), u6, 16)
    return Grouped(codes, _bytes(scales), 32, group_scales=_half(scale))


def _iq4_nl(scale: Tensor, codes: Tensor) -> Quantised:
    return NonLinear(_codes(_fields(codes, 4, 16), u4), _half(scale))


def _iq4_xs(scale: Tensor, upper: Tensor, lower: Tensor, codes: Tensor) -> Quantised:
    scales = _bytes(_fields(lower, 4, 1) + (_fields(upper, 2, 1) << 4) - 32)
    return GroupedNonLinear(_codes(_fields(codes, 4, 16), u4), scales, group_scales=_half(scale))


def _mxfp4(exponent: Tensor, codes: Tensor) -> Quantised:
    return Mxfp4(_codes(_fields(codes, 4, 16), u4), _bytes(exponent, snell.u8))


# Each type's reader, and the bytes in each of a block's parts.
TYPES: dict[str, tuple[Callable[..., Quantised], tuple[int, ...]]] = {
    "Q8_0": (_q8_0, (2, 32)),
    "Q4_0": (_q4_0, (2, 16)),
    "Q4_1": (_q4_1, (2, 2, 16)),
    "Q5_0": (_q5_0, (2, 4, 16)),
    "Q5_1": (_q5_1, (2, 2, 4, 16)),
    "Q2_K": (_q2_k, (16, 64, 2, 2)),
    "Q3_K": (_q3_k, (32, 64, 8, 4, 2)),
    "Q4_K": (_q4_k, (2, 2, 12, 128)),
    "Q5_K": (_q5_k, (2, 2, 12, 32, 128)),
    "Q6_K": (_q6_k, (128, 64, 16, 2)),
    "IQ4_NL": (_iq4_nl, (2, 16)),
    "IQ4_XS": (_iq4_xs, (2, 2, 4, 128)),
    "MXFP4": (_mxfp4, (1, 16)),
}


def from_gguf(raw: Tensor, kind: str) -> Quantised:
    """A tensor of a type such as "Q4_K", from the bytes of each of its rows."""
    if kind not in TYPES:
        raise snell.ArgumentError(f"there is no block type {kind!r}; snell has {', '.join(TYPES)}")
    if raw.dtype != snell.u8:
        raise snell.DTypeError(f"the rows of a {kind} tensor are u8, not {raw.dtype}")
    read, parts = TYPES[kind]
    return read(*in_blocks(raw, sum(parts), kind).split(parts, -1))
