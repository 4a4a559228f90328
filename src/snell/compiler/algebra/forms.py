"""Equivalent forms of a region's definitions, from an e-graph that `rules.egg` grows.

Each reduction goes in with the definitions near it written out, so that a rule can see across
them. What comes out is cut into definitions again, for the plan to store or fuse.
"""

import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path

from snell.compiler.algebra.egraph import EGraph, Found
from snell.compiler.kernel import online, terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer, Role
from snell.compiler.kernel.lower import index_for
from snell.compiler.kernel.terms import Apply, Axis, Index, Load, Reduce, Term
from snell.compiler.search import oracle
from snell.errors import MiscompileWarning
from snell.ir.graph import Op
from snell.ir.symbolic import Expr, as_expr
from snell.schedulers import stages
from snell.schedulers.workload import typical_size

_TEXT = Path(__file__).with_name("rules.egg").read_text(encoding="utf-8")
LANGUAGE, *_NAMED = re.split(r"\n;; (\w+):.*", _TEXT)
RULES = dict(zip(_NAMED[::2], _NAMED[1::2], strict=True))
NEARBY = 32  # definitions that are written out in one reduction,
REACH = 3  # and reductions that are looked through to find them, its own included
LARGEST_TERM = 500
FEW = 4  # steps
WORTH_REWRITING = 20_000  # operations in a region
CLEAR_GAIN = 0.8  # of the work: less than this needs no timing to be believed

Form = tuple[Kernel, ...]


def forms(definitions: Form) -> dict[str, Form]:
    """The distinct forms, by name."""
    region = _Region(definitions)
    roots = list(region.closed.values())
    if not any(_count(x) > 1 for x in roots) or sum(map(work, roots)) < WORTH_REWRITING:
        return {"as written": definitions}
    graph = EGraph(LANGUAGE, RULES.values(), roots)
    cheapest, fewest = (
        {k: x for k, x in zip(region.closed, graph.extract(roots, cost), strict=True) if x.rules}
        for cost in (work, _passes_then_work)
    )
    clear = {
        k: x for k, x in cheapest.items() if work(x.term) < CLEAR_GAIN * work(region.closed[k])
    }
    merged = {k: x for k, x in fewest.items() if any(map(online.is_lane, terms.walk([x.term])))}
    found = {definitions: "as written"}
    for name, changes in (
        ("less work", clear),
        ("one pass", clear | merged),
        ("least work", cheapest),
    ):
        found.setdefault(region.rewritten(changes), name)
    return {name: form for form, name in found.items()}


def work(root: Term) -> float:
    """Operations, if no term is computed twice."""
    total = 0.0
    for term in terms.walk([root]):
        axes, cost = (term.axes, 1) if isinstance(term, Reduce) else ((), stages.cost(term))
        total += cost * math.prod(typical_size(x.extent) for x in term.free.union(axes))
    return total


def _count(root: Term) -> int:
    return sum(isinstance(x, Reduce) for x in terms.walk([root]))


def _passes_then_work(root: Term) -> tuple[float, float]:
    """A pass counts a little less than a plain reduction, since others may yet join it."""
    level = online.levels(terms.walk([root]))
    lanes = [(x.axes, n) for x, n in level.items() if isinstance(x, Reduce) and online.is_lane(x)]
    return _count(root) - len(lanes) + 0.99 * len(set(lanes)), work(root)


