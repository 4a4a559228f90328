"""GGML's types of under four bits, in which an index picks a point of a grid: 4 or 8 magnitudes.

Looking points up would take far longer than the dot products. So they are looked up once, at load
time, and each element is kept as the number of its level, in a few more bits than the file takes.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import snell
from snell import Tensor
from snell.ir.dtypes import u2, u3, u4
from snell.nn.formats import look_up
from snell.nn.ggml_fields import Grouped, as_bytes, as_codes, fields, half
from snell.nn.quantised import Quantised

_EIGHTH = 1 / 8


@dataclass(frozen=True, eq=False, kw_only=True)
class Tabled(Grouped):
    table: tuple[int, ...]  # the level of each code

    @property
    def integers(self) -> Tensor:
        """A row of codes is 32 elements, which may be two blocks."""
        levels = look_up((*self.table, *[0] * 16)[:16], self.codes)
        return levels.flatten(-2).unflatten(-1, (self.scales.shape[-1], -1))


def _grid(kind: str) -> tuple[tuple[int, ...], NDArray[Any]]:
    """Its levels, and for each point the number of each element's level."""
    import gguf  # which takes a while, and only those who have such a file need it

    own = getattr(gguf.quants, kind)
    own.init_grid()
    return own.grid_map, np.searchsorted(own.grid_map, own.grid[0, 0]).astype(np.uint8)


def _rows(table: NDArray[Any], indices: Tensor) -> Tensor:
    """Those that the indices pick, one after another."""
    return Tensor._tensor(table)[indices.long()].flatten(-2)


def _words(raw: Tensor, nbytes: int) -> Tensor:
    parts = raw.unflatten(-1, (-1, nbytes)).to(snell.u32)
    return sum((parts[..., n] << 8 * n for n in range(1, nbytes)), parts[..., 0])


def _lowest(words: Tensor, bits: int) -> Tensor:
    """The four lowest fields of each word."""
    return snell.stack([words >> bits * n & (1 << bits) - 1 for n in range(4)], -1).flatten(-2)


def _with_parity(signs: Tensor) -> Tensor:
    """Seven bits give eight signs, since an even number of them are negative."""
    bits = np.arange(128)[:, None] >> np.arange(7) & 1
    return _rows(np.c_[bits, bits.sum(1) % 2].astype(np.uint8), signs)


def _odd(steps: Tensor) -> Tensor:
    return steps.int() * 2 + 1


def _scales(odd: Tensor) -> Tensor:
    return as_bytes(odd.to(snell.i8))


def _signed(kind: str, points: Tensor, signs: Tensor, steps: Tensor, scale: Tensor) -> Quantised:
    levels, grid = _grid(kind)
    codes = _rows(grid, points) + signs * len(levels)
    table = *levels, *(-x for x in levels)
    packed = as_codes(codes, u3 if len(table) <= 8 else u4)
    return Tabled(packed, _scales(_odd(steps)), group_scales=scale, table=table)


def _with_words(kind: str, points: Tensor, others: Tensor, scale: Tensor) -> Quantised:
    """Each 32 elements have one word, with their signs and then their scale."""
    words = _words(others, 4)
    return _signed(kind, points, _with_parity(_lowest(words, 7)), words >> 28, scale)


def iq2_xxs(scale: Tensor, rest: Tensor) -> Quantised:
    points, others = (x.flatten(-2) for x in rest.unflatten(-1, (-1, 8)).split(4, -1))
    return _with_words("IQ2_XXS", points, others, half(scale).float() * _EIGHTH)


def iq2_xs(scale: Tensor, both: Tensor, steps: Tensor) -> Quantised:
    words, unit = _words(both, 2), half(scale).float() * _EIGHTH
    return _signed("IQ2_XS", words & 511, _with_parity(words >> 9), fields(steps, 4, 1), unit)


def iq2_s(scale: Tensor, low: Tensor, signs: Tensor, high: Tensor, steps: Tensor) -> Quantised:
    points, unit = low.int() + (fields(high, 2, 1).int() << 8), half(scale).float() * _EIGHTH
    return _signed("IQ2_S", points, fields(signs, 1, 1), fields(steps, 4, 1), unit)


def iq3_xxs(scale: Tensor, points: Tensor, others: Tensor) -> Quantised:
    return _with_words("IQ3_XXS", points, others, half(scale).float() / 4)


def iq3_s(scale: Tensor, low: Tensor, high: Tensor, signs: Tensor, steps: Tensor) -> Quantised:
    points = low.int() + (fields(high, 1, 1).int() << 8)
    return _signed("IQ3_S", points, fields(signs, 1, 1), fields(steps, 4, 1), half(scale))


def iq1_s(scale: Tensor, low: Tensor, others: Tensor) -> Quantised:
    """An element is -1, 0 or 1, and a block's are all shifted by an eighth, up or down. Where that
    is down, both they and their scale are negated, so that three levels do."""
    words, (_, grid) = _words(others, 2), _grid("IQ1_S")
    trits = _rows(grid, low.int() + (_lowest(words, 3).int() << 8)).int().unflatten(-1, (-1, 32))
    sign = 1 - 2 * (words >> 15).int()
    codes = as_codes(((trits - 1) * sign[..., None] + 1).flatten(-2), u2)
    scales, unit = _scales(_odd(words >> 12 & 7) * sign), half(scale).float() * _EIGHTH
    return Tabled(codes, scales, group_scales=unit, table=(-7, 1, 9))


def iq1_m(low: Tensor, high: Tensor, others: Tensor) -> Quantised:
    """Each point has a shift of its own. The f16 lies in the top four bits of four words."""
    words, nibbles, (_, grid) = _words(others, 2), fields(high, 4, 1), _grid("IQ1_M")
    trits = _rows(grid, low.int() + ((nibbles & 7).int() << 8))
    codes = as_codes(trits + (nibbles >> 3).repeat_interleave(8, -1) * 3, u3)
    tops = [words[..., n] >> 12 << 4 * n for n in range(4)]
    unit = sum(tops[1:], tops[0]).to(snell.u16).view(snell.f16).float() * _EIGHTH
    scales = _scales(_odd(_lowest(words, 3)))
    return Tabled(codes, scales, group_scales=unit, table=(-7, 1, 9, -9, -1, 7))
