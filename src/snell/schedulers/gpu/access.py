"""How a load or a store moves through global memory as each axis steps."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from snell.compiler.estimates import typical_size
from snell.compiler.kernel import masks, terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.terms import Apply, Axis, Index, Load, Loaded, Reduce, Store, Term
from snell.compiler.roles import Role
from snell.ir.symbolic import Expr, Size, Var, as_expr, product
from snell.schedulers.gpu.hardware import WORD, Gpu

Access = Load | Store


def ceil_power(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def log2(power: int) -> int:
    return power.bit_length() - 1


def accesses(values: Iterable[Term]) -> list[Access]:
    """What some values read and write, besides the loads that only make an address."""
    found, pending = dict[Access, None](), list(values)[::-1]
    seen = set(pending)
    while pending:
        term = pending.pop()
        if isinstance(term, Load | Store):
            found[term] = None
        if isinstance(term, Store):
            inner: Sequence[Term] = [term.value]
        else:
            inner = term.children if isinstance(term, Apply | Reduce) else []
        fresh = [x for x in reversed(inner) if x not in seen]
        pending += fresh
        seen.update(fresh)
    return list(found)


def in_memory(values: Iterable[Term]) -> list[Access]:
    return [x for x in accesses(values) if x.buffer.role is not Role.TILE]


def axes_of(access: Access) -> frozenset[Axis]:
    """Those of its address. A store's value may have others."""
    return terms.load(access.buffer, access.index).free


def offset(access: Access, values: Mapping[Var, Size] = {}) -> Expr:
    index = [at.substitute(values) for at in access.index]
    return access.buffer.layout.locate(access.buffer.shape, index)[0]


def _indirect(access: Access) -> set[Axis]:
    return {a for x in terms.leaves(access) if isinstance(x, Loaded) for a in x.value.free}


@lru_cache(maxsize=4096)
def address_order(access: Access) -> tuple[Axis, ...]:
    """Its axes, from the one whose first step moves the address least."""
    where, indirect = offset(access), _indirect(access)
    zeros: dict[Var, Size] = {x: 0 for x in where.leaves if type(x) is not Var}

    def stride(axis: Axis) -> tuple[bool, int]:
        step = where.substitute(zeros | {axis: 1}) - where.substitute(zeros)
        return axis in indirect or step == 0, max(typical_size(step), typical_size(-step))

    return tuple(sorted(sorted(axes_of(access)), key=stride))


def is_exact(kernel: Kernel, axis: Axis, step: int) -> bool:
    """Whether every step along an axis is whole."""
    return step == 1 or (axis.extent % step == 0 and axis not in masks.limits(kernel))


@dataclass(frozen=True)
class Run:
    """Elements that lie side by side, at an address that is a multiple of their size."""

    axis: Axis
    length: int
    step: Var  # along the run
    place: Expr  # of that step, in items of the buffer
    field: Expr  # and within its byte

    @property
    def items(self) -> int:
        return self.place.hi + 1


@lru_cache(maxsize=4096)
def run(kernel: Kernel, access: Access, vector_bytes: int, most: int | None = None) -> Run | None:
    """The longest run that one instruction can move, of at most so many elements."""
    order = address_order(access)
    may_be_empty = any(isinstance(x, Loaded) and x.extent.lo < 1 for x in terms.leaves(access))
    if not order or order[0] in _indirect(access) or may_be_empty:
        return None
    per_item = 2 if access.buffer.layout.packed else 1
    longest = vector_bytes * per_item // access.buffer.dtype.itemsize
    for power in range(log2(min(longest, most or longest)), 0, -1):
        found = _aligned_run(access, order[0], 1 << power, per_item)
        if found and is_exact(kernel, found.axis, found.length):
            return found
    return None


def _aligned_run(access: Access, axis: Axis, length: int, per_item: int) -> Run | None:
    buffer, step, items = access.buffer, Var("step", 0, length - 1), length // per_item
    index = [at.substitute({axis: axis.expr * length + step.expr}) for at in access.index]
    where, field = buffer.layout.locate(buffer.shape, index)
    start = where.substitute({step: 0})
    place = where - start
    if not place.leaves | field.leaves <= {step} or (per_item == 1 and place != step.expr):
        return None
    is_aligned = (place.lo, place.hi + 1) == (0, items) and start % items == 0
    return Run(axis, length, step, place, field) if is_aligned else None


def run_length(kernel: Kernel, access: Access, hardware: Gpu, most: int | None = None) -> int:
    found = run(kernel, access, hardware.vector_bytes, most)
    return found.length if found else 1


def largest_index(kernel: Kernel, sizes: Mapping[Var, int]) -> int:
    """At these sizes: of its counters, its offsets in words or less, and what it divides."""
    counts = [product(x.extent for x in kernel.axes), *(x.extent for x in kernel.all_axes)]
    counts += (x.nbytes // min(x.dtype.itemsize, WORD) for x in kernel.buffers)
    pending = [x.expr for x in kernel.terms if isinstance(x, Index)]
    pending += (at for x in kernel.terms if isinstance(x, Load | Store) for at in x.index)
    while pending:
        inner = [x for atom in pending.pop().compounds for x in (atom.a, atom.b)]
        counts += inner
        pending += inner
    ranges: dict[Var, Size] = dict(sizes)
    for var in (x for count in counts for x in count.leaves if x.extent):
        ranges[var] = Var(var.name, 0, max(as_expr(var.extent or 0).evaluate(sizes), 1)).expr
    return max(max(-x.lo, x.hi) for x in (count.substitute(ranges) for count in counts))


def strides(access: Access) -> tuple[dict[Axis, Expr], Expr] | None:
    """Each axis's stride and the first offset, in elements, if that is all that the address is."""
    where, axes = offset(access), sorted(axes_of(access))
    if access.buffer.layout.packed or any(isinstance(x, Loaded) for x in where.leaves):
        return None
    zeros: dict[Var, Size] = dict.fromkeys(axes, 0)
    start = where.substitute(zeros)
    found = {axis: where.substitute(zeros | {axis: 1}) - start for axis in axes}
    rebuilt = sum((axis.expr * stride for axis, stride in found.items()), start)
    return (found, start) if rebuilt == where else None
