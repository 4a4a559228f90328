"""What the readers of GGML's block types share.

Each function takes bytes of the shape (..., blocks in the file, some of a block's bytes).
"""

from dataclasses import dataclass

import snell
from snell import DType, Tensor
from snell.nn.quantised import Quantised


@dataclass(frozen=True, eq=False, kw_only=True)
class Grouped(Quantised):
    """A K-quant. Its scales are integers, which an f16 for each 256 elements multiplies."""

    group_scales: Tensor

    def _times_groups(self, groups: Tensor, own: Tensor) -> Tensor:
        return groups.float().repeat_interleave(own.shape[-1] // groups.shape[-1], -1) * own.float()

    @property
    def factors(self) -> Tensor:
        return self._times_groups(self.group_scales, self.scales)


def fields(raw: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes hold the lowest fields of so many elements, then the next lowest."""
    runs = raw.unflatten(-1, (-1, run))
    parts = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return snell.stack(parts, -2).flatten(-3)


def as_codes(values: Tensor, dtype: DType, block: int = 32) -> Tensor:
    return values.flatten(-2).unflatten(-1, (-1, block)).to(dtype)


def half(raw: Tensor) -> Tensor:
    return (raw[..., 0].to(snell.u16) + (raw[..., 1].to(snell.u16) << 8)).view(snell.f16)


def as_bytes(raw: Tensor, dtype: DType = snell.i8) -> Tensor:
    """An operation, since a mere view would keep all of the file's bytes."""
    return raw.flatten(-2).view(dtype)
