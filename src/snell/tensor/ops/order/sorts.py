"""Stable sorts. Each element works out its own place, so that all can move at once."""

from snell.ir import dtypes
from snell.ir.dtypes import DType
from snell.ir.graph import Combiner
from snell.ir.symbolic import Size, as_expr, ceil_div, maximum
from snell.tensor.ops.order.keys import Keys, T

LONGEST_COUNTED = 384  # up to here, comparing all pairs takes less time than a sort by digits
DIGIT = 8  # bits
BLOCK = 512  # elements at most, which are compared in pairs and share a count of each digit
UNIT = 16  # that a block's length is a multiple of, for whole vectors


def order(keys: Keys[T]) -> T:
    """The position of the smallest key, then of the next, and so on."""
    if keys.size.hi > LONGEST_COUNTED:
        return _order_by_digits(keys)
    at = keys.positions()
    return placed(at, ranks(keys), keys.size)


def ranks(keys: Keys[T]) -> T:
    """How many keys come before each, by comparing all pairs."""
    own, other = keys.values.unsqueeze(-1), keys.values.unsqueeze(-2)
    ahead = own._select(_is_earlier(keys.values), other <= own, other < own)
    return ahead.sum(-1, dtype=dtypes.i32)


def placed(values: T, places: T, size: Size) -> T:
    """Rows of `size`, with each value at its place. Of those that share one, any may stay."""
    blank = values._const(0, values.dtype, (*values._shape[:-1], as_expr(size)))
    return blank._scatter(blank._elementwise_indices(-1, places), values, Combiner.ANY)


def _is_earlier(x: T) -> T:
    """For each step of the last dim, the steps before it."""
    steps = x._iota(x._shape[-1]).to(dtypes.i32)
    return steps < steps.unsqueeze(-1)


def _order_by_digits(keys: Keys[T]) -> T:
    """A radix sort, from the lowest digit. An element is one integer: its position, above the
    digits that are still to come. So the passes are all alike, and share their kernels."""
    size, blocks = keys.size, maximum(ceil_div(keys.size, BLOCK), 1)
    length = ceil_div(size, blocks.lo * UNIT) * UNIT if size.is_constant else BLOCK
    keys = keys.padded(blocks * length)
    found = keys.positions()
    # A pass writes over the result of the last but one, whose memory it can then take.
    results = [found._const(0, dtypes.u64, found._shape)] * 2
    for number, word in enumerate(reversed(keys.words())):
        unsigned = (word.values + -(word.largest + 1)).view(dtypes.u32).to(dtypes.u64)
        width = word.bits if size.hi < 2**31 else DIGIT  # that fits beside a position
        for low in range(0, word.bits, width):
            digits = unsigned >> low & (1 << width) - 1
            digits = digits.gather(-1, found) if number or low else digits
            elements = (found.to(dtypes.u64) << width) + digits
            for _ in range(0, width, DIGIT):
                in_blocks = elements.unflatten(-1, (blocks, length))
                at = _places_by_lowest_digit(in_blocks, keys.index)
                elements = results[-2]._scatter(at, in_blocks >> DIGIT, Combiner.ANY)
                results.append(elements)
            found = elements.to(keys.index)
    return found.narrow(-1, 0, size)


def _places_by_lowest_digit(elements: T, index: DType) -> list[T]:
    """From blocks to whole rows. An element goes after those with a lower digit, and after those
    with its own that are in earlier blocks, or earlier in its block."""
    shape, blocks = elements._shape, elements._shape[-2]
    digits = elements.to(dtypes.i32) & (1 << DIGIT) - 1
    *rows, block = (elements._positions(shape, dim) for dim in range(len(shape) - 1))

    blank = elements._const(0, index, (*shape[:-2], blocks + 1, as_expr(1 << DIGIT)))
    ones = elements._const(1, index, shape)
    counts = blank._scatter([*rows, block + 1, digits], ones, Combiner.SUM)
    in_earlier_blocks = counts.cumsum(-2, dtype=index)
    totals = in_earlier_blocks.select(-2, blocks)
    lower = totals.cumsum(-1, dtype=index) - totals

    is_alike = digits.unsqueeze(-1).eq(digits.unsqueeze(-2))
    places = (is_alike & _is_earlier(digits)).sum(-1, dtype=dtypes.i32)
    places = (
        places + in_earlier_blocks._gather([*rows, block, digits]) + lower._gather([*rows, digits])
    )
    return [*rows, places]
