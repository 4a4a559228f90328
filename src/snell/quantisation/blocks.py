"""Floats as signed bytes, with one scale for each block. A block is the last dim."""

from collections.abc import Callable

from snell.ir import dtypes
from snell.tensor.tensor import Tensor, where


def scaled_down(blocks: Tensor, scales: Tensor) -> Tensor:
    return blocks * where(scales == 0, 0.0, scales.reciprocal())[..., None]


def symmetric(blocks: Tensor, rounded: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """Signed bytes, and the scale of each block."""
    scales = blocks.abs().amax(-1) / 127
    # The clamp only matters for NaN, but it tells the compiler that -128 can't occur.
    return rounded(scaled_down(blocks, scales)).int().clamp(-127, 127).to(dtypes.i8), scales
