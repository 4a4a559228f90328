"""Cuts the ranges of symbolic dims into buckets. Each bucket gets kernels of its own."""

import itertools
import math

from snell.ir.symbolic import Var

# Where a range is cut, from the finest way to the coarsest. One row is bound by memory, many rows
# by arithmetic, and a few fall in between, so each wants other kernels.
CUTS = (1, 16), (1,), ()
MOST_BUCKETS = 9  # each one is compiled

Bucket = tuple[Var, ...]  # a function's dims, each narrowed to a sub-range


def buckets(dims: tuple[Var, ...]) -> list[Bucket]:
    """Each combination of the dims' sub-ranges, from the largest sizes down."""
    for cuts in CUTS:
        ranges = [_sub_ranges(f"d{number}", dim, cuts) for number, dim in enumerate(dims)]
        if math.prod(map(len, ranges)) <= MOST_BUCKETS:
            break
    return list(itertools.product(*ranges))


def _sub_ranges(name: str, dim: Var, cuts: tuple[int, ...]) -> list[Var]:
    inside = [cut for cut in cuts if dim.lo <= cut < dim.hi]
    ends = itertools.pairwise([dim.lo - 1, *inside, dim.hi])
    return [Var(name, below + 1, hi) for below, hi in ends][::-1]