class _Region:
    def __init__(self, definitions: Form) -> None:
        self.definitions = definitions
        writes = [x.writes[0] for x in definitions]
        self.by_buffer = {
            buffer: x
            for buffer, x in zip(writes, definitions, strict=True)
            if x.is_definition and writes.count(buffer) == 1 and buffer.role is not Role.STATE
        }
        self.loads: dict[Term, Load] = {}  # that each written-out term stands for
        self.closed: dict[Kernel, Term] = {}
        self.trusted: dict[Term, bool] = {}
        for kernel in self.by_buffer.values():
            if _count(value := kernel.stores[0].value):
                closed = self.write_out(value, self.nearby(kernel), {})
                small = closed and len(terms.walk([closed])) <= LARGEST_TERM
                self.closed |= {kernel: closed} if closed and small else {}

    def nearby(self, root: Kernel) -> set[Buffer]:
        """A reduction of another length is the last thing on its way to be written out."""
        found, lengths = [root], {x.extent for x in root.all_axes[len(root.axes) :]}
        passed = {root: 0}  # reductions on the way to each definition
        for kernel in found:
            own = {x.extent for x in kernel.all_axes[len(kernel.axes) :]}
            if own <= lengths and (count := passed[kernel] + bool(own)) <= REACH:
                more = dict.fromkeys(self.by_buffer.get(x, root) for x in kernel.reads)
                found += [x for x in more if x not in found][: NEARBY - len(found)]
                passed = dict.fromkeys(more, count) | passed
        return {kernel.writes[0] for kernel in found}

    def write_out(self, root: Term, near: set[Buffer], new: dict[Term, Term]) -> Term | None:
        """Reductions get names that no root's axis has, so that equal ones are one term."""
        for term in terms.walk([root], lambda x: not isinstance(x, Reduce | Load) and x not in new):
            done: Term | None = new.get(term)
            if len(new) > 4 * LARGEST_TERM:
                return None
            if not done and isinstance(term, Reduce):
                done = self.write_out_reduction(term, near, new)
            elif not done and isinstance(term, Load) and term.buffer in near and _is_plain(term):
                done = self.write_out(self.by_buffer[term.buffer].value_at(term), near, new)
                if done and done.free == term.free:  # else the load would bring an axis with it
                    self.loads.setdefault(done, term)
            elif not done:
                done = term if isinstance(term, Load) else terms.rebuild(term, new)
            if not done:
                return None
            new[term] = done
        return new[root]

    def write_out_reduction(
        self, term: Reduce, near: set[Buffer], new: dict[Term, Term]
    ) -> Term | None:
        """A few steps that are joined to either end are taken apart from the others."""
        named = terms.bind(term.combiner, term.axes, term.body, {x: x.expr for x in term.free}, "r")
        assert isinstance(named, Reduce)
        axis, body = named.axes[-1], self.write_out(named.body, near, new)
        if not body or len(named.axes) > 1 or not (joint := _joint(body, axis)):
            return body and replace(named, body=body)
        (first, count), rest = joint, {x: x.expr for x in named.free}
        inner = Axis("inner", axis.extent - count)
        main = terms.substitute(named.body, {axis: inner.expr + count * (first == 0)})
        ends = (terms.substitute(named.body, {axis: first + n}) for n in range(count))
        middle = terms.bind(term.combiner, [inner], main, rest)
        whole = reduce(partial(terms.combine, term.combiner), ends, middle)
        return self.write_out(whole, near, new)

    def holds(self, kernel: Kernel, found: Found) -> bool:
        """A rule that is wrong must not give a wrong answer."""
        if found.term not in self.trusted:
            self.trusted[found.term] = oracle.agree(kernel.axes, self.closed[kernel], found.term)
            if not self.trusted[found.term]:
                problem = f"snell has a bug: it threw away what {sorted(found.rules)} made of"
                warnings.warn(f"{problem}\n{kernel}", MiscompileWarning, stacklevel=2)
        return self.trusted[found.term]

    def rewritten(self, changes: Mapping[Kernel, Found]) -> Form:
        """With each reduction a definition of its own, and without what nothing reads any more."""
        result: list[Kernel] = []
        fresh: dict[Term, Load] = {}

        def define(reduction: Reduce, like: Kernel) -> Term:
            others = sorted(reduction.free - {*like.axes})
            free = [x for x in (*like.axes, *others) if x in reduction.free]
            axes, index = index_for(tuple(x.extent for x in free))
            rest = dict(zip(free, index, strict=True))
            value = terms.bind(reduction.combiner, reduction.axes, reduction.body, rest)
            if value not in fresh:
                write = terms.fill(f"{like.writes[0].name}.{len(fresh)}", axes, value)
                fresh[value] = write.read
                result.append(replace(like, axes=axes, stores=(write,)))
            # An earlier reader may have had the axes in another order.
            places = dict(zip(axes, (x.expr for x in free), strict=True))
            return terms.substitute(fresh[value], places)

        for kernel in self.definitions:
            if (found := changes.get(kernel)) and self.holds(kernel, found):
                kernel, new = replace(kernel, rules=found.rules), dict[Term, Term]()
                for term in terms.walk([found.term], lambda x: x not in self.loads):
                    new[term] = moved = self.loads.get(term) or terms.rebuild(term, new)
                    if isinstance(moved, Reduce):
                        new[term] = define(moved, kernel)
                kernel = replace(kernel, stores=(replace(kernel.stores[0], value=new[found.term]),))
            result.append(kernel)
        return _live(result)


def _joint(body: Term, axis: Axis) -> tuple[Expr, int] | None:
    """The first of the few steps that a concatenation puts at one end, and how many they are."""
    for term in terms.walk([body], lambda x: not isinstance(x, Reduce)):
        match term:
            case Apply(op=Op.LESS_THAN, args=(Index(expr=at), end), attrs=(False,)) if (
                at.atom == axis
            ):
                cut = terms.index_of(end)
                for count in range(1, FEW + 1) if axis.extent.lo > FEW else ():
                    if cut in (count, axis.extent - count):
                        return as_expr(0) if cut == count else axis.extent - count, count
    return None


def _is_plain(load: Load) -> bool:
    return not load.children and not any(at.compounds for at in load.index)


def _live(kernels: list[Kernel]) -> Form:
    """A dead definition's nodes pass to the kernel that now does their work, and a lane that only
    one reads goes back into it, where no plan can part it from its pass."""
    live: list[Kernel] = []
    for kernel in reversed(kernels):
        users = [n for n, x in enumerate(live) if kernel.writes[0] in x.reads]
        if len(users) == 1 and online.is_lane(kernel.stores[0].value):
            live[users[0]] = live[users[0]].inlining(kernel)
        elif users or kernel.writes[0].role is not Role.TEMPORARY:
            live.append(kernel)
        elif heirs := [n for n, x in enumerate(live) if x.rules]:
            live[heirs[-1]] = replace(live[heirs[-1]], nodes=live[heirs[-1]].nodes | kernel.nodes)
    return tuple(reversed(live))
