"""A sum of products, written in each of the narrow types."""

import math

from snell.ir import dtypes
from snell.quantisation import conditioning
from snell.quantisation.blocks import scaled_down, symmetric
from snell.quantisation.operands import Product
from snell.tensor.tensor import Tensor

LONGEST_BLOCK = 128  # elements with one scale. More are hardly faster, and suffer from outliers
SHORTEST_BLOCK = 48  # with fewer, scaling each sum costs more than padding a longer block
FEWEST_ROWS = 160  # that use each weight, to pay for reading it again for what they have in common
FINE_STEPS = 16  # into which four more bits cut a step of rounding


def in_bf16(total: Product) -> Tensor:
    operands = total.activation, total.weight
    x, w = (own.spread(own.runs.bfloat16().float()) for own in operands)
    return (x * w).sum(total.dims)


def in_int8(total: Product) -> Tensor:
    """Each block is summed exactly, and then scaled."""
    activation, weight, dim = total.activation, total.weight, total.longest
    block, balance = block_length(weight.length), conditioning.balance(total.siblings)
    w = conditioning.turned(weight.runs / balance, block)
    w_codes, w_scales = symmetric(w, Tensor.round)

    def conditioned(runs: Tensor) -> Tensor:
        return conditioning.turned(runs * balance, block, shrinks=True)

    def block_sums(x_codes: Tensor) -> Tensor:
        pairs = (activation, x_codes), (weight, w_codes)
        x, w = (own.spread(y.int().flatten(-2)).unflatten(dim, (-1, block)) for own, y in pairs)
        return (x * w).sum(dim + 1, dtype=dtypes.i32).float()

    x = conditioned(activation.runs)
    # Rows along a dynamic dim may be those of several clients, which mustn't affect each other.
    if total.rows is None or total.rows < FEWEST_ROWS:
        codes, scales = symmetric(x, Tensor.round)
        both_scales = activation.spread(scales) * weight.spread(w_scales)
        return (block_sums(codes) * both_scales).sum(total.dims)
    common, _ = symmetric(conditioned(conditioning.typical_row(activation.runs)), Tensor.round)
    amounts, rest = conditioning.without(x, common.float())
    codes, scales = symmetric(rest, Tensor.round)
    own = block_sums(codes) * activation.spread(scales)
    shared = activation.spread(amounts) * weight.spread(_fine_sums(w, w_codes, w_scales, common))
    return ((own + shared) * weight.spread(w_scales)).sum(total.dims)


def _fine_sums(blocks: Tensor, codes: Tensor, scales: Tensor, row: Tensor) -> Tensor:
    """Those of a weight's blocks with one row of bytes, to twelve bits, in units of the scales."""
    left = scaled_down(blocks, scales) - codes.float()
    fine = ((left + 0.5) * FINE_STEPS).int().clamp(0, FINE_STEPS - 1).to(dtypes.u4)
    coarse, fine = ((x.int() * row.int()).sum(-1, dtype=dtypes.i32) for x in (codes, fine))
    middle = row.int().sum(-1, dtype=dtypes.i32).float() * ((FINE_STEPS - 1) / 2)
    return coarse.float() + (fine.float() - middle) * (1 / FINE_STEPS)


def block_length(steps: int) -> int:
    """The longest that divides the steps, or else one that needs few zeros after them."""
    unit = conditioning.PART
    lengths = range(LONGEST_BLOCK, SHORTEST_BLOCK - 1, -unit)
    blocks = math.ceil(steps / LONGEST_BLOCK)
    padded = math.ceil(steps / blocks / unit) * unit
    return next((length for length in lengths if steps % length == 0), padded)
