"""Cuts the ranges of symbolic dims into buckets. Each bucket gets kernels of its own."""

import bisect
import itertools
import math
from collections.abc import Sequence

from snell.compiler.estimates import typical
from snell.ir.graph import Function
from snell.ir.symbolic import Var

FEW = 16
# Where a range is cut, from the finest way to the coarsest. One row is bound by memory, many rows
# by arithmetic, and a few fall in between, so each wants other kernels.
CUTS = (1, FEW), (1,), ()
MOST_BUCKETS = 9  # each one is compiled

Bucket = tuple[Var, ...]  # a function's dims, each narrowed to a sub-range


def buckets(function: Function) -> list[Bucket]:
    """Each combination of the dims' sub-ranges, from the largest sizes down."""
    least = [_least(function, dim) for dim in function.dims]
    for cuts in CUTS:
        ranges = [_sub_ranges(f"d{n}", dim, least[n], cuts) for n, dim in enumerate(function.dims)]
        if math.prod(map(len, ranges)) <= MOST_BUCKETS:
            break
    return list(itertools.product(*ranges))


def typical_dims(function: Function) -> dict[Var, int]:
    """The sizes at which its largest bucket is planned."""
    return dict(zip(function.dims, map(typical, buckets(function)[0]), strict=True))


def _least(function: Function, dim: Var) -> int:
    """The guards refuse every smaller size, as they do a signal that is shorter than a window."""
    slacks = [x.slack for x in function.guards if dim in x.slack.leaves]

    def may_pass(most: int) -> bool:
        sizes = {dim: Var(dim.name, dim.lo, most).expr}
        return all(x.substitute(sizes).hi >= 0 for x in slacks)

    return dim.lo + bisect.bisect_left(range(dim.lo, dim.hi), True, key=may_pass)


def _sub_ranges(name: str, dim: Var, least: int, cuts: tuple[int, ...]) -> list[Var]:
    if least > max(dim.lo, FEW):
        parts = _cut(least, dim.hi, [cut * least for cut in cuts if cut > 1])
        return [Var(name, lo, hi, unit=least) for lo, hi in parts]
    return [Var(name, lo, hi) for lo, hi in _cut(dim.lo, dim.hi, cuts) if hi >= least]


def _cut(low: int, high: int, cuts: Sequence[int]) -> list[tuple[int, int]]:
    ends = itertools.pairwise([low - 1, *(cut for cut in cuts if low <= cut < high), high])
    return [(below + 1, hi) for below, hi in ends][::-1]
