"""The formats that `quantise` makes: how each encodes a weight, and what its fields stand for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

import snell
from snell import Tensor
from snell.nn.minifloats import Minifloat, e2m1, e4m3, e5m2
from snell.nn.quantised import Quantised, in_blocks
from snell.quantisation.blocks import scaled_down, symmetric

_UNDER_A_HALF = 0.49999997  # adding 0.5 itself would carry the float just below a half over it
_DOUBLED_E2M1 = 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12


def look_up(table: Sequence[int], codes: Tensor) -> Tensor:
    return Tensor._tensor(np.array(table, np.int8))._gather([codes]).int()


def _q8_0(blocks: Tensor) -> Quantised:
    codes, scales = symmetric(
        blocks, lambda x: x + snell.where(x < 0, -_UNDER_A_HALF, _UNDER_A_HALF)
    )
    return Quantised(codes, scales.half())


def _q4_0(blocks: Tensor) -> Quantised:
    """The element of largest magnitude becomes -8, whichever sign it has."""
    scales = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)).squeeze(-1) / -8
    codes = (scaled_down(blocks, scales) + 8.5).int().clamp(0, 15).to(snell.u4)
    return Quantised(codes, scales.half(), zero=8)


@dataclass(frozen=True, eq=False, kw_only=True)
class Fp8(Quantised):
    """Each row has an f32 scale, for its codes in their units. Its products are taken in f32."""

    kind: Minifloat

    @property
    def levels(self) -> Tensor:
        return self.kind.in_units(self.codes)  # a row with a NaN has that for its scale too

    def times(self, x: Tensor) -> Tensor:
        factors = self.factors.mT if self.factors.ndim > 2 else self.factors.squeeze(-1)
        return (x.float() @ self.levels.squeeze(-2).mT) * factors


def _fp8(kind: Minifloat, rows: Tensor) -> Quantised:
    scales = rows.abs().amax(-1) / kind.largest
    codes = kind.encode(rows / snell.where(scales == 0, 1.0, scales)[..., None])
    return Fp8(codes.view(snell.i8), scales * kind.unit, kind=kind)


class Mxfp4(Quantised):
    """Twice an e2m1 is a whole number. A scale is a power of two, biased by 127."""

    @property
    def integers(self) -> Tensor:
        return look_up(_DOUBLED_E2M1, self.codes)

    @property
    def factors(self) -> Tensor:
        """Half of the scale, as a product of two normal floats: it may not be one itself."""
        low = (exponent := self.scales.to(snell.u32)) >> 1
        return (low + 63 << 23).view(snell.f32) * (exponent - low + 63 << 23).view(snell.f32)


def _mxfp4(blocks: Tensor) -> Quantised:
    """The largest magnitude lands in the top binade, from 4 to 8."""
    exponent = ((blocks.abs().amax(-1).view(snell.i32) >> 23) - 2).clamp(min=0)
    codes = e2m1.encode(blocks * (254 - exponent << 23).view(snell.f32)[..., None])
    return Mxfp4(codes, exponent.to(snell.u8))


@dataclass(frozen=True, eq=False, kw_only=True)
class Nvfp4(Mxfp4):
    """A block's scale is an e4m3, which one f32 for the whole matrix multiplies."""

    overall: Tensor  # repeated for each row, and for the codes and scales in their own units

    @property
    def factors(self) -> Tensor:
        return e4m3.in_units(self.scales) * self.overall


def _nvfp4(blocks: Tensor) -> Quantised:
    wanted = blocks.abs().amax(-1) / e2m1.largest
    overall = wanted.amax((-2, -1)[-wanted.ndim :], keepdim=True) / e4m3.largest
    scales = e4m3.encode(wanted / snell.where(overall == 0, 1.0, overall))
    steps = e4m3.decode(scales) * overall
    scales = scales.view(snell.i8)
    codes = e2m1.encode(blocks / snell.where(steps == 0, 1.0, steps)[..., None])
    return Nvfp4(codes, scales, overall=overall.expand(*wanted.shape[:-1], 1) * (e4m3.unit / 2))


@dataclass(frozen=True)
class Format:
    encode: Callable[[Tensor], Quantised]  # takes f32 blocks
    block: int | None  # elements, or else a whole row
    bits: float  # for each element, with the scales


FORMATS = {
    "q8_0": Format(_q8_0, 32, 8.5),
    "q4_0": Format(_q4_0, 32, 4.5),
    **dict.fromkeys(("fp8", "fp8_e4m3"), Format(partial(_fp8, e4m3), None, 8)),
    "fp8_e5m2": Format(partial(_fp8, e5m2), None, 8),
    "mxfp4": Format(_mxfp4, 32, 4.25),
    "nvfp4": Format(_nvfp4, 16, 4.5),
}


def quantise(weight: Tensor, format: str) -> Quantised:  # noqa: A002
    """A weight in a block format. The compiler does this once, when it loads the weight."""
    if format not in FORMATS:
        raise snell.ArgumentError(f"there is no format {format!r}; snell has {', '.join(FORMATS)}")
    block = FORMATS[format].block or weight.shape[-1]
    return FORMATS[format].encode(in_blocks(weight.float(), block, format))
