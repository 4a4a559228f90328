"""Puts terms into an egglog e-graph, runs rules on it within bounds, and takes terms out again."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from snell.compiler.algebra import heuristics
from snell.compiler.algebra.facts import Facts, floors, given_bits, zero_guard
from snell.compiler.estimates import typical_size
from snell.compiler.kernel import online, terms
from snell.compiler.kernel.terms import Apply, Axis, Const, Pass, Reduce, Term, binary, less, select
from snell.ir import dtypes
from snell.ir.graph import Combiner, Op

_NAMES = {op: op.name.title() for op in (Op.ADD, Op.MUL, Op.DIV, Op.RECIP, Op.EXP2, Op.LOG2)}
_OPS: dict[str, Op | Pass] = {name: op for op, name in _NAMES.items()}
_OPS |= {"Old": Pass.OLD, "New": Pass.NEW}


class Found(NamedTuple):
    term: Term
    rules: frozenset[str] = frozenset()  # that made it


class _ENode(NamedTuple):
    constructor: str
    literals: list[Any]
    children: list[Any]  # e-classes


class EGraph:
    def __init__(self, language: str, rules: Iterable[str], roots: Sequence[Term]) -> None:
        self.terms = terms.walk(roots)
        self.names = {term: f"(term {number})" for number, term in enumerate(self.terms)}
        self.loops = list(dict.fromkeys(x.axes for x in self.terms if isinstance(x, Reduce)))
        self.ids: dict[object, int] = {}  # of axes and maxima, in egglog's sets
        self.classes: dict[int, Any] = {}  # the e-class of each term, by its number
        self.enodes = defaultdict[Any, list[_ENode]](list)  # of each e-class
        self._read(_saturated([language, *rules, *self.facts()]))

    def _read(self, graph: Any) -> None:
        tables = graph.freeze().functions
        readers = {
            "i64": graph.value_to_i64,
            "f64": graph.value_to_f64,
            "String": graph.value_to_string,
        }
        for row in tables["term"].rows:
            self.classes[graph.value_to_i64(*row.inputs)] = row.output
        constructors = {name: table for name, table in tables.items() if name[0].isupper()}
        for name, table in constructors.items():
            for row in table.rows:
                inputs = list(zip(table.input_sorts, row.inputs, strict=True))
                literals = [readers[sort](x) for sort, x in inputs if sort != "E"]
                children = [x for sort, x in inputs if sort == "E"]
                self.enodes[row.output].append(_ENode(name, literals, children))

    def id_set(self, things: Iterable[object]) -> str:
        ids = " ".join(str(self.ids.setdefault(x, len(self.ids))) for x in things)
        return f"(set-of {ids})" if ids else "(set-empty)"

    def facts(self) -> Iterator[str]:
        """The terms, and what is known of them, as commands of egglog."""
        for number, axes in enumerate(self.loops):
            yield f"(set (axes {number}) {self.id_set(axes)})"
            if math.prod(typical_size(axis.extent) for axis in axes) >= heuristics.LONG_SUM:
                yield f"(long {number})"
        known = Facts(self.terms)
        for number, term in enumerate(self.terms):
            name = self.names[term]
            uses = self.id_set([*sorted(term.free), *known.maxima[term]])
            yield f"(set {name} {self.node(term, number)}) (set (uses {name}) {uses})"
            bits, reciprocal_bits = given_bits(term), known.reciprocal_bits(term)
            if bits is not None:
                yield f"(set (scale {name}) {bits:.1f})"
            if isinstance(term, Const) and term.dtype.is_float and math.isfinite(term.value):
                yield f"(value {name} {term.value:.17e})"
            if term in known.norms:
                yield f"(norm {name})"
            if reciprocal_bits is not None:
                yield f"(divisor {name}) (set (scale (Recip {name})) {reciprocal_bits:.1f})"
            for floor in floors(term):
                yield f"(above {name} {self.names[floor]})"
            if guard := zero_guard(term):
                yield f"(spares {name} {self.names[guard.value]} {str(guard.keeps_nan).lower()})"

    def node(self, term: Term, number: int) -> str:
        """The constructor of `rules.egg` that stands for a term."""
        args = [self.names[x] for x in term.children]
        real = term.dtype.is_float
        match term:
            case Reduce(combiner=Combiner.SUM, axes=axes):
                return f"(Sum {self.loops.index(axes)} {args[0]})"
            case Reduce(axes=axes):
                return f"(Max {self.loops.index(axes)} {args[0]} {self.ids[term]})"
            case Apply(op=Op() as op) if real and op in _NAMES:
                return f"({_NAMES[op]} {' '.join(args)})"
            case Apply(op=Op.SELECT, args=(_, _, Const(value=0))) if real:
                return f"(Keep {args[0]} {args[1]})"
            case Apply(op=Op.SELECT, args=(test, Const(value=0), _)) if real:
                return f"(Keep (Not {self.names[test]}) {args[2]})"
            case Apply(args=(Apply(args=(x,), attrs=(None,)) as narrow,), attrs=(None,)) if (
                x.dtype == term.dtype == dtypes.widened(narrow.dtype) == dtypes.f32
            ):
                return f"(Round {self.terms.index(narrow)} {self.names[x]})"
            case Apply() if magnitude := terms.magnitude_of(term):
                return f"(Abs {self.names[magnitude]})"
            case Apply():
                return f"(Other {number} {' '.join([*args, '(Nothing)', '(Nothing)'][:3])})"
        return f"(Leaf {number})"

    def extract(self, roots: Sequence[Term], cost: Callable[[Term], Any]) -> list[Found]:
        """One choice for each class, children first. A node that needs its own class is passed
        over, so what comes out is acyclic, and takes time in proportion to the graph."""
        classes = [self.classes[self.terms.index(root)] for root in roots]
        best: dict[Any, Found] = {}
        entered = set()
        stack = [(eclass, False) for eclass in classes]
        while stack:
            eclass, children_done = stack.pop()
            if children_done:
                ready = [x for x in self.enodes[eclass] if all(y in best for y in x.children)]
                found = [self.build(x, [best[child] for child in x.children]) for x in ready]
                if len(found) > 1:
                    found.sort(key=lambda x: (cost(x.term), len(x.rules), x.term.key))
                if found:
                    best[eclass] = found[0]
            elif eclass not in entered:
                entered.add(eclass)
                stack.append((eclass, True))
                stack += [(child, False) for x in self.enodes[eclass] for child in x.children]
        return [best.get(x, Found(root)) for x, root in zip(classes, roots, strict=True)]

    def build(self, enode: _ENode, children: list[Found]) -> Found:
        own = enode.literals if enode.constructor == "By" else ()
        rules = frozenset(own).union(*(x.rules for x in children))
        return Found(
            self.term(enode.constructor, enode.literals, [x.term for x in children]), rules
        )

    def term(self, name: str, literals: list[Any], args: list[Any]) -> Any:
        """The term that a constructor of `rules.egg` stands for. `Nothing` is None."""
        x: Any = args[0] if args else None
        match name, literals:
            case "Leaf" | "Other", [n]:
                old = self.terms[n]
                return terms.rebuild(old, dict(zip(old.children, args, strict=False)))
            case "Round", [n]:
                return terms.cast(terms.cast(x, self.terms[n].dtype), x.dtype)
            case "Sum" | "Max", [j, *_]:
                return Reduce(x.dtype, Combiner(name.lower()), self.loops[j], x)
            case "OnlineSum" | "OnlineMax", [j]:
                combiner = Combiner.SUM if name == "OnlineSum" else Combiner.MAX
                return online.reduction(combiner, self.loops[j], *filter(None, args))
            case "Drifting", [j]:
                rescale = args[1] or Const(x.dtype, 1)
                return online.reduction(Combiner.SUM, self.loops[j], x, rescale, args[2])
            case "Before" | "After", _:
                return Apply(x.dtype, Pass.OLD if name == "Before" else Pass.NEW, (x.body,))
            case "Scaled", [j]:
                return _scaled(self.loops[j], *args) if args[1] else args[2]
            case "One", _:
                return Const(x.dtype, 1)
            case "IsFinite", _:
                return less(terms.magnitude(x), Const(x.dtype, math.inf))
            case "Keep", _:
                return select(x, args[1], Const(args[1].dtype, 0)) if x else args[1]
            case "Not", _:
                return less(x, Const(x.dtype, True))
            case "Abs", _:
                return terms.magnitude(x)
            case "Times", [factor]:
                return x if factor == 1 else binary(Op.MUL, x, Const(x.dtype, factor))
            case "Sub", _:
                return binary(Op.ADD, x, binary(Op.MUL, args[1], -1))
            case "Finite" | "Positive", _:
                limits = np.finfo(x.dtype.numpy)
                low = Const(x.dtype, float(limits.min if name == "Finite" else limits.tiny))
                high = Const(x.dtype, float(limits.max))
                x = select(less(x, high), x, high)  # NaN too, which would spoil even a sum of zeros
                return select(less(x, low), low, x)
        return Apply(x.dtype, _OPS[name], tuple(args)) if name in _OPS else x


def _saturated(program: Iterable[str]) -> Any:
    from egglog import bindings  # slow to import, and a warm start doesn't need it

    graph = bindings.EGraph()

    def run(text: str) -> Any:
        return graph.run_program(*graph.parse_program(text))

    for text in program:  # in small pieces: parsing one string takes quadratic time
        run(text)
    for _ in range(heuristics.MOST_ROUNDS):
        ran, sizes = run("(run 1) (print-size)")
        if not ran.report.updated or sum(rows for _, rows in sizes.sizes) > heuristics.MOST_ROWS:
            break
    return graph


def _scaled(axes: tuple[Axis, ...], live: Term | None, factor: Term, total: Term) -> Term:
    """`factor * total`. Where no step is `live` the factor is left out, since it may be NaN."""
    if factor.dtype == dtypes.boolean:
        return select(factor, total, Const(total.dtype, 0))
    divides = isinstance(factor, Apply) and factor.op is Op.RECIP  # 1 / z itself may overflow
    factor = factor.children[0] if divides else factor
    if live:
        if any(map(online.is_online, terms.walk([total]))):
            any_live = online.reduction(Combiner.MAX, axes, live)
        else:
            any_live = Reduce(live.dtype, Combiner.MAX, axes, live)
        factor = select(any_live, factor, Const(factor.dtype, 1))
    return binary(Op.DIV if divides else Op.MUL, total, factor)
