"""GGML's block types, from their bytes. Each is read once, at load time, into fields of its own."""

from collections.abc import Callable
from dataclasses import dataclass

import snell
from snell import Tensor
from snell.ir.dtypes import u2, u3, u4, u5, u6
from snell.nn import ggml_grids
from snell.nn.formats import Mxfp4, look_up
from snell.nn.ggml_fields import Grouped, as_bytes, as_codes, fields, half
from snell.nn.quantised import Quantised, in_blocks

_IQ4 = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113


@dataclass(frozen=True, eq=False, kw_only=True)
class Shifted(Quantised):
    minima: Tensor

    @property
    def offsets(self) -> Tensor:
        return self.minima.float()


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


def _five_bits(high: Tensor, low: Tensor) -> Tensor:
    return as_codes(fields(low, 4, 16) + (fields(high, 1, 1) << 4), u5)


def _with_minima(codes: Tensor, scale: Tensor, minimum: Tensor, packed: Tensor) -> Quantised:
    """Twelve bytes hold eight scales and eight minima, of six bits each."""
    first, second, last = packed.split(4, -1)
    scales, minima = (
        as_bytes(snell.cat([x & 63, low + (x >> 6 << 4)], -1), snell.u8)
        for x, low in ((first, last & 15), (second, last >> 4))
    )
    return GroupedShifted(
        codes, scales, group_scales=half(scale), minima=minima, group_minima=-half(minimum)
    )


def _q8_0(scale: Tensor, codes: Tensor) -> Quantised:
    return Quantised(codes.view(snell.i8), half(scale))


def _q4_0(scale: Tensor, codes: Tensor) -> Quantised:
    return Quantised(as_codes(fields(codes, 4, 16), u4), half(scale), 8)


def _q4_1(scale: Tensor, minimum: Tensor, codes: Tensor) -> Quantised:
    return Shifted(as_codes(fields(codes, 4, 16), u4), half(scale), minima=half(minimum))


def _q5_0(scale: Tensor, high: Tensor, low: Tensor) -> Quantised:
    return Quantised(_five_bits(high, low), half(scale), 16)


def _q5_1(scale: Tensor, minimum: Tensor, high: Tensor, low: Tensor) -> Quantised:
    return Shifted(_five_bits(high, low), half(scale), minima=half(minimum))


def _q2_k(both: Tensor, codes: Tensor, scale: Tensor, minimum: Tensor) -> Quantised:
    codes, both = as_codes(fields(codes, 2, 32), u2, 16), as_bytes(both, snell.u8)
    return Q2K(codes, both, group_scales=half(scale), minima=both, group_minima=-half(minimum))


def _q3_k(high: Tensor, low: Tensor, lower: Tensor, upper: Tensor, scale: Tensor) -> Quantised:
    codes = as_codes(fields(low, 2, 32) + (fields(high, 1, 32) << 2), u3)
    scales = as_bytes(fields(lower, 4, 8) + (fields(upper, 2, 4) << 4) - 32)
    return Q3K(codes, scales, 4, group_scales=half(scale))


def _q4_k(scale: Tensor, minimum: Tensor, packed: Tensor, codes: Tensor) -> Quantised:
    return _with_minima(as_codes(fields(codes, 4, 32), u4), scale, minimum, packed)


def _q5_k(scale: Tensor, minimum: Tensor, packed: Tensor, high: Tensor, low: Tensor) -> Quantised:
    codes = as_codes(fields(low, 4, 32) + (fields(high, 1, 32) << 4), u5)
    return _with_minima(codes, scale, minimum, packed)


def _q6_k(low: Tensor, high: Tensor, scales: Tensor, scale: Tensor) -> Quantised:
    codes = as_codes(fields(low, 4, 64) + (fields(high, 2, 32) << 4), u6, 16)
    return Grouped(codes, as_bytes(scales), 32, group_scales=half(scale))


def _iq4_nl(scale: Tensor, codes: Tensor) -> Quantised:
    return NonLinear(as_codes(fields(codes, 4, 16), u4), half(scale))


def _iq4_xs(scale: Tensor, upper: Tensor, lower: Tensor, codes: Tensor) -> Quantised:
    scales = as_bytes(fields(lower, 4, 1) + (fields(upper, 2, 1) << 4) - 32)
    return GroupedNonLinear(as_codes(fields(codes, 4, 16), u4), scales, group_scales=half(scale))


def _mxfp4(exponent: Tensor, codes: Tensor) -> Quantised:
    return Mxfp4(as_codes(fields(codes, 4, 16), u4), as_bytes(exponent, snell.u8))


def _trits(raw: Tensor, count: int) -> Tensor:
    """A byte is a fraction, whose digits in base three are those of elements a run apart."""
    return snell.cat([(raw.int() * 3**n & 255) * 3 >> 8 for n in range(count)], -1)


def _tq1_0(first: Tensor, second: Tensor, last: Tensor, scale: Tensor) -> Quantised:
    trits = snell.cat([_trits(first, 5), _trits(second, 5), _trits(last, 4)], -1)
    return Quantised(trits.to(u2), half(scale), 1)


def _tq2_0(codes: Tensor, scale: Tensor) -> Quantised:
    return Quantised(fields(codes, 2, 32).to(u2), half(scale), 1)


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
    "IQ1_S": (ggml_grids.iq1_s, (2, 32, 16)),
    "IQ1_M": (ggml_grids.iq1_m, (32, 16, 8)),
    "IQ2_XXS": (ggml_grids.iq2_xxs, (2, 64)),
    "IQ2_XS": (ggml_grids.iq2_xs, (2, 64, 8)),
    "IQ2_S": (ggml_grids.iq2_s, (2, 32, 32, 8, 8)),
    "IQ3_XXS": (ggml_grids.iq3_xxs, (2, 64, 32)),
    "IQ3_S": (ggml_grids.iq3_s, (2, 64, 8, 32, 4)),
    "IQ4_NL": (_iq4_nl, (2, 16)),
    "IQ4_XS": (_iq4_xs, (2, 2, 4, 128)),
    "TQ1_0": (_tq1_0, (32, 16, 4, 2)),
    "TQ2_0": (_tq2_0, (64, 2)),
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
