"""Changes to a product's operands that leave it as it is, and make them lose less by rounding.

Each works on runs: tensors whose last dim is the one that is summed.
"""

from collections.abc import Sequence

import numpy as np

from snell.ir.dtypes import Array
from snell.quantisation.operands import Operand
from snell.tensor.tensor import Tensor, where

PART = 16  # elements of a block that are turned together, and fill a vector of any CPU
LEAST_SIZE = 1 / 50  # of the mean, that a column of weights is taken to have
SAMPLE = 16  # rows, whose mean stands for that of all
SPACING = 7919  # between them. A prime, so that they don't line up in an image


def balance(weights: Sequence[Operand]) -> Tensor:
    """A factor for each column of an activation, by which those of its weights are divided.

    Training gives small weights to a column that is always large. Moving half of that difference
    from the activation to the weights makes both more even.
    """
    each = [x.runs.reshape(-1, x.length).square().mean(0) for x in weights]
    sizes = sum(each[1:], each[0]).sqrt()
    factors = (sizes / sizes.mean() + LEAST_SIZE).sqrt()
    return where(factors.isfinite(), factors, 1.0)


def turned(runs: Tensor, block: int, shrinks: bool = False) -> Tensor:
    """In blocks, each times a Hadamard matrix, which shares an outlier among several elements.

    The matrix lengthens both operands, so one of them `shrinks` by as much as both grow.
    """
    blocks = runs.pad((0, -runs.shape[-1] % block)).unflatten(-1, (-1, block))
    matrix = _hadamard(block // PART)
    count = len(matrix)
    if count == 1:
        return blocks
    parts = blocks.unflatten(-1, (count, -1))
    factors = (matrix / count if shrinks else matrix).repeat(parts.shape[-1], axis=1)
    repeated = (part.expand_as(parts).flatten(-2) for part in parts.split(1, -2))
    terms: list[Tensor] = [part * row for part, row in zip(repeated, factors, strict=True)]
    return sum(terms[1:], terms[0])


def _hadamard(most: int) -> Array:
    """Of the largest size that divides `most`."""
    matrix = np.ones((1, 1), np.float32)
    while most % (2 * len(matrix)) == 0:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix


def typical_row(runs: Tensor) -> Tensor:
    rows = runs.reshape(-1, runs.shape[-1])
    places = Tensor._tensor(np.arange(SAMPLE) * SPACING) % rows.shape[0]
    return rows.index_select(0, places).mean(0)


def without(blocks: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    """How much of a direction each block has, and what is left of it.

    A weight's rounding errors don't average out over what all rows have in common, so that is
    better multiplied apart. Any direction gives the same product, and none makes a block longer.
    """
    dual = direction / direction.square().sum(-1, keepdim=True).clamp(min=1)
    amounts = (blocks * dual).sum(-1)
    return amounts, blocks - amounts[..., None] * direction
