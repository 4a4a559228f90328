"""Bounds what any correct schedule of a kernel may compute, on a sample of its outputs.

It interprets the kernel in the arithmetic of `intervals.py`. A candidate is checked against it
before it may win, and so is each form that the algebra finds.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from snell.compiler.kernel import masks, online, terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import Apply, Axis, Const, Index, Load, Loaded, Reduce, Store, Term
from snell.compiler.search import intervals
from snell.compiler.search.intervals import Interval
from snell.errors import OutOfRangeError
from snell.ir import reference
from snell.ir.digest import digest
from snell.ir.dtypes import Array
from snell.ir.graph import Op
from snell.ir.symbolic import Atom, Compound, Expr, Var

LARGEST_SAMPLE = 1 << 21  # elements in any one array
SHORT = 7  # steps of each axis, when two forms are compared
FEWEST_SAMPLES = 3  # steps of an axis: both ends, and one between
AGREEMENT = (
    16  # units of the narrowest float, relative to the largest result, that forms may differ
)
NOISE_PERIOD = 251  # a prime, so that no stride repeats the same few values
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
        self.sizes = {x: min(max(x.extent.evaluate(dims), 0), most) for x in kernel.all_axes}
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
        bound = {axis for x in self.kernel.reductions for axis in x.axes}

        def largest() -> int:
            sizes = self.sizes | {axis: n for axis, n in counts.items() if axis not in bound}
            return max(math.prod(sizes[axis] for axis in term.free) for term in self.kernel.terms)

        while largest() > LARGEST_SAMPLE and max(counts.values(), default=0) > FEWEST_SAMPLES:
            axis = max(counts, key=counts.__getitem__)
            counts[axis] = max(counts[axis] * 2 // 3, FEWEST_SAMPLES)
        for axis, count in counts.items():
            size = self.sizes[axis]
            if count < size:
                middle = 1 + rng.choice(size - 2, count - 2, replace=False)
                self.steps[axis] = np.array([0, *middle, size - 1])

    def stored(self, store: Store) -> tuple[tuple[Array, ...], Interval]:
        """The sampled elements' indices, and the bounds on what they hold afterwards."""
        where = tuple(self.index(at, frozenset()) for at in store.index)
        low, high = self.interval(store.value, frozenset())
        if not self.kernel.ordered and store.combiner is None:
            return where, (low, high)
        # Several steps may write one element, so all are carried out in order.
        steps = [self.index(axis.expr, frozenset()) for axis in self.kernel.axes]
        low, high, *indices = (x.ravel() for x in np.broadcast_arrays(low, high, *where, *steps))
        at = tuple(indices[: len(where)])

        def scattered(values: Array) -> Array:
            result: Array = self.arrays[store.buffer].copy()
            if store.combiner is None:
                result[at] = values
            else:
                reference.UFUNCS[store.combiner].at(result, at, values)
            return np.asarray(result[at])

        return at, (scattered(low), scattered(high))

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
                    divisor, _ = given[1]
                    given[1] = intervals.exactly(divisor + (divisor == 0))
                if masks.is_hint(term):  # a device may take any flag to be set
                    given[0] = given[0][0], np.ones_like(given[0][0])
                if terms.horner_step(term):
                    low, high = given[0]
                    given[0] = np.nextafter(low, -np.inf), np.nextafter(high, np.inf)
                return intervals.apply(term, given)
            case Reduce(axes=axes):
                ends = self.interval(online.offline(term).body, full.union(axes))
                shape = [self.sizes[axis] if axis in axes else 1 for axis in self.kernel.all_axes]
                dims = tuple(self.kernel.all_axes.index(axis) for axis in axes)
                low, high = (np.broadcast_to(x, np.broadcast_shapes(x.shape, shape)) for x in ends)
                summands = intervals.exactly(low) if intervals.is_exact(ends) else (low, high)
                return intervals.reduced(term, summands, dims, self.slack)
            case Load(buffer=buffer, index=index):
                value = np.asarray(self.arrays[buffer][tuple(self.index(at, full) for at in index)])
            case Index(expr=expr):
                value = self.index(expr, full).astype(term.dtype.numpy)
            case Const():
                value = np.array(term.value, term.dtype.numpy)
        return intervals.exactly(value)


def agree(axes: tuple[Axis, ...], a: Term, b: Term) -> bool:
    """Whether two terms give the same on made-up data, with all their axes cut short."""
    kernels = [Kernel(axes, (terms.fill("result", axes, x),)) for x in (a, b)]
    arrays = {x: _Noise(x) for kernel in kernels for x in kernel.reads}
    dims = _small_dims(kernels)
    most = max(min(int(LARGEST_SAMPLE ** (1 / len(kernels[0].all_axes))), SHORT), 2)

    def bounds(kernel: Kernel) -> Interval:
        ((_, (low, high)),) = Oracle(kernel, arrays, dims, 0, most).expected
        return np.asarray(low, np.float64), np.asarray(high, np.float64)

    (a_low, a_high), (b_low, b_high) = map(bounds, kernels)
    with np.errstate(invalid="ignore"):
        largest = np.max(abs(a_high), initial=0, where=np.isfinite(a_high))
        slack = AGREEMENT * intervals.coarsest_precision(a) * largest
        return not ((b_low > a_high + slack) | (a_low > b_high + slack)).any()


def _small_dims(kernels: list[Kernel]) -> dict[Var, int]:
    """They grow until each axis has steps, which one that counts long windows may lack."""
    extents = [x.extent for kernel in kernels for x in kernel.all_axes if x.extent.leaves]
    dims = {x: min(max(x.lo, SHORT), x.hi) for kernel in kernels for x in kernel.dims}
    while short := [
        dim for x in extents if x.evaluate(dims) < 2 for dim in x.leaves if dims[dim] < dim.hi
    ]:
        dims |= {dim: min(2 * dims[dim], dim.hi) for dim in short}
    return dims


class _Noise:
    """An array of any size, whose elements are a hash of their indices."""

    def __init__(self, buffer: Buffer) -> None:
        rng = np.random.default_rng(int(digest(buffer.name), 16))
        draw = rng.uniform if buffer.dtype.is_float else rng.integers
        values = draw(-2 if buffer.dtype.is_float else 0, 2, NOISE_PERIOD)
        self.values = values.astype(buffer.dtype.numpy)

    def __getitem__(self, index: tuple[Array, ...]) -> Any:
        mixed = sum(at * pow(37, dim, NOISE_PERIOD) for dim, at in enumerate(index))
        return self.values[mixed % NOISE_PERIOD]
