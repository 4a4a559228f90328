"""Index notation: scalar terms over named axes, and the traversals that every stage uses.

A term is identified by a digest of its content, so equal terms are one value, and a digest is
also a cache key. A reduction binds its axes, which hide any outer axis of the same name.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from snell.compiler.kernel.layout import Buffer
from snell.compiler.roles import Role
from snell.ir import dtypes
from snell.ir.digest import digest
from snell.ir.dtypes import DType, Range, Scalar
from snell.ir.graph import Combiner, Op
from snell.ir.symbolic import Expr, Shape, Size, Var, as_expr, at_most

LARGEST_INDEX = 2**62  # so that the sum of two still fits in 64 bits


class Axis(Var):
    """A variable that a loop runs over, from zero up to its extent."""

    extent: Expr

    def __init__(self, name: str, extent: Size) -> None:
        # A variable with one value would turn into a constant, and this loop may yet be empty.
        super().__init__(name, 0, max(as_expr(extent).hi - 1, 1), as_expr(extent))


class Loaded(Var):
    """An index that comes from data. It is checked against `extent` when it is computed."""

    extent: Expr

    def __init__(self, value: Term, extent: Expr) -> None:
        # A range of one value would turn the index into a constant, and lose its check.
        super().__init__(f"@{value.key}", 0, max(extent.hi - 1, 1), extent)
        self.value = value


class Pass(Enum):
    """What an online reduction is written with: see `online.py`.

    The values are in the keys of tuning records, so they never change.
    """

    ONLINE = "LANE"  # the reduction's body: a summand, and perhaps a rescaling factor and a drift
    OLD = "OLD"  # the running maximum of a value, or the total of such a body, before a chunk
    NEW = "NEW"  # and after it


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    dtype: DType
    key: str = field(init=False)
    children: tuple[Term, ...] = field(init=False)  # with the values of loaded indices
    free: frozenset[Axis] = field(init=False)
    range: Range = field(init=False)  # of an integer or boolean term

    def _seal(self, label: object, args: Sequence[Term] = (), index: Sequence[Expr] = ()) -> None:
        """Work out the fields above, once. They are read far more often than terms are made."""
        variables = sorted({leaf for expr in index for leaf in expr.leaves})
        children = (*args, *(x.value for x in variables if isinstance(x, Loaded)))
        free = frozenset(x for x in variables if isinstance(x, Axis))
        free = free.union(*(child.free for child in children))
        if isinstance(self, Reduce):
            free = free.difference(self.axes)
        bounds = None if self.dtype.is_float else _range(self)
        if bounds is None or not self.dtype.holds(bounds):
            bounds = self.dtype.range
        key = digest(f"{self.dtype} {label} {[x.key for x in args]} {[x.key for x in index]}")
        self.__dict__.update(key=key, children=children, free=free, range=bounds)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Term) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return _show(self)


@dataclass(frozen=True, eq=False, repr=False)
class Const(Term):
    value: Scalar

    def __post_init__(self) -> None:
        self.__dict__["value"] = self.dtype.convert(self.value)
        self._seal(self.value)


@dataclass(frozen=True, eq=False, repr=False)
class Index(Term):
    """An index expression as a value."""

    expr: Expr

    def __post_init__(self) -> None:
        self._seal("index", index=[self.expr])


@dataclass(frozen=True, eq=False, repr=False)
class Load(Term):
    buffer: Buffer
    index: Shape

    def __post_init__(self) -> None:
        self._seal(self.buffer.key, index=self.index)


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Term):
    op: Op | Pass
    args: tuple[Term, ...]
    attrs: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        tag = self.op.value if isinstance(self.op, Pass) else self.op.name
        self._seal(f"{tag} {self.attrs}", self.args)


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Term):
    combiner: Combiner
    axes: tuple[Axis, ...]
    body: Term
    within: str = ""  # a pass, if it only covers the chunk of steps which that has reached

    def __post_init__(self) -> None:
        self._seal(f"{self.combiner}{self.within} {[x.key for x in self.axes]}", [self.body])

    @property
    def span(self) -> frozenset[Axis]:
        """The axes that it takes a step for each combination of."""
        return self.free.union(self.axes)


@dataclass(frozen=True, eq=False, repr=False)
class Store(Term):
    """Writes `value`, or combines it with what is there."""

    buffer: Buffer
    index: Shape
    value: Term
    combiner: Combiner | None = None
    races: bool = False  # of the steps that write one element, any may be the last

    def __post_init__(self) -> None:
        how = Combiner.ANY if self.races else self.combiner
        self._seal(f"store {self.buffer.key} {how}", [self.value], self.index)

    @property
    def read(self) -> Load:
        return load(self.buffer, self.index)


def _range(term: Term) -> Range | None:
    """Bounds on an integer term, supposing that it doesn't wrap."""
    match term:
        case Const(value=value):
            return int(value), int(value)
        case Index(expr=expr):
            return expr.lo, expr.hi
        case Load(buffer=buffer):
            return buffer.range
        case Apply(op=Op.CAST, args=(x,)) if not x.dtype.is_float:
            return x.range
        case Apply(op=Op.ADD, args=(a, b)):
            return a.range[0] + b.range[0], a.range[1] + b.range[1]
        case Apply(op=Op.MUL, args=(a, b)):
            ends = [x * y for x in a.range for y in b.range]
            return min(ends), max(ends)
        case Apply(op=Op.AND, args=args) if any(x.range[0] >= 0 for x in args):
            return 0, min(x.range[1] for x in args if x.range[0] >= 0)
        case Apply(op=Op.DIV, args=(a, b)) if a.range[0] >= 0 and b.range[0] > 0:
            return a.range[0] // b.range[1], a.range[1] // b.range[0]
        case Apply(op=Op.SELECT, args=(test, a, b)):
            lows, highs = zip(a.range, b.range, strict=True)
            if isinstance(test, Apply) and test.op is Op.LESS_THAN and {*test.args} == {a, b}:
                pick = min if test.args == (a, b) else max
                return pick(lows), pick(highs)
            return min(lows), max(highs)
    return None


