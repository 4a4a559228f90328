"""Writes the definitions near each reduction out inside it, so that a rule can see across them."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce

from snell.compiler.algebra import heuristics
from snell.compiler.kernel import terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import Apply, Axis, Index, Load, Reduce, Term
from snell.compiler.roles import RESIDENT
from snell.ir.graph import Combiner, Op
from snell.ir.symbolic import Expr, as_expr


class _TooLargeError(Exception):
    pass


class Expansion:
    def __init__(self, kernels: Sequence[Kernel]) -> None:
        writers = Counter(kernel.writes[0] for kernel in kernels)
        once = {buffer for buffer, n in writers.items() if n == 1 and buffer.role not in RESIDENT}
        self.definitions = {
            x.writes[0]: x for x in kernels if x.is_definition and x.writes[0] in once
        }
        self.values: dict[Kernel, Term] = {}  # of the definitions that reduce, written out
        self.loads: dict[Term, Load] = {}  # that each written-out term stands for
        for kernel in (x for x in self.definitions.values() if x.reductions):
            with suppress(_TooLargeError):
                value = self.expand(kernel.stores[0].value, self.nearby(kernel), {})
                if len(terms.walk([value])) <= heuristics.LARGEST_TERM:
                    self.values[kernel] = value

    def nearby(self, root: Kernel) -> set[Buffer]:
        """Breadth first. A reduction of another length is written out, but not looked through."""
        found = [root]
        passed = {root: 0}  # reductions on the way to each definition
        for kernel in found:
            count = passed[kernel] + bool(_lengths(kernel))
            if _lengths(kernel) <= _lengths(root) and count <= heuristics.REACH:
                sources = [self.definitions[x] for x in kernel.reads if x in self.definitions]
                found += [x for x in sources if x not in found][: heuristics.NEARBY - len(found)]
                passed = dict.fromkeys(sources, count) | passed
        return {kernel.writes[0] for kernel in found}

    def expand(self, root: Term, near: set[Buffer], new: dict[Term, Term]) -> Term:
        for term in terms.walk([root], lambda x: not isinstance(x, Reduce | Load) and x not in new):
            if len(new) > heuristics.LARGEST_EXPANSION:
                raise _TooLargeError
            if term in new:
                continue
            if isinstance(term, Reduce):
                new[term] = self.expand_reduction(term, near, new)
            elif isinstance(term, Load):
                new[term] = self.expand_load(term, near, new)
            else:
                new[term] = terms.rebuild(term, new)
        return new[root]

    def expand_load(self, load: Load, near: set[Buffer], new: dict[Term, Term]) -> Term:
        has_plain_index = not load.children and not any(at.compounds for at in load.index)
        if load.buffer not in near or not has_plain_index:
            return load
        value = self.expand(self.definitions[load.buffer].value_at(load), near, new)
        if value.free == load.free:  # else the load would bring an axis with it
            self.loads.setdefault(value, load)
        return value

    def expand_reduction(self, term: Reduce, near: set[Buffer], new: dict[Term, Term]) -> Term:
        # It gets names that no root's axis has, so that equal reductions are one term.
        free = {axis: axis.expr for axis in term.free}
        named = terms.bind(term.combiner, term.axes, term.body, free, stem="r")
        assert isinstance(named, Reduce)
        axis, body = named.axes[-1], self.expand(named.body, near, new)
        joined = _joined_steps(body, axis) if len(named.axes) == 1 else None
        if rows := _rows(named, body):
            along = tuple(x for x in named.axes if x not in rows)
            by_row = replace(named, axes=rows, body=replace(named, axes=along))
            return self.expand(by_row, near, new)
        if joined is None:
            return replace(named, body=body)
        # Peel those steps off, so that the rules see one plain sum and a few terms.
        first, count = joined
        inner = Axis("inner", axis.extent - count)
        rest = terms.substitute(named.body, {axis: inner.expr + (count if first == 0 else 0)})
        peeled = [terms.substitute(named.body, {axis: first + step}) for step in range(count)]
        main = terms.bind(term.combiner, [inner], rest, free)
        return self.expand(reduce(partial(terms.combine, term.combiner), peeled, main), near, new)


def _lengths(kernel: Kernel) -> set[Expr]:
    return {axis.extent for axis in kernel.all_axes[len(kernel.axes) :]}


def _rows(total: Reduce, body: Term) -> tuple[Axis, ...]:
    """The axes of a sum that tell rows apart, if its others are those of a maximum of each row."""
    for inner in (x for x in terms.walk([body]) if isinstance(x, Reduce)):
        along = [axis.extent for axis in total.axes if axis not in inner.free]
        if inner.combiner is Combiner.MAX and along == [axis.extent for axis in inner.axes]:
            return tuple(axis for axis in total.axes if axis in inner.free)
    return ()


def _joined_steps(body: Term, axis: Axis) -> tuple[Expr, int] | None:
    """The first of the few steps that a concatenation puts at one end, and how many they are."""
    if axis.extent.lo <= heuristics.PEELED_STEPS:
        return None
    for term in terms.walk([body], lambda x: not isinstance(x, Reduce)):
        match term:
            case Apply(op=Op.LESS_THAN, args=(Index() as at, end), attrs=(False,)):
                joint = terms.index_of(end) if at.expr.atom == axis else None
                for count in range(1, heuristics.PEELED_STEPS + 1):
                    if joint == count:
                        return as_expr(0), count
                    if joint == axis.extent - count:
                        return axis.extent - count, count
    return None
