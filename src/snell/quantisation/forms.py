"""A sum of products, written in each of the narrow types."""

import math

import numpy as np

from snell.ir import dtypes
from snell.ir.dtypes import Array
from snell.quantisation.blocks import symmetric
from snell.quantisation.operands import Operand, Product
from snell.tensor.tensor import Tensor

LONGEST_BLOCK = 128  # elements with one scale. More are hardly faster, and suffer from outliers
SHORTEST_BLOCK = 48  # with fewer, scaling each sum costs more than padding a longer block
BLOCK_UNIT = 16  # elements, which fill a vector of any CPU


def in_bf16(total: Product) -> Tensor:
    operands = total.activation, total.weight
    x, w = (own.spread(own.runs.bfloat16().float()) for own in operands)
    return (x * w).sum(total.dims)


def in_int8(total: Product) -> Tensor:
    """Each block is summed exactly, and then scaled.

    Both operands' blocks are first turned by the same orthogonal matrix. That leaves their product
    as it is, and shares an outlier among several elements, so that the steps of rounding are finer.
    """
    dim, block = total.longest, block_length(total.weight.length)
    mixing = _hadamard(block // BLOCK_UNIT)
    x, x_scales = _rounded(total.activation, block, mixing / len(mixing))
    w, w_scales = _rounded(total.weight, block, mixing)
    x, w = (codes.unflatten(dim, (-1, block)) for codes in (x, w))
    sums = (x * w).sum(dim + 1, dtype=dtypes.i32)
    return (sums.float() * (x_scales * w_scales)).sum(total.dims)


def _hadamard(most: int) -> Array:
    """Of the largest size that divides `most`."""
    matrix = np.ones((1, 1), np.float32)
    while most % (2 * len(matrix)) == 0:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix


def _rounded(operand: Operand, block: int, mixing: Array) -> tuple[Tensor, Tensor]:
    blocks = operand.runs.pad((0, -operand.length % block)).unflatten(-1, (-1, block))
    codes, scales = symmetric(_mixed(blocks, mixing), Tensor.round)
    return operand.spread(codes.int().flatten(-2)), operand.spread(scales)


def _mixed(blocks: Tensor, mixing: Array) -> Tensor:
    """The matrix times each block's parts, with the block still as one dim."""
    count = len(mixing)
    if count == 1:
        return blocks
    parts = blocks.unflatten(-1, (count, -1))
    factors = mixing.repeat(parts.shape[-1], axis=1)
    repeated = (part.expand_as(parts).flatten(-2) for part in parts.split(1, -2))
    terms: list[Tensor] = [part * row for part, row in zip(repeated, factors, strict=True)]
    return sum(terms[1:], terms[0])


def block_length(steps: int) -> int:
    """The longest that divides the steps, or else one that needs few zeros after them."""
    lengths = range(LONGEST_BLOCK, SHORTEST_BLOCK - 1, -BLOCK_UNIT)
    blocks = math.ceil(steps / LONGEST_BLOCK)
    padded = math.ceil(steps / blocks / BLOCK_UNIT) * BLOCK_UNIT
    return next((length for length in lengths if steps % length == 0), padded)
