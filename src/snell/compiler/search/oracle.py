"""Bounds what any correct schedule of a kernel may compute, on a sample of its outputs.

Each value is an interval in its own dtype. Exact operations keep it a point. A sum widens it by
the magnitudes of its terms, and a rounding near a tie may then go either way.
"""

import itertools
import math
from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np

from snell.compiler.kernel import masks, online, terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import Apply, Axis, Const, Index, Load, Loaded, Reduce, Store, Term
from snell.errors import OutOfRangeError
from snell.ir import dtypes, reference
from snell.ir.dtypes import Array, DType
from snell.ir.graph import Combiner, Op
from snell.ir.symbolic import Atom, Compound, Expr, Var

Interval = tuple[Array, Array]  # the same array twice, where it is exact
LARGEST_SAMPLE = 1 << 21  # elements in any one array
SHORT = 7  # steps of each axis, when two forms are compared
APPROXIMATE = (Op.EXP2, Op.LOG2, Op.SIN)  # within 4 units in the last place
_MANTISSAS = {dtypes.bf16: 7, dtypes.f16: 10, dtypes.f32: 23, dtypes.f64: 52}
_COMPOUNDS = {"//": np.floor_divide, "%": np.mod, "min": np.minimum, "max": np.maximum}


class Oracle:
    def __init__(
        self,
        kernel: Kernel,
        arrays: Mapping[Buffer, Any],
        dims: Mapping[Var, int],
        seed: int,
        most: int = 2**62,
        slack: float = 0,
    ) -> None:
        """`arrays` holds each buffer as it is before the kernel runs. Axes end at `most` steps.
        `slack` is the error that the device may add to each term of a sum, relative to the term."""
        self.kernel, self.arrays, self.dims, self.slack = kernel, arrays, dims, slack
        # Noise can't keep a graph's promises: any index reads it, and a divisor of 0 counts as 1.
        self.is_made_up = any(isinstance(x, _Noise) for x in arrays.values())
        self.sizes = {axis: min(axis.extent.evaluate(dims), most) for axis in kernel.all_axes}
        self.steps = {axis: np.arange(self.sizes[axis]) for axis in kernel.axes}
        self.known: dict[tuple[Term, frozenset[Axis]], Interval] = {}
        with np.errstate(all="ignore"):
            for axis, limit in masks.limits(kernel).items():
                furthest = int(self.interval(limit, frozenset())[1].max(initial=1))
                self.sizes[axis] = min(self.sizes[axis], furthest + 1)
            self.known.clear()
            self.sample(np.random.default_rng(seed))
            self.expected = [self.stored(store) for store in kernel.stores]
        self.known.clear()

    def sample(self, rng: np.random.Generator) -> None:
        """Thin out the longest axes, keeping both ends, where tails are."""
        counts = {x: self.sizes[x] for x in self.kernel.axes if x not in self.kernel.ordered}
        bound = {axis for x in self.kernel.terms if isinstance(x, Reduce) for axis in x.axes}

        def largest() -> int:
            sizes = self.sizes | {axis: n for axis, n in counts.items() if axis not in bound}
            return max(math.prod(sizes[axis] for axis in term.free) for term in self.kernel.terms)

        while largest() > LARGEST_SAMPLE and max(counts.values(), default=0) > 3:
            axis = max(counts, key=counts.__getitem__)
            counts[axis] = max(counts[axis] * 2 // 3, 3)
        for axis, count in counts.items():
            if count < (size := self.sizes[axis]):
                middle = 1 + rng.choice(size - 2, count - 2, replace=False)
                self.steps[axis] = np.array([0, *middle, size - 1])

    def stored(self, store: Store) -> tuple[tuple[Array, ...], Interval]:
        where = tuple(self.index(at, frozenset()) for at in store.index)
        low, high = self.interval(store.value, frozenset())
        if not self.kernel.ordered and store.combiner is None:
            return where, (low, high)
        steps = [self.index(axis.expr, frozenset()) for axis in self.kernel.axes]
        flat = [x.ravel() for x in np.broadcast_arrays(low, high, *where, *steps)]
        at, ends = tuple(flat[2 : 2 + len(where)]), []
        for values in flat[:2]:
            ends.append(self.arrays[store.buffer].copy())
            if store.combiner is None:
                ends[-1][at] = values
            else:
                reference.UFUNCS[store.combiner].at(ends[-1], at, values)
        return at, (ends[0][at], ends[1][at])

    def index(self, expr: Expr, full: frozenset[Axis]) -> Array:
        def atom(x: Atom) -> Array | int:
            if isinstance(x, Compound):
                return np.asarray(_COMPOUNDS[x.op](self.index(x.a, full), self.index(x.b, full)))
            if isinstance(x, Loaded):
                low, high = self.interval(x.value, full)
                wrong = (low != high) | (low < 0) | (low >= x.extent.evaluate(self.dims))
                if wrong.any() and not self.is_made_up:
                    raise OutOfRangeError("these arguments don't give definite, valid indices")
                return low
            if isinstance(x, Axis):
                steps = np.arange(self.sizes[x]) if x in full else self.steps[x]
                return steps.reshape([-1 if axis == x else 1 for axis in self.kernel.all_axes])
            return next(size for dim, size in self.dims.items() if dim == x)

        zero = np.zeros([1] * len(self.kernel.all_axes), np.int64)
        return np.asarray(sum((c * math.prod(map(atom, m)) for m, c in expr.terms.items()), zero))

    def interval(self, root: Term, full: frozenset[Axis]) -> Interval:
        """The axes in `full` run over their whole extent, and the others over their samples."""
        for term in terms.walk([root], lambda x: isinstance(x, Apply)):
            if (term, full & term.free) not in self.known:
                self.known[term, full & term.free] = self.compute(term, full)
        return self.known[root, full & root.free]

    def compute(self, term: Term, full: frozenset[Axis]) -> Interval:
        match term:
            case Apply(args=args):
                given = [self.known[arg, full & arg.free] for arg in args]
                if self.is_made_up and term.op in (Op.DIV, Op.MOD) and term.dtype.is_integer:
                    given[1] = (divisor := given[1][0] + (given[1][0] == 0), divisor)
                if terms.horner_step(term):
                    given[0] = np.nextafter(given[0][0], -np.inf), np.nextafter(given[0][1], np.inf)
                return _apply(term, given)
            case Reduce(axes=axes):
                ends = self.interval(online.plain(term).body, full.union(axes))
                shape = [self.sizes[axis] if axis in axes else 1 for axis in self.kernel.all_axes]
                dims = tuple(self.kernel.all_axes.index(axis) for axis in axes)
                low, high = (np.broadcast_to(x, np.broadcast_shapes(x.shape, shape)) for x in ends)
                return _reduce(term, (low, low if ends[0] is ends[1] else high), dims, self.slack)
            case Load(buffer=buffer, index=index):
                value = np.asarray(self.arrays[buffer][tuple(self.index(at, full) for at in index)])
            case Index(expr=expr):
                value = self.index(expr, full).astype(term.dtype.numpy)
            case Const():
                value = np.array(term.value, term.dtype.numpy)
        return value, value


def agree(axes: tuple[Axis, ...], a: Term, b: Term) -> bool:
    """Whether two terms give the same on made-up data, with all their axes cut short."""
    kernels = [Kernel(axes, (terms.fill("result", axes, x),)) for x in (a, b)]
    arrays = {x: _Noise(x) for kernel in kernels for x in kernel.reads}
    dims = {x: min(max(x.lo, SHORT), x.hi) for kernel in kernels for x in kernel.dims}
    most = max(min(int(LARGEST_SAMPLE ** (1 / len(kernels[0].all_axes))), SHORT), 2)
    ends = (Oracle(x, arrays, dims, 0, most).expected[0][1] for x in kernels)
    (low, high), (lower, higher) = ([np.asarray(x, np.float64) for x in pair] for pair in ends)
    with np.errstate(invalid="ignore"):
        slack = 16 * _coarsest(a) * np.max(abs(high), initial=0, where=np.isfinite(high))
        return not ((lower > high + slack) | (low > higher + slack)).any()


class _Noise:
    """An array of any size, whose elements are a hash of their indices."""

    def __init__(self, buffer: Buffer) -> None:
        rng, dtype = np.random.default_rng(int(terms.digest(buffer.name), 16)), buffer.dtype
        values = rng.uniform(-2, 2, 251) if dtype.is_float else rng.integers(0, 2, 251)
        self.values = values.astype(dtype.numpy)

    def __getitem__(self, index: tuple[Array, ...]) -> Any:
        return self.values[sum(x * pow(37, n, 251) for n, x in enumerate(index)) % 251]


def _coarsest(root: Term) -> float:
    """The precision of the narrowest float that a term rounds to."""
    rounded = (x.dtype for x in terms.walk([root]) if x.children and x.dtype.is_float)
    return max((2.0 ** -_MANTISSAS[x] for x in rounded), default=0)


def _widened(low: Array, high: Array, error: Array | float, dtype: DType) -> Interval:
    error = np.where(np.isfinite(error), error, 0) + np.finfo(dtype.numpy).tiny
    return np.asarray(low - error, dtype.numpy), np.asarray(high + error, dtype.numpy)


def _unknown(ends: Interval, unsure: Array, dtype: DType) -> Interval:
    anything = (np.nan, np.nan) if dtype.is_float else dtype.range
    low, high = (np.array(x, dtype.numpy) for x in anything)
    return np.where(unsure, low, ends[0]), np.where(unsure, high, ends[1])


def _may_wrap(magnitude: Array, low: Array, dtype: DType) -> Array:
    return np.asarray(~(magnitude <= dtype.range[1]) | ((low < 0) & (dtype.kind != "int")))


def _reduce(term: Reduce, ends: Interval, dims: tuple[int, ...], slack: float) -> Interval:
    dtype, is_point = term.dtype, ends[0] is ends[1]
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
    count, limits = math.prod(ends[0].shape[dim] for dim in dims), np.finfo(dtype.numpy)
    error = magnitude * ((min(count, 8 * math.sqrt(count)) + 2) * limits.epsneg + slack)
    if online.anchors(term):
        # Its terms are rounded at other scales than here: in each cast, and in exponents of up to
        # twice the lowest that doesn't underflow.
        error += magnitude * max(2 * _coarsest(term), -2 * limits.minexp * limits.epsneg)
    return _unknown(_widened(low, high, error, dtype), magnitude >= limits.max, dtype)


def _apply(term: Apply, args: list[Interval]) -> Interval:
    corners = list(itertools.product(*((a,) if a is b else (a, b) for a, b in args)))
    assert isinstance(term.op, Op)
    values = [reference.elementwise(term.op, term.dtype, x, term.attrs) for x in corners]
    low, high = reduce(np.minimum, values), reduce(np.maximum, values)
    if len(corners) > 1:
        if term.op is Op.SIN:
            low, high = _widened(low, high, args[0][1] - args[0][0], term.dtype)
        differ = reduce(np.logical_or, (a != b for a, b in args))
        unsure = reduce(np.logical_or, (a != a for ends in args for a in ends))
        low, high = _unknown((low, high), unsure | differ & _bends(term, corners), term.dtype)
    if term.op in APPROXIMATE:
        error = np.maximum(abs(low), abs(high)) * (4 * np.finfo(low.dtype).eps)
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
