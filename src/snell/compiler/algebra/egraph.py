"""Puts terms into an egglog e-graph, runs rules on it within bounds, and takes terms out again."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from snell.compiler.kernel import online, terms
from snell.compiler.kernel.terms import Apply, Axis, Const, Pass, Reduce, Term, binary, less, select
from snell.ir import dtypes
from snell.ir.graph import Combiner, Op

MOST_ROUNDS, MOST_ROWS = 48, 20_000
DATA_BITS = 30.0  # what is loaded is supposed to be no larger than 1e9
_NAMES = {op: op.name.title() for op in (Op.ADD, Op.MUL, Op.DIV, Op.RECIP, Op.EXP2, Op.LOG2)}
_OPS: dict[str, Op | Pass] = {name: op for op, name in _NAMES.items()}
_OPS |= {"Old": Pass.OLD, "New": Pass.NEW}


class Found(NamedTuple):
    term: Term
    rules: frozenset[str] = frozenset()


class EGraph:
    def __init__(self, language: str, rules: Iterable[str], roots: Sequence[Term]) -> None:
        from egglog import bindings  # slow to import, and a warm start doesn't need it

        self.terms, self.ids = terms.walk(roots), dict[object, int]()
        self.names = {term: f"(term {n})" for n, term in enumerate(self.terms)}
        self.loops = list(dict.fromkeys(x.axes for x in self.terms if isinstance(x, Reduce)))
        graph = bindings.EGraph()

        def run(text: str) -> Any:  # in small pieces: parsing one string takes quadratic time
            return graph.run_program(*graph.parse_program(text))

        for text in (language, *rules, *self.facts()):
            run(text)
        for _ in range(MOST_ROUNDS):
            ran, sizes = run("(run 1) (print-size)")
            if not ran.report.updated or sum(rows for _, rows in sizes.sizes) > MOST_ROWS:
                break
        tables = graph.freeze().functions
        read = {"i64": graph.value_to_i64, "f64": graph.value_to_f64}
        self.classes = {read["i64"](*row.inputs): row.output for row in tables["term"].rows}
        self.nodes = defaultdict[Any, list[tuple[str, list[Any], list[Any]]]](list)
        for name, table in tables.items():
            for row in table.rows if name[0].isupper() else ():
                inputs = list(zip(table.input_sorts, row.inputs, strict=True))
                plain = [read.get(s, graph.value_to_string)(x) for s, x in inputs if s != "E"]
                self.nodes[row.output].append((name, plain, [x for s, x in inputs if s == "E"]))

    def id_set(self, things: Iterable[object]) -> str:
        ids = " ".join(str(self.ids.setdefault(x, len(self.ids))) for x in things)
        return f"(set-of {ids})" if ids else "(set-empty)"

    def facts(self) -> Iterator[str]:
        yield from (f"(set (axes {n}) {self.id_set(x)})" for n, x in enumerate(self.loops))
        maxima: dict[Term, frozenset[Term]] = {}
        positive, norms, nonzero = set[Term](), set[Term](), set[Term]()
        for number, term in enumerate(self.terms):
            me, is_max = self.names[term], getattr(term, "combiner", None) is Combiner.MAX
            maxima[term] = frozenset([term] * is_max).union(*(maxima[x] for x in term.children))
            uses = self.id_set([*sorted(term.free), *maxima[term]])
            yield f"(set {me} {self.node(term, number)}) (set (uses {me}) {uses})"
            if not (isinstance(term, Apply | Reduce) and term.dtype.is_float):
                yield f"(set (scale {me}) {_bits(term):.1f})"
            if isinstance(term, Const) and term.dtype.is_float and math.isfinite(term.value):
                yield f"(value {me} {term.value:.17e})"
            if _never_negative(term, positive):
                positive.add(term)
                is_sum = isinstance(term, Reduce) and not is_max
                if is_sum or (isinstance(term, Apply) and not norms.isdisjoint(term.args)):
                    norms.add(term)
                    yield f"(norm {me})"
            if _never_zero(term, nonzero, positive, bool(maxima[term])):
                nonzero.add(term)
            is_large = isinstance(term, Const) and term.value > 2**-DATA_BITS
            if is_large or (term in norms and term in nonzero):
                size = DATA_BITS if term in norms else -math.log2(getattr(term, "value", 1))
                yield f"(divisor {me}) (set (scale (Recip {me})) {size:.1f})"
            yield from (f"(above {me} {self.names[x]})" for x in _floors(term))

    def node(self, term: Term, number: int) -> str:
        args, real = [self.names[x] for x in term.children], term.dtype.is_float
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
        best: dict[Any, Any] = {}
        stack, entered = [(x, False) for x in classes], set()
        while stack:
            here, ready = stack.pop()
            if ready:
                nodes = (x for x in self.nodes[here] if all(arg in best for arg in x[2]))
                found = [
                    self.build(name, plain, [best[x] for x in args]) for name, plain, args in nodes
                ]
                if len(found) > 1:
                    found.sort(key=lambda x: (cost(x.term), len(x.rules), x.term.key))
                best |= dict.fromkeys([here] * bool(found), found and found[0])
            elif here not in entered:
                entered.add(here)
                stack.append((here, True))
                stack += [(x, False) for *_, args in self.nodes[here] for x in args]
        return [best.get(x, Found(root)) for x, root in zip(classes, roots, strict=True)]

    def build(self, name: str, plain: list[Any], found: list[Found]) -> Found:
        rules = frozenset(plain if name == "By" else ()).union(*(x.rules for x in found))
        return Found(self.term(name, plain, [x.term for x in found]), rules)

    def term(self, name: str, plain: list[Any], args: list[Any]) -> Any:
        """Nothing is None."""
        x: Any = args[0] if args else None
        match name, plain:
            case "Leaf" | "Other", [n]:
                old = self.terms[n]
                return terms.rebuild(old, dict(zip(old.children, args, strict=False)))
            case "Round", [n]:
                return terms.cast(terms.cast(x, self.terms[n].dtype), x.dtype)
            case "Sum" | "Max", [j, *_]:
                return Reduce(x.dtype, Combiner(name.lower()), self.loops[j], x)
            case "Lane" | "Top", [j]:
                combiner = Combiner.SUM if name == "Lane" else Combiner.MAX
                return online.lane(combiner, self.loops[j], *filter(None, args))
            case "Scaled", [j]:
                return _scaled(self.loops[j], *args)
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


def _scaled(axes: tuple[Axis, ...], live: Term | None, factor: Term, total: Term) -> Term:
    if factor.dtype == dtypes.boolean:
        return select(factor, total, Const(total.dtype, 0))
    divides = isinstance(factor, Apply) and factor.op is Op.RECIP  # 1 / z itself may overflow
    factor = factor.children[0] if divides else factor
    if live:
        in_pass = any(map(online.is_lane, terms.walk([total])))
        any_live = Reduce(live.dtype, Combiner.MAX, axes, live)
        any_live = online.lane(Combiner.MAX, axes, live) if in_pass else any_live
        factor = select(any_live, factor, Const(factor.dtype, 1))
    return binary(Op.DIV if divides else Op.MUL, total, factor)


def _bits(term: Term) -> float:
    """Of a value that is given, or isn't a float."""
    if isinstance(term, Const):
        return math.log2(max(abs(term.value), 1)) if term.value == term.value else math.inf
    return DATA_BITS if term.dtype.is_float else min(term.dtype.bits - 1, DATA_BITS)


