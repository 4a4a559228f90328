"""Interval arithmetic for the primitives: what any correct device may compute.

Each value is an interval in its own dtype. Exact operations keep it a point. A sum widens it by
the magnitudes of its terms, and a rounding near a tie may then go either way.
"""

import itertools
import math
from functools import reduce

import numpy as np

from snell.compiler.kernel import online, terms
from snell.compiler.kernel.terms import Apply, Reduce, Term
from snell.ir import dtypes, reference
from snell.ir.dtypes import Array, DType
from snell.ir.graph import Combiner, Op

Interval = tuple[Array, Array]  # the same array twice, where it is exact
APPROXIMATE = Op.EXP2, Op.LOG2, Op.SIN
APPROXIMATION = 4  # units in the last place that those may be off by
DEVIATIONS = 8  # of a random walk of roundings, which bounds a long sum's error
_MANTISSAS = {dtypes.bf16: 7, dtypes.f16: 10, dtypes.f32: 23, dtypes.f64: 52}


def exactly(value: Array) -> Interval:
    return value, value


def is_exact(ends: Interval) -> bool:
    return ends[0] is ends[1]


def coarsest_precision(root: Term) -> float:
    """The precision of the narrowest float that a term rounds to."""
    rounded = (x.dtype for x in terms.walk([root]) if x.children and x.dtype.is_float)
    return max((2.0 ** -_MANTISSAS[x] for x in rounded), default=0)


def _widened(low: Array, high: Array, error: Array | float, dtype: DType) -> Interval:
    error = np.where(np.isfinite(error), error, 0) + np.finfo(dtype.numpy).tiny
    return np.asarray(low - error, dtype.numpy), np.asarray(high + error, dtype.numpy)


def _unknown(ends: Interval, unsure: Array, dtype: DType) -> Interval:
    """The interval, with any value at all allowed where it is `unsure`."""
    anything = (np.nan, np.nan) if dtype.is_float else dtype.range
    low, high = (np.array(x, dtype.numpy) for x in anything)
    return np.where(unsure, low, ends[0]), np.where(unsure, high, ends[1])


def _may_wrap(magnitude: Array, low: Array, dtype: DType) -> Array:
    return np.asarray(~(magnitude <= dtype.range[1]) | ((low < 0) & (dtype.kind != "int")))


def reduced(term: Reduce, ends: Interval, dims: tuple[int, ...], slack: float) -> Interval:
    dtype, is_point = term.dtype, is_exact(ends)
    ufunc, start = reference.UFUNCS[term.combiner], term.combiner.identity(dtype)
    wide = np.float64 if dtype.is_float and term.combiner is Combiner.SUM else dtype.numpy
    low = ufunc.reduce(ends[0], dims, wide, keepdims=True, initial=start)
    high = low if is_point else ufunc.reduce(ends[1], dims, wide, keepdims=True, initial=start)
    if term.combiner is Combiner.MAX or (is_point and not dtype.is_float):
        return low, high
    sizes = (abs(x.astype(np.float64)) for x in ends)
    magnitude = reduce(np.maximum, sizes).sum(dims, keepdims=True)
    if not dtype.is_float:
        differ = (ends[0] != ends[1]).any(dims, keepdims=True)
        return _unknown((low, high), differ & _may_wrap(magnitude, low, dtype), dtype)
    limits = np.finfo(dtype.numpy)
    count = math.prod(ends[0].shape[dim] for dim in dims)
    roundings = min(count, DEVIATIONS * math.sqrt(count)) + 2
    error = magnitude * (roundings * limits.epsneg + slack)
    if online.needs(term):
        # Its terms are rounded at other scales than here: in each cast, and in exponents of up to
        # twice the lowest that doesn't underflow.
        error += magnitude * max(2 * coarsest_precision(term), -2 * limits.minexp * limits.epsneg)
    return _unknown(_widened(low, high, error, dtype), magnitude >= limits.max, dtype)


def apply(term: Apply, args: list[Interval]) -> Interval:
    """An operation is computed at each corner of its arguments' intervals."""
    corners = list(itertools.product(*(ends[:1] if is_exact(ends) else ends for ends in args)))
    assert isinstance(term.op, Op)
    values = [reference.elementwise(term.op, term.dtype, x, term.attrs) for x in corners]
    low, high = reduce(np.minimum, values), reduce(np.maximum, values)
    if len(corners) > 1:
        if term.op is Op.SIN:
            low, high = _widened(low, high, args[0][1] - args[0][0], term.dtype)
        differ = reduce(np.logical_or, (a != b for a, b in args))
        has_nan = reduce(np.logical_or, (end != end for ends in args for end in ends))
        low, high = _unknown((low, high), has_nan | (differ & _bends(term, corners)), term.dtype)
    if term.op in APPROXIMATE:
        error = np.maximum(abs(low), abs(high)) * (APPROXIMATION * np.finfo(low.dtype).eps)
        return _widened(low, high, error, term.dtype)
    return np.asarray(low), np.asarray(high)


def _bends(term: Apply, corners: list[tuple[Array, ...]]) -> Array | bool:
    """Where an operation may not be monotonic between the corners, so that they bound nothing."""
    low, high = corners[0][-1], corners[-1][-1]
    if term.op in (Op.DIV, Op.RECIP) or (term.op is Op.CAST and term.dtype == dtypes.boolean):
        return np.asarray((low <= 0) & (high >= 0))
    if term.op in (Op.ADD, Op.MUL, Op.CAST) and term.dtype.is_integer:
        reals = ([x.astype(np.float64) for x in corner] for corner in corners)
        exact = [reference.elementwise(term.op, dtypes.f64, x, (None,)) for x in reals]
        return _may_wrap(reduce(np.maximum, map(abs, exact)), reduce(np.minimum, exact), term.dtype)
    return term.op in (Op.MOD, Op.BITCAST) or (term.op is Op.AND and term.dtype.is_integer)
