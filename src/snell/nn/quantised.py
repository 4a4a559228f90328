"""Block formats as ordinary graphs, with GGML's definitions. The compiler packs their bits."""

from collections.abc import Callable
from dataclasses import dataclass

import snell
from snell import Tensor

BLOCK = 32
_UNDER_A_HALF = 0.49999997  # adding 0.5 itself would carry the float just below a half over it


@dataclass(frozen=True, eq=False)
class Quantised:
    """A tensor whose last dim is cut into blocks. An element is `(code - zero) * scale`."""

    codes: Tensor  # (..., blocks, BLOCK)
    scales: Tensor  # (..., blocks)
    zero: int = 0

    @property
    def integers(self) -> Tensor:
        return self.codes.int() - self.zero

    def dequantise(self) -> Tensor:
        return self.integers.flatten(-2).float() * self.scales.float().repeat_interleave(BLOCK, -1)

    def times(self, x: Tensor) -> Tensor:
        """x @ self.T. `x` is quantised too, so that the sum over each block is in integers."""
        codes, scales = _symmetric(_blocks(x), Tensor.round)
        sums = (codes.int()[..., None, :, :] * self.integers).sum(-1, dtype=snell.i32)
        return (sums.float() * (scales[..., None, :] * self.scales.float())).sum(-1)


def _blocks(x: Tensor) -> Tensor:
    return x.float().unflatten(-1, (-1, BLOCK))


def _scaled(blocks: Tensor, scales: Tensor) -> Tensor:
    return blocks * snell.where(scales == 0, 0.0, scales.reciprocal())[..., None]


def _symmetric(blocks: Tensor, rounded: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    scales = blocks.abs().amax(-1) / 127
    # The clamp only matters for NaN, but it tells the compiler that -128 can't occur.
    return rounded(_scaled(blocks, scales)).int().clamp(-127, 127).to(snell.i8), scales


def _q8_0(blocks: Tensor) -> Quantised:
    codes, scales = _symmetric(
        blocks, lambda x: x + snell.where(x < 0, -_UNDER_A_HALF, _UNDER_A_HALF)
    )
    return Quantised(codes, scales.half())


def _q4_0(blocks: Tensor) -> Quantised:
    """The element of largest magnitude becomes -8, whichever sign it has."""
    scales = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)).squeeze(-1) / -8
    codes = (_scaled(blocks, scales) + 8.5).int().clamp(0, 15).to(snell.u4)
    return Quantised(codes, scales.half(), zero=8)


FORMATS = {"q8_0": _q8_0, "q4_0": _q4_0}


def quantise(weight: Tensor, format: str) -> Quantised:  # noqa: A002
    """A weight in a block format. The compiler does this once, when it loads the weight."""
    if format not in FORMATS:
        raise snell.ArgumentError(f"there is no format {format!r}; snell has {', '.join(FORMATS)}")
    return FORMATS[format](_blocks(weight))
