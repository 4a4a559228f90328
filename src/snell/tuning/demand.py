"""What a kernel asks of the machine whatever its schedule: bytes to move, instructions to issue."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from snell.compiler.kernel import masks, online, terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer, Layout
from snell.compiler.kernel.terms import Apply, Axis, Index, Load, Reduce, Store, Term
from snell.compiler.kernel.work import term_cost
from snell.compiler.roles import Role
from snell.compiler.search.oracle import Oracle
from snell.errors import SnellError
from snell.ir.dtypes import Array
from snell.ir.graph import Op
from snell.ir.symbolic import Expr
from snell.schedulers import skipping
from snell.schedulers.gpu.hardware import Matrix
from snell.schedulers.hardware import Hardware
from snell.schedulers.heuristics import MINOR_SHARE
from snell.schedulers.instructions import Instruction, factors, takes_whole
from snell.tuning.fixtures import Scene, is_resident

# The fewest instructions that any device takes, where that is less than the usual estimate. A
# choice is often part of its comparison, as in a maximum, or a mask on another instruction.
FEWEST: dict[object, float] = {Op.SELECT: 0, Op.EXP2: 7, Op.LOG2: 14, Op.SIN: 24}


@dataclass(frozen=True)
class Demand:
    instructions: float  # vector instructions, besides loads and stores
    nbytes: int  # read or written, each counted once
    resident_bytes: int  # of those, in weights and state
    resident_room: int  # the whole size of those weights and that state
    sizes: Mapping[Axis, int]  # how far each axis runs: where a mask limits it, at the furthest
    products: float = 0  # of the instructions, those that need a multiplier
    written: int = 0  # of the bytes


def demand(kernel: Kernel, hardware: Hardware, scene: Scene) -> Demand:
    furthest = {axis: max(axis.extent.evaluate(scene.dims), 0) for axis in kernel.all_axes}
    mean, spans = dict[Axis, float](furthest), dict(furthest)
    for axis, limit in masks.limits(kernel).items():
        size, start = furthest[axis], masks.starts(kernel).get(axis)
        with contextlib.suppress(SnellError, IndexError):  # an index in it can't be made up
            ends = np.clip(_values(kernel, limit, scene), 0, size)
            starts = np.clip(_values(kernel, start, scene) if start else 0, 0, size)
            if ends.size and starts.size:
                mean[axis], furthest[axis] = (
                    float(max(ends.mean() - starts.mean(), 0)),
                    int(ends.max()),
                )
                spans[axis] = max(furthest[axis] - int(starts.min()), 0)

    for axis, condition in skipping.step_conditions(kernel).items():
        mean[axis] *= condition.share

    touched = Counter[Buffer]()
    for access in _usual_accesses(kernel):
        touched[access.buffer] += math.prod(spans[axis] for axis in access.free)
    moved = {}
    for buffer, count in touched.items():
        elements = math.prod(max(size.evaluate(scene.dims), 0) for size in buffer.shape)
        moved[buffer] = min(count, elements) * (buffer.layout.packed or 8) // 8
        moved[buffer] *= buffer.dtype.itemsize
    resident = [buffer for buffer in moved if is_resident(buffer)]
    instructions, products = _instructions(kernel, hardware, mean, scene)
    return Demand(
        instructions,
        sum(moved.values()),
        sum(moved[buffer] for buffer in resident),
        sum(buffer.nbytes.evaluate(scene.dims) for buffer in resident),
        furthest,
        products,
        sum(moved[buffer] for buffer in kernel.writes),
    )


def _usual_accesses(kernel: Kernel) -> list[Load | Store]:
    """Without those of a way that is seldom taken, such as the one that a guard falls back on."""
    plain, conditions = skipping.without_hints(kernel)
    rare = {x for x, condition in conditions.items() if condition.share < MINOR_SHARE}
    usual = terms.walk(plain.stores, lambda x: x not in rare)
    return [x for x in usual if isinstance(x, Load | Store)]


def _values(kernel: Kernel, bound: Term, scene: Scene) -> Array:
    """Where a masked loop starts or stops, each time that it runs."""
    axes = tuple(sorted(bound.free))
    shape, layout = tuple(axis.extent for axis in axes), Layout.ordered(range(len(axes)))
    result = Buffer("bound", shape, bound.dtype, Role.TILE, layout)
    alone = Kernel(axes, (terms.store(result, (axis.expr for axis in axes), bound),))
    ((_, (values, _)),) = Oracle(alone, scene.draw(kernel, alone.reads), scene.dims, 0).expected
    return values


def _instructions(
    kernel: Kernel, hardware: Hardware, sizes: Mapping[Axis, float], scene: Scene
) -> tuple[float, float]:
    """All of them, and the products among those. Each distinct value is computed once, in full
    vectors, and each sum of products by the cheapest row of the instruction table that is exact."""

    def vectors(term: Term, over: Iterable[Axis] = ()) -> float:
        steps = math.prod(sizes[axis] for axis in term.free.union(over))
        distinct = steps if over else min(steps, _distinct(term, scene))
        return distinct * shares.get(term, 1) / hardware.lanes

    kernel, conditions = skipping.without_hints(kernel)
    shares = {x: condition.share for x, condition in conditions.items()}
    shares |= {x: share for y, share in shares.items() for x in terms.walk([y])}

    # How often a pass rescales its sums is up to the schedule, so that isn't counted.
    plain = terms.transform(
        kernel.stores, lambda x: online.offline(x) if isinstance(x, Reduce) else x
    )
    order, absorbed = terms.walk(plain), set[Term]()
    total = products = 0.0
    for term in order:
        if isinstance(term, Reduce):
            rows = [row for row in hardware.instructions if _fits(row, term)]
            steps = vectors(term, term.axes) * _width(term)
            total += steps * min((x.cost / x.products for x in rows), default=1)
            products += steps * min((1 / x.products for x in rows), default=0)
            absorbed.update([term.body] if rows else [])
        elif terms.horner_step(term):
            absorbed.add(term.children[0])
        elif terms.magnitude_of(term):
            absorbed.update(term.children[1:])
    for term in order:
        if isinstance(term, Apply) and term not in absorbed and not _is_free(term):
            total += vectors(term) * _width(term) * FEWEST.get(term.op, term_cost(term))
    return total, products


def _distinct(term: Term, scene: Scene) -> float:
    """The values that its indices take together. Those of a window, `i + r`, take few."""
    indices = set[Expr]()
    for source in terms.walk([term]):
        if isinstance(source, Reduce):
            return math.inf
        indices.update(source.index if isinstance(source, Load) else ())
        indices.update([source.expr] if isinstance(source, Index) else ())
    moving = (at.substitute(scene.dims) for at in indices)
    return math.prod(float(at.hi - at.lo + 1) for at in moving)


def _fits(row: Instruction, reduction: Reduce) -> bool:
    pair = factors(reduction)
    if not pair or reduction.dtype != row.result:
        return False
    if reduction.dtype.is_float:
        return isinstance(row, Matrix) or takes_whole(row, pair)  # a GPU cuts floats into pieces
    count = math.prod(axis.extent.hi for axis in reduction.axes)
    return any(
        row.exact((a.range[0] + offset, a.range[1] + offset), b.range, count)
        for a, b in (pair, pair[::-1])
        for offset in (0, -a.range[0])
    )


def _width(term: Term) -> float:
    """The registers that a vector of this term takes. Small integers may be worked on as bytes."""
    if term.dtype.is_float or isinstance(term, Reduce):
        return max(term.dtype.bits / 32, 1)
    return 1 / 4 if term.range[1] - term.range[0] < 256 else 1


def _is_free(term: Apply) -> bool:
    """Widening an integer, or taking its zero point off: a dot product takes the plain bytes."""
    exact = term.dtype.is_integer and term.args[0].dtype.is_integer
    offsets = term.op is Op.ADD and isinstance(term.args[1], terms.Const) and _width(term) < 1
    return exact and (term.op is Op.CAST or offsets)
