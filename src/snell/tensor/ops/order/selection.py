"""Finds the key of one rank, or the few smallest, in linear time and with no sort."""

import math

import numpy as np

from snell.ir import dtypes
from snell.ir.symbolic import Expr, as_expr, maximum
from snell.tensor.ops.order import sorts
from snell.tensor.ops.order.keys import Keys, T, keys_of
from snell.tensor.ops.placing import ZERO

LONGEST_COUNTED = 128  # up to here, comparing all pairs takes less time than a radix select
DIGIT = 4  # bits that one pass over the keys settles, by a comparison for each of their values
TOURNAMENT_ODDS = 32  # keys for each winner, from which a first round among blocks pays
MOST_ROUNDS = 8  # that each find one winner. More would be slow to compile
ROUND_ODDS = 8  # keys for each winner, from which rounds take less time than comparing all pairs
LONGEST_IN_ROUNDS = 512  # keys. Beyond that, a tournament takes less
SHORTEST_BLOCK = 8  # keys: a vector of them
GATHER_COST = 2  # of a key in a winning block, against a block's least


def position_of(keys: Keys[T], rank: T) -> T:
    """Of the key that has so many before it. Both have a last dim of size one."""
    if keys.size.hi <= LONGEST_COUNTED:
        is_wanted = sorts.ranks(keys).eq(rank.to(dtypes.i32))
        return keys.positions().where(is_wanted, 0).amax(-1, True)
    _, _, is_passed = _cut(keys, rank.to(keys.index))
    return is_passed.sum(-1, True, dtype=keys.index)


def has_rounds(size: Expr, count: Expr) -> bool:
    is_few = count.is_constant and count.hi <= MOST_ROUNDS
    return is_few and ROUND_ODDS * count.hi <= size.hi <= LONGEST_IN_ROUNDS


def in_rounds(keys: Keys[T], count: int) -> T:
    """The positions of the smallest keys, in their order. Each round finds the next."""
    x, at = keys.values, keys.positions()
    is_left, found = x._const(True, dtypes.boolean, x._shape), []
    for _ in range(count):
        least = x.where(is_left, keys.largest).amin(-1, True)
        found.append(at.where(is_left & x.eq(least), keys.size.hi).amin(-1, True))
        is_left = (x > least) | (x.eq(least) & (at > found[-1]))
    return x._joined(found, x.ndim - 1)


def has_tournament(size: Expr, count: Expr) -> bool:
    return size.hi >= TOURNAMENT_ODDS * count.hi


def first(x: T, count: Expr, descending: bool) -> tuple[T, T]:
    """The values that a sort would put first, in the order in which they lie, and where that is."""
    size = x._shape[-1]
    if not has_tournament(size, count):
        chosen = _smallest(keys_of(x, descending), count)
        return x.gather(-1, chosen), chosen
    even = math.isqrt(size.hi // count.hi // GATHER_COST)  # where both rounds cost the same
    return _tournament(x, count, descending, max(1 << even.bit_length() >> 1, SHORTEST_BLOCK))


def _tournament(x: T, count: Expr, descending: bool, length: int) -> tuple[T, T]:
    """The smallest keys lie in as many blocks, those with the smallest least keys, or in what is
    left after the last whole block. Only the first pass reads every value, so a plan can fuse their
    source into it, and compute again the few that are gathered."""
    keys = keys_of(x, descending)
    size, whole = keys.size, keys.size // length
    least = (
        keys.values._slice(x.ndim - 1, ZERO, whole * length).unflatten(-1, (whole, length)).amin(-1)
    )
    blocks = maximum(whole, count)
    winners = _smallest(keys.like(least).padded(blocks), count).to(keys.index)
    if size % length != 0:
        last = x._tensor(blocks, keys.index).expand(*x._shape[:-1], 1)
        winners = x._joined([winners, last], x.ndim - 1)
    at = winners.unsqueeze(-1) * length + x._iota(as_expr(length)).to(keys.index)
    rows = [x._positions(at._shape, dim) for dim in range(x.ndim - 1)]
    rivals = x._gather([*rows, at.minimum(size - 1)])
    ranked = keys_of(rivals, descending).values.where(at < size, keys.largest)
    chosen = _smallest(keys.like(ranked.flatten(-2)), count)
    block, step = chosen >> length.bit_length() - 1, chosen & length - 1
    rows = [x._positions(chosen._shape, dim) for dim in range(x.ndim - 1)]
    return rivals._gather([*rows, block, step]), winners._gather([*rows, block]) * length + step


def _smallest(keys: Keys[T], count: Expr) -> T:
    if count == 1:
        return keys.values.argmin(-1, True).to(keys.index)
    if keys.size.hi <= LONGEST_COUNTED:
        is_kept = sorts.ranks(keys) < count
    else:
        is_less, is_equal, is_passed = _cut(keys, keys.values._tensor(count, keys.index))
        is_kept = is_less | (is_equal & is_passed)
    places = is_kept.cumsum(-1, dtype=keys.index).where(is_kept, 0)  # the first is a spare
    return sorts.placed(keys.positions(), places, count + 1).narrow(-1, 1, count)


def _cut(keys: Keys[T], rank: T) -> tuple[T, T, T]:
    """Which keys are less than the one of this rank, which equal it, and which lie before it.
    A rank past the end lies after the last of the largest keys that there could be."""
    high, *rest = keys.words()
    found = _key_of(high, rank)
    is_less, is_equal = high.values < found, high.values.eq(found)
    for word in rest:
        tied = word.values.where(is_equal, word.largest).masked_fill(is_less, -word.largest - 1)
        found = _key_of(word.like(tied), rank)
        is_less = is_less | (is_equal & (word.values < found))
        is_equal = is_equal & word.values.eq(found)
    wanted = rank - is_less.sum(-1, True, dtype=keys.index)
    return is_less, is_equal, is_equal.cumsum(-1, dtype=keys.index) <= wanted


def _key_of(keys: Keys[T], rank: T) -> T:
    """A radix select: the largest key with no more than `rank` below it, a digit at a time."""
    x, lowest = keys.values, -keys.largest - 1
    found = x._const(lowest, x.dtype, (*x._shape[:-1], as_expr(1)))
    for shift in reversed(range(0, keys.bits, DIGIT)):
        steps = np.arange(1 << DIGIT, dtype=np.uint32) << shift  # as data, to share one kernel
        trials = found + x._tensor(steps.view(np.int32))
        below = (x.unsqueeze(-2) < trials.unsqueeze(-1)).sum(-1, dtype=keys.index)
        found = trials.where(below <= rank, lowest).amax(-1, True)
    return found