_SYMBOLS = {Op.ADD: "+", Op.MUL: "*", Op.DIV: "/", Op.MOD: "%", Op.AND: "&", Op.LESS_THAN: "<"}


def _show(root: Term) -> str:
    """Whatever is used twice gets a name, so that the text is no larger than the term."""
    order, shown, named = walk([root]), dict[Term, str](), list[str]()
    uses = Counter(child for term in order for child in term.children)
    for term in order:
        shown[term] = _format(term, shown)
        if uses[term] > 1 and term.children:
            named.append(f"t{len(named)} = {shown[term]}")
            shown[term] = f"t{len(named) - 1}"
    return shown[root] + (f" where {'; '.join(named)}" if named else "")


def _format(term: Term, shown: Mapping[Term, str]) -> str:
    parts = [shown[child] for child in term.children]
    checked = (x for x in leaves(term) if isinstance(x, Loaded))
    names: dict[Var, Size] = {
        x: Var(f"checked({shown[x.value]})", x.lo, x.hi).expr for x in checked
    }
    match term:
        case Const(value=value):
            return f"{value:.7g}" if term.dtype.is_float else str(value)
        case Index(expr=expr):
            return str(expr.substitute(names))
        case Load(buffer=buffer, index=index):
            return f"{buffer.name}{[x.substitute(names) for x in index]}"
        case Store(buffer=buffer, index=index, combiner=combiner):
            place = [x.substitute(names) for x in index]
            return f"{buffer.name}{place} {combiner or ''}= {parts[0]}"
        case Reduce(combiner=combiner, axes=axes, within=within):
            steps = (f"{a} in the chunk" if within else f"{a} < {a.extent}" for a in axes)
            return f"{combiner}({', '.join(steps)}: {parts[0]})"
        case Apply(op=Op() as op, attrs=attrs) if op in _SYMBOLS:
            or_equal = "=" if any(attrs) else ""
            return f"({parts[0]} {_SYMBOLS[op]}{or_equal} {parts[1]})"
        case Apply(op=op, attrs=attrs):
            name = term.dtype if op is Op.CAST else op.name.lower()
            return f"{name}({', '.join([*parts, *(str(attr) for attr in attrs if attr)])})"
    return type(term).__name__


