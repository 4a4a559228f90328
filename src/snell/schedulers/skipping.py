"""Reads a kernel's hints: which of its work may be skipped, and how to probe the flags that say so.

A hint is a flag around a value, as `masks.only_where` makes it. Stages compute the plain value, and
the emitters test the flag once for many elements.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from snell.compiler.kernel import masks, terms
from snell.compiler.kernel.kernel import Kernel, as_stores
from snell.compiler.kernel.terms import Apply, Axis, Const, Index, Load, Reduce, Term
from snell.ir.symbolic import Compound, Expr, minimum


class Condition(NamedTuple):
    """Some work is needed only where `flag` is set, which is expected of `share` of it."""

    flag: Term
    share: float


def hints(kernel: Kernel) -> dict[Apply, Condition]:
    """Those whose flags are cheap to probe. Any other is computed as the select that it is."""
    found = {}
    for hint in (x for x in kernel.terms if isinstance(x, Apply) and masks.is_hint(x)):
        flag, (share,) = hint.args[0], hint.attrs
        if not any(isinstance(x, Reduce) or x.dtype.is_float for x in terms.walk([flag])):
            found[hint] = Condition(flag, share)
    return found


def without_hints(kernel: Kernel) -> tuple[Kernel, dict[Term, Condition]]:
    """The plain kernel, and those of its reductions that are only ever read under one flag."""
    hinted = hints(kernel)
    if not hinted:
        return kernel, {}
    new: dict[Term, Term] = {}
    uses = defaultdict[Term, set[Condition | None]](set)
    for term in kernel.terms:
        if isinstance(term, Apply) and term in hinted:
            new[term] = new[term.args[1]]
            uses[new[term]].add(hinted[term])
            continue
        new[term] = terms.rebuild(term, new)
        for child in (x for x in term.children if x not in hinted):
            uses[new[child]].add(None)
    conditions: dict[Term, Condition] = {}
    for term, (condition, *others) in uses.items():
        is_only_hinted = isinstance(term, Reduce) and not others
        if is_only_hinted and condition and condition.flag.free <= term.free:
            conditions[term] = condition
    return Kernel(kernel.axes, as_stores(new[x] for x in kernel.stores)), conditions


@lru_cache(maxsize=256)
def step_conditions(kernel: Kernel) -> dict[Axis, Condition]:
    """For each axis that has one, a flag without which no step changes any result."""
    found = {}
    for hint, condition in hints(kernel).items():
        dead = hint.args[2]
        assert isinstance(dead, Const)
        for axis in condition.flag.free.difference(kernel.axes):
            if masks.hides(masks.reductions_over(kernel, axis), axis, hint, dead.value):
                found[axis] = condition
    return found


def needs_a_step(kernel: Kernel, axis: Axis) -> bool:
    """Whether a row that is masked whole may get a NaN from its steps, and so must take one.

    That comes from a value that all its steps share, such as a stored maximum of -inf, or from an
    operand that an earlier kernel has made with one.
    """
    inside = masks.pointwise(*(x.body for x in kernel.reductions if axis in x.axes))
    floats = [x for x in inside if x.dtype.is_float and not isinstance(x, Const)]
    is_stored = (masks.is_hint(x) and isinstance(x.children[1], Load) for x in floats)
    return any(is_stored) or any(axis not in x.free for x in floats)


@dataclass(frozen=True)
class Probes:
    """Steps of an axis at which a flag takes every value that it has in some range of steps."""

    count: Expr
    stride: int
    first: Expr
    last: Expr

    def at(self, number: Expr) -> Expr:
        return minimum(self.first + number * self.stride, self.last)


def probes(flag: Term, axis: Axis, start: Expr, size: Expr, stop: Expr) -> Probes:
    """For `size` steps from `start`, but none from `stop` on. Only `size` moves their count."""
    last = start + size - 1
    block = block_number(flag, axis)
    if block is None:
        return Probes(size, 1, start, minimum(last, stop - 1))
    stride = block.b.lo
    count = block.expr.substitute({axis: last}) - block.expr.substitute({axis: start}) + 1
    if not count.is_constant:  # the range may begin anywhere in a block
        count = (size + stride - 2) // stride + 1
    return Probes(minimum(count, size), stride, start, minimum(last, stop - 1))


def block_number(flag: Term, axis: Axis) -> Compound | None:
    """The one quotient, such as `j // 32`, through which a flag depends on an axis."""
    indices: list[Expr] = []
    for term in terms.walk([flag]):
        if isinstance(term, Load | Index):
            indices += term.index if isinstance(term, Load) else [term.expr]
    atoms = {atom for at in indices for m in at.terms for atom in m if axis in atom.leaves}
    match list(atoms):
        case [Compound(op="//") as block] if block.b.is_constant and block.a.stride(axis) == 1:
            return block
    return None
