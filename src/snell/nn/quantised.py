"""Quantised tensors as ordinary graphs. The compiler packs their bits, and builds their kernels.

A tensor holds its fields as they are stored. Its properties decode them where they are used, after
any rows have been picked, so nothing decoded is ever kept.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import snell
from snell import Tensor


@dataclass(frozen=True, eq=False)
class Quantised:
    """A tensor whose last dim is cut into blocks. An element is `level * factor + offset`.

    Here that is `(code - zero) * scale`. Other formats decode the three in their own ways.
    """

    codes: Tensor  # (..., blocks, elements in a block)
    scales: Tensor  # (..., blocks)
    zero: int = 0
    rounds_inputs: bool = field(default=True, kw_only=True)  # else `times` computes in f32

    @property
    def integers(self) -> Tensor:
        return self.codes.int() - self.zero

    @property
    def levels(self) -> Tensor:
        return self.integers.float()

    @property
    def factors(self) -> Tensor:
        return self.scales.float()

    @property
    def offsets(self) -> Tensor | None:
        return None

    def index_select(self, dim: int, index: Tensor) -> Self:
        """Along a dim that comes before the blocks, counted from the front."""
        fields = ((name, x) for name, x in vars(self).items() if isinstance(x, Tensor))
        return replace(self, **{name: x.index_select(dim, index) for name, x in fields})  # type: ignore[arg-type]

    def dequantise(self) -> Tensor:
        levels, offsets = self.levels, self.offsets
        scaled = levels.flatten(-2) * self.factors.repeat_interleave(levels.shape[-1], -1)
        return (
            scaled if offsets is None else scaled + offsets.repeat_interleave(levels.shape[-1], -1)
        )

    def times(self, x: Tensor) -> Tensor:
        """x @ self.mT. `x` is quantised too, so that the sum over each block is in integers."""

        def for_each_row(part: Tensor, dims: int) -> Tensor:
            return part.unsqueeze(-dims - 2) if part.ndim > dims + 1 else part

        factors, offsets = for_each_row(self.factors, 1), self.offsets
        blocks, scales = x.float().unflatten(-1, (factors.shape[-1], -1)), None
        if self.rounds_inputs:
            codes, scales = symmetric(blocks, Tensor.round)
            blocks, scales = codes.int(), scales[..., None, :]
        levels = for_each_row(self.integers if self.rounds_inputs else self.levels, 2)
        sums = (blocks[..., None, :, :] * levels).sum(-1, dtype=blocks.dtype).float()
        if offsets is None:
            return (sums * (factors if scales is None else scales * factors)).sum(-1)
        totals = blocks.sum(-1, dtype=blocks.dtype).float()[..., None, :]
        terms = sums * factors + totals * for_each_row(offsets, 1)
        return (terms if scales is None else terms * scales).sum(-1)


def in_blocks(rows: Tensor, size: int, name: str) -> Tensor:
    if not rows.ndim or rows.shape[-1] % size != 0:
        raise snell.ShapeError(f"{name} needs rows in whole blocks of {size}, not {rows.shape}")
    return rows.unflatten(-1, (-1, size))


def scaled_down(blocks: Tensor, scales: Tensor) -> Tensor:
    return blocks * snell.where(scales == 0, 0.0, scales.reciprocal())[..., None]


def symmetric(blocks: Tensor, rounded: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """Signed bytes, and the scale of each block."""
    scales = blocks.abs().amax(-1) / 127
    # The clamp only matters for NaN, but it tells the compiler that -128 can't occur.
    return rounded(scaled_down(blocks, scales)).int().clamp(-127, 127).to(snell.i8), scales