# Constructors that simplify. Each simplification is exact: floats are never touched.


def load(buffer: Buffer, index: Iterable[Expr]) -> Load:
    return Load(buffer.dtype, buffer, tuple(index))


def store(buffer: Buffer, index: Iterable[Expr], value: Term) -> Store:
    return Store(buffer.dtype, buffer, tuple(index), value)


def fill(name: str, axes: Sequence[Axis], value: Term, role: Role = Role.TEMPORARY) -> Store:
    """Stores a value in a new buffer, which has a dim for each of these axes."""
    buffer = Buffer.plain(name, (axis.extent for axis in axes), value.dtype, role)
    return store(buffer, (axis.expr for axis in axes), value)


def index_value(expr: Expr, dtype: DType = dtypes.i64) -> Term:
    return Const(dtype, expr.lo) if expr.is_constant else Index(dtype, expr)


def index_of(term: Term) -> Expr | None:
    if isinstance(term, Const) and term.dtype.is_integer and abs(term.value) < LARGEST_INDEX:
        return as_expr(int(term.value))
    return term.expr if isinstance(term, Index) else None


def loaded(value: Term, extent: Expr) -> Expr:
    """`value` as an index below `extent`, with no check if none is needed."""
    known = index_of(value)
    if known is not None and known.lo >= 0 and at_most(known + 1, extent):
        return known
    return Loaded(cast(value, dtypes.i64), extent).expr


def cast(value: Term, dtype: DType) -> Term:
    return apply(Op.CAST, dtype, (value,), (None,))


def less(a: Term, b: Term) -> Term:
    return apply(Op.LESS_THAN, dtypes.boolean, (a, b), (False,))


def select(test: Term, a: Term, b: Term) -> Term:
    return apply(Op.SELECT, a.dtype, (test, a, b))


def binary(op: Op, a: Term, b: Term | int) -> Term:
    return apply(op, a.dtype, (a, Const(a.dtype, b) if isinstance(b, int) else b))


def magnitude(x: Term) -> Term:
    """|x|, as the tensors spell it. Adding zero clears a zero's sign."""
    return select(less(x, Const(x.dtype, 0)), binary(Op.MUL, x, -1), binary(Op.ADD, x, 0))


def magnitude_of(term: Term) -> Term | None:
    """x, if the term is |x|."""
    match term:
        case Apply(op=Op.SELECT, args=(_, Apply(args=(x, *_)), _)) if x.dtype.is_float:
            return x if term == magnitude(x) else None
    return None


def horner_step(term: Term) -> tuple[Term, ...]:
    """The parts of `(a * x + b) * x + c`, whose last product a device needn't round. It must round
    any other, as code may rely on that."""
    match term:
        case Apply(op=Op.ADD, args=(Apply(op=Op.MUL, args=(inner, x)), Const() as c)):
            match inner:
                case Apply(op=Op.ADD, args=(Apply(op=Op.MUL, args=factors), Const())):
                    return (inner, x, c) if x in factors and term.dtype.is_float else ()
    return ()


def combine(combiner: Combiner, a: Term, b: Term) -> Term:
    """Two values of a type that needs no rounding, reduced. NaN wins."""
    if combiner is not Combiner.MAX:
        return binary(Op.ADD if combiner is Combiner.SUM else Op.MUL, a, b)
    keeps, is_number = (apply(Op.LESS_THAN, dtypes.boolean, (x, a), (True,)) for x in (b, a))
    return select(is_number, select(keeps, a, b), a)


