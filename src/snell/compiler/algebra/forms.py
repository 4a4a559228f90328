"""Equivalent forms of a region's definitions, from an e-graph that `rules.egg` grows.

Each reduction goes in with the definitions near it written out, so that a rule can see across
them. What comes out is cut into definitions again, for the plan to store or fuse.
"""

import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from snell.compiler.algebra import heuristics
from snell.compiler.algebra.definitions import Form, is_known_at_load_time, without_dead
from snell.compiler.algebra.egraph import EGraph, Found
from snell.compiler.algebra.expansion import Expansion
from snell.compiler.algebra.linearity import linearised
from snell.compiler.kernel import online, terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.lower import index_for
from snell.compiler.kernel.terms import Load, Reduce, Term
from snell.compiler.kernel.work import operations
from snell.compiler.roles import Role
from snell.compiler.search import oracle
from snell.errors import MiscompileWarning

_TEXT = Path(__file__).with_name("rules.egg").read_text(encoding="utf-8")
LANGUAGE, *_NAMED = re.split(r"\n;; (\w+):.*", _TEXT)
RULES = dict(zip(_NAMED[::2], _NAMED[1::2], strict=True))
SUMMARIES = dict(re.findall(r"\n;; (\w+): (.*)", _TEXT))

Changes = dict[Kernel, Found]  # a new value for some of the definitions


def forms(written: Form) -> dict[str, Form]:
    """The distinct forms, by name."""
    definitions, names = linearised(written), {written: "as written"}
    for name, form in _saturated(definitions).items():
        names.setdefault(form, name)
    return {name: form for form, name in names.items()}


def _saturated(definitions: Form) -> dict[str, Form]:
    expansion = Expansion(definitions)
    values = expansion.values
    roots = list(values.values())
    has_nested_sums = any(len(_reductions(root)) > 1 for root in roots)
    if not has_nested_sums or sum(map(operations, roots)) < heuristics.WORTH_REWRITING:
        return {"less work": definitions}
    graph = EGraph(LANGUAGE, RULES.values(), roots)

    def best(cost: Callable[[Term], Any]) -> Changes:
        extracted = zip(values, graph.extract(roots, cost), strict=True)
        return {kernel: found for kernel, found in extracted if found.rules}

    @cache
    def holds(kernel: Kernel, found: Found) -> bool:
        """A rule that is wrong must not give a wrong answer."""
        agrees = oracle.agree(kernel.axes, values[kernel], found.term)
        if not agrees:
            problem = f"snell has a bug: it threw away what {sorted(found.rules)} made of"
            warnings.warn(f"{problem}\n{kernel}", MiscompileWarning, stacklevel=2)
        return agrees

    least_work = best(operations)
    less_work = {
        kernel: found
        for kernel, found in least_work.items()
        if operations(found.term) < heuristics.CLEAR_GAIN * operations(values[kernel])
    }
    one_pass = less_work | {
        kernel: found
        for kernel, found in best(_passes_then_operations).items()
        if any(map(online.is_online, _reductions(found.term)))
    }
    rivals = {"less work": less_work, "one pass": one_pass, "least work": least_work}
    results = {}
    for name, changes in rivals.items():
        checked = {kernel: found for kernel, found in changes.items() if holds(kernel, found)}
        results[name] = _rewritten(definitions, checked, expansion.loads)
    return results


def _reductions(root: Term) -> list[Reduce]:
    return [x for x in terms.walk([root]) if isinstance(x, Reduce)]


def _is_over_passes(total: Reduce) -> bool:
    """Whether each of its steps makes a pass of its own. Stored, those can run side by side."""
    passes = (x for x in _reductions(total.body) if online.is_online(x))
    return not online.is_online(total) and any(x.free == total.span for x in passes)


def _passes_then_operations(root: Term) -> tuple[float, float]:
    order = terms.walk([root])
    levels = online.pass_counts(order)
    reductions = [x for x in order if isinstance(x, Reduce)]
    passes = {(x.axes, levels[x]) for x in reductions if online.is_online(x)}
    plain = sum(not online.is_online(x) for x in reductions)
    return plain + heuristics.PASS_WEIGHT * len(passes), operations(root)


def _is_of_weights(term: Term) -> bool:
    """Whether it is made from several weights, or from a sum of one, and from nothing else."""
    is_work = isinstance(term, Reduce) or len(terms.loads([term])) > 1
    return is_work and bool(terms.loads([term])) and is_known_at_load_time(term)


def _rewritten(definitions: Form, changes: Changes, loads: Mapping[Term, Load]) -> Form:
    """With each new reduction a definition of its own. What was written out is loaded again."""
    result: list[Kernel] = []
    defined: dict[Term, Load] = {}

    def define(term: Term, reader: Kernel) -> Term:
        others = sorted(term.free - {*reader.axes})
        free = [axis for axis in (*reader.axes, *others) if axis in term.free]
        axes, index = index_for(tuple(axis.extent for axis in free))
        renamed = dict(zip(free, index, strict=True))
        if isinstance(term, Reduce):
            value = terms.bind(term.combiner, term.axes, term.body, renamed)
        else:
            value = terms.substitute(term, renamed)
        if value not in defined:
            role = Role.WEIGHT if _is_of_weights(value) else Role.TEMPORARY
            write = terms.fill(f"{reader.writes[0].name}.{len(defined)}", axes, value, role)
            defined[value] = write.read
            result.append(replace(reader, axes=axes, stores=(write,)))
        # An earlier reader may have had the axes in another order.
        places = dict(zip(axes, (axis.expr for axis in free), strict=True))
        return terms.substitute(defined[value], places)

    for kernel in definitions:
        if kernel in changes:
            value, rules = changes[kernel]
            kernel = replace(kernel, rules=kernel.rules | rules)
            new: dict[Term, Term] = {}
            rows = [x.body for x in _reductions(value) if _is_over_passes(x)]
            bodies = [x.body for x in _reductions(value) if not _is_of_weights(x)]
            operands = [x for body in bodies for x in body.children if _is_of_weights(x)]
            for term in terms.walk([value], lambda x: x not in loads):
                moved = loads.get(term) or terms.rebuild(term, new)
                is_stored = isinstance(moved, Reduce) or term in rows or term in operands
                new[term] = define(moved, kernel) if is_stored else moved
            kernel = replace(kernel, stores=(replace(kernel.stores[0], value=new[value]),))
        result.append(kernel)
    return without_dead(result)