def _never_negative(term: Term, known: set[Term]) -> bool:
    match term:
        case Const(value=value):
            return value >= 0
        case Apply(op=Op.MUL, args=(a, b)) if a == b:
            return True
        case Apply(op=op) if op in (Op.EXP2, Op.SQRT) or terms.magnitude_of(term):
            return True
        case Apply(op=Op.SIN | Op.LOG2 | Op.BITCAST):
            return False
    computed = isinstance(term, Apply | Reduce) and term.dtype.is_float
    if computed:
        return known.issuperset(term.children)
    return not term.dtype.is_float and term.range[0] >= 0


def _never_zero(term: Term, known: set[Term], positive: set[Term], has_maximum: bool) -> bool:
    """Of what is never negative. A sum of weights that are measured from their maximum isn't zero
    either, so those weights count too."""
    match term:
        case _ if term not in positive:
            return False
        case Const(value=value):
            return value > 0
        case Apply(op=Op.EXP2):
            return has_maximum
        case Apply(op=Op.ADD, args=args):
            return not known.isdisjoint(args)
        case Apply(op=Op.SELECT, args=(_, a, b)):
            return known.issuperset((a, b)) or not known.isdisjoint(_floors(term))
    return bool(term.children) and known.issuperset(term.children)


def _floors(term: Term) -> Sequence[Term]:
    """The arguments that a term is no less than, wherever the data is finite."""
    match term:
        case Apply(op=Op.SELECT, args=(test, a, b)) if (usual := _usually(test)) is not None:
            return [a if usual else b]
        case Apply(op=Op.SELECT, args=(Apply(op=Op.LESS_THAN, args=compared), a, b)):
            return compared if compared == (b, a) else ()
    return ()


def _usually(test: Term) -> bool | None:
    """A test's outcome, if it is the same for all finite data."""
    match test:
        case Apply(op=Op.LESS_THAN, args=(x, Const(value=True))) if x.dtype == dtypes.boolean:
            return None if (usual := _usually(x)) is None else not usual
        case Apply(op=Op.LESS_THAN, args=(a, b), attrs=(or_equal,)):
            low, high = (x.value if isinstance(x, Const) else 0 for x in (a, b))
            return or_equal if a == b else low < high if math.isinf(high - low) else None
        case Apply(op=Op.AND | Op.ADD as op, args=args):
            outcomes, settles = {*map(_usually, args)}, op is Op.ADD
            return settles if settles in outcomes else None if None in outcomes else not settles
    return None