def apply(op: Op | Pass, dtype: DType, args: Sequence[Term], attrs: tuple[Any, ...] = ()) -> Term:
    exact = not dtype.is_float and not any(arg.dtype.is_float for arg in args)
    match op, args:
        case Op.SELECT, (Const(value=value), a, b):
            return a if value else b
        case Op.CAST, (x,) if x.dtype == dtype and attrs == (None,):
            return x
        case Op.CAST, (Const(value=value) as x,) if exact or (dtype.is_float and attrs == (None,)):
            if exact or x.dtype.is_float or abs(value) < 2**24:  # a larger one might round twice
                return Const(dtype, value)
        case Op.LESS_THAN, (a, b) if exact:
            left, right = index_of(a), index_of(b)
            if left is not None and right is not None:
                gap = right - left + int(attrs[0])
                if at_most(1, gap) or at_most(gap, 0):
                    return Const(dtype, at_most(1, gap))
        case Op.AND, (Const(value=value) as a, b) | (b, Const(value=value) as a) if dtype.bits == 1:
            return b if value else a
        case Op() as op, _ if exact and dtype.is_integer:
            return _integer(op, dtype, args) or Apply(dtype, op, tuple(args), attrs)
    return Apply(dtype, op, tuple(args), attrs)


_ON_INDICES: dict[Op, Callable[[Expr, Expr], Expr]] = {
    Op.CAST: lambda a, _: a,
    Op.ADD: Expr.__add__,
    Op.MUL: Expr.__mul__,
    Op.DIV: Expr.__floordiv__,
    Op.MOD: Expr.__mod__,
}


def _integer(op: Op, dtype: DType, args: Sequence[Term]) -> Term | None:
    """Integer arithmetic as an index expression, or with its constants gathered."""
    exprs = [x for x in map(index_of, args) if x is not None]
    if len(exprs) == len(args):
        a, b = exprs[0], exprs[-1]
        defined = op in (Op.CAST, Op.ADD, Op.MUL) or (a.lo >= 0 and b.lo > 0)
        if defined and op in _ON_INDICES:
            result = _ON_INDICES[op](a, b)
            if dtype.holds((result.lo, result.hi)) and max(-result.lo, result.hi) < LARGEST_INDEX:
                return index_value(result, dtype)
    match op, args:
        case (Op.ADD, (x, Const(value=0))) | (Op.MUL, (x, Const(value=1))):
            return x
        case Op.ADD, (Apply(op=Op.ADD, args=(x, Const(value=first))), Const(value=second)):
            return binary(Op.ADD, x, int(first + second))
        case Op.CAST, (Apply(op=Op.CAST, args=(x,)) as middle,) if not x.dtype.is_float:
            if middle.dtype.holds(x.range):
                return cast(x, dtype)
        case Op.CAST, (Apply(op=Op.ADD, args=(x, Const() as c)),) if 8 <= dtype.bits < x.dtype.bits:
            return binary(Op.ADD, cast(x, dtype), cast(c, dtype))  # sums wrap the same way
    return None


# Traversals


