"""Quantised tensors as ordinary graphs. The compiler packs their bits, and builds their kernels.

A tensor holds its fields as they are stored. Its properties decode them where they are used, after
any rows have been picked, so nothing decoded is ever kept.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import snell
from snell import Tensor
from snell.quantisation.blocks import symmetric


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

    def _elements(self) -> Tensor:
        scaled, offsets = self.levels * self.factors[..., None], self.offsets
        return scaled if offsets is None else scaled + offsets[..., None]

    def dequantise(self) -> Tensor:
        return self._elements().flatten(-2)

    def times(self, x: Tensor) -> Tensor:
        """x @ self.mT. `x` is quantised too, so that the sum over each block is in integers."""

        def for_each_row(part: Tensor, dims: int) -> Tensor:
            return part.unsqueeze(-dims - 2) if part.ndim > dims + 1 else part

        blocks = x.float().unflatten(-1, (self.factors.shape[-1], -1))
        if not self.rounds_inputs:
            return (blocks[..., None, :, :] * for_each_row(self._elements(), 2)).sum((-2, -1))
        codes, scales = symmetric(blocks, Tensor.round)
        codes, scales = codes.int()[..., None, :, :], scales[..., None, :]
        sums = (codes * for_each_row(self.integers, 2)).sum(-1, dtype=snell.i32).float()
        factors, offsets = for_each_row(self.factors, 1), self.offsets
        products = (sums * (scales * factors)).sum(-1)
        if offsets is None:
            return products
        totals = codes.sum(-1, dtype=snell.i32).float() * scales
        return products + (totals * for_each_row(offsets, 1)).sum(-1)


def in_blocks(rows: Tensor, size: int, name: str) -> Tensor:
    if not rows.ndim or rows.shape[-1] % size != 0:
        raise snell.ShapeError(f"{name} needs rows in whole blocks of {size}, not {rows.shape}")
    return rows.unflatten(-1, (-1, size))