def walk(roots: Iterable[Term], enter: Callable[[Term], bool] = lambda _: True) -> list[Term]:
    """Each distinct term once, children first. Only terms that pass `enter` are looked into."""
    order: dict[Term, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        term, expanded = stack.pop()
        if expanded:
            order[term] = None
        elif term not in order:
            stack.append((term, True))
            if term.children and enter(term):
                stack.extend((child, False) for child in reversed(term.children))
    return list(order)


def leaves(term: Term) -> list[Var]:
    """The variables in a term's own index expressions."""
    if isinstance(term, Load | Store):
        return list(dict.fromkeys(leaf for expr in term.index for leaf in expr.leaves))
    return list(term.expr.leaves) if isinstance(term, Index) else []


def checks_divisor(term: Term) -> bool:
    divides = isinstance(term, Apply) and term.op in (Op.DIV, Op.MOD) and term.dtype.is_integer
    return divides and term.children[1].range[0] <= 0 <= term.children[1].range[1]


def loads(roots: Iterable[Term]) -> list[Load]:
    return [term for term in walk(roots) if isinstance(term, Load)]


def rebuild(term: Term, new: Mapping[Term, Term], values: Mapping[Var, Size] = {}) -> Term:
    """`term` with its children replaced from `new`, and variables in its own index by `values`."""

    def move(expr: Expr) -> Expr:
        inner = (leaf for leaf in expr.leaves if isinstance(leaf, Loaded))
        moved: dict[Var, Size] = {x: loaded(new.get(x.value, x.value), x.extent) for x in inner}
        return expr.substitute({**values, **moved})

    if not values and all(new.get(child, child) is child for child in term.children):
        return term
    match term:
        case Index(expr=expr):
            return index_value(move(expr), term.dtype)
        case Load(index=index):
            return replace(term, index=tuple(map(move, index)))
        case Store(index=index, value=value):
            return replace(term, index=tuple(map(move, index)), value=new.get(value, value))
        case Apply(op=op, args=args, attrs=attrs):
            return apply(op, term.dtype, [new.get(arg, arg) for arg in args], attrs)
        case Reduce(body=body):
            return replace(term, body=new.get(body, body))
    return term


def transform(roots: Sequence[Term], visit: Callable[[Term], Term]) -> list[Term]:
    """Rewrite from the leaves up: `visit` sees each term once its children are rewritten."""
    new: dict[Term, Term] = {}
    for term in walk(roots):
        new[term] = visit(rebuild(term, new))
    return [new[root] for root in roots]


def fresh_axis(extent: Expr, taken: Iterable[Axis], stem: str = "a") -> Axis:
    """The first axis of this extent that isn't taken.

    Naming every axis so makes two loops over the same values the same term.
    """
    used = set(taken)
    candidates = (Axis(f"{stem}{number}", extent) for number in itertools.count())
    return next(axis for axis in candidates if axis not in used)


def substitute(root: Term, values: Mapping[Axis, Expr]) -> Term:
    """`root` with its free axes replaced. Reductions are renamed so that they capture nothing."""
    moved: dict[Var, Size] = {a: x for a, x in values.items() if a in root.free and x.atom != a}
    if not moved:
        return root
    new: dict[Term, Term] = {}
    for term in walk([root], lambda t: not isinstance(t, Reduce) and not t.free.isdisjoint(moved)):
        if term.free.isdisjoint(moved):
            continue
        if isinstance(term, Reduce):
            inner = {axis: values.get(axis, axis.expr) for axis in term.free}
            new[term] = bind(term.combiner, term.axes, term.body, inner)
        else:
            new[term] = rebuild(term, new, moved)
    return new[root]


def bind(
    combiner: Combiner, over: Sequence[Axis], body: Term, rest: Mapping[Axis, Expr], stem: str = "a"
) -> Term:
    """A reduction of `body`, whose other free axes are replaced by `rest`.

    Online reductions name their axes apart, so that those of one pass agree.
    """
    stem = "p" if isinstance(body, Apply) and body.op is Pass.ONLINE else stem
    taken = [axis for expr in rest.values() for axis in Index(dtypes.i64, expr).free]
    renamed: dict[Axis, Axis] = {}
    for axis in over:
        renamed[axis] = fresh_axis(axis.extent, [*taken, *renamed.values()], stem)
    body = substitute(body, {**rest, **{old: new.expr for old, new in renamed.items()}})
    return Reduce(body.dtype, combiner, tuple(renamed.values()), body) if over else body
