"""A function as JSON, and back.

Reading trusts nothing, and raises ValueError with the cause. It checks that each part is of its
kind and of a sane size. Whether the parts fit together is for the verifier to say.
"""

import copy
import math
import operator
import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any, TypeVar

from snell.ir import checks
from snell.ir.bodies import Body
from snell.ir.dtypes import DTYPES, DType, Scalar, u2, u3, u5, u6
from snell.ir.graph import CONTROL, SOURCES, Combiner, Function, Guard, Node, Op, Rounding
from snell.ir.symbolic import Atom, Compound, Expr, Var, as_expr, maximum, minimum
from snell.store.validation import expect, fields

LARGEST_DIM = 1 << 40
LARGEST_NUMBER = (1 << 63) - 1
MOST_DIMS = 64  # of a function, and of a shape
MOST_TERMS = 4096  # of a size or a shape, once it is multiplied out
DEEPEST_SIZE = 64
DEEPEST_BODY = 32
LONGEST_TEXT = 4096  # characters
CHECK = "CHECK"  # what a file calls a gather that is a check

# The kinds of each op's attributes. "dims" and "labels" stand for any number of them.
ATTRIBUTES: dict[Op, tuple[str, ...]] = {
    **dict.fromkeys(SOURCES, ("name",)),
    Op.CONST: ("element",),
    Op.SIN: ("number",),
    Op.LESS_THAN: ("flag",),
    Op.CAST: ("rounding",),
    Op.SUM_REDUCE: ("dims",),
    Op.MAX_REDUCE: ("dims",),
    Op.SCAN: ("number", "combiner"),
    Op.IOTA: ("size",),
    Op.SCATTER: ("combiner",),
    Op.PERMUTE: ("dims",),
    Op.SLICE: ("number", "size", "number"),
    Op.PAD: ("number", "size", "element"),
    Op.WINDOW: ("number", "number"),
    Op.LOOP: ("size", "number", "number", "flag", "body"),
    Op.WHILE: ("body",),
    Op.COND: ("body", "body"),
    Op.RESULT: ("number",),
    Op.EITHER: ("labels",),
}
_OPERATORS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": minimum,
    "max": maximum,
}
_DTYPES = {dtype.name: dtype for dtype in (*DTYPES, u2, u3, u5, u6)}
_FLOAT = re.compile(r"-?(inf|nan|[0-9]{1,32}(\.[0-9]{1,32})?(e[-+]?[0-9]{1,3})?)")
_LABEL = re.compile(r"[ -~]{1,100}")
_ORIGIN = re.compile(r"at (?:.*[/\\])?<?(.*?)>?:(\d+), in (.*)", re.DOTALL)
# Python looks for no source under a name in angle brackets, so a file can't point at a local one.
_BARE_ORIGIN = re.compile(r"(at <[^/\\]*>:[0-9]{1,9}, in [^/\\]*)?")
_T = TypeVar("_T")


def _kinds(op: Op, count: int) -> tuple[str, ...]:
    kinds = ATTRIBUTES.get(op, ())
    if kinds == ("dims",):
        return ("number",) * count
    return ("label",) * count if kinds == ("labels",) else kinds


def to_json(function: Function) -> dict[str, Any]:
    number = _numbers(function)
    origins: dict[str, int] = {}

    def origin(text: str) -> int:
        return origins.setdefault(text, len(origins))

    def attribute(value: Any) -> object:
        if not isinstance(value, Body):
            return _attribute(value)
        own = _numbers(value)
        outputs = [own[node] for node in value.outputs.values()]
        return {"nodes": [row(node, own) for node in value.nodes], "outputs": outputs}

    def row(node: Node, number: Mapping[Node, int]) -> list[object]:
        op, attrs, line = node.op.name, node.attrs, node.origin
        if node.op in SOURCES:
            attrs = attrs[:1]
        elif node.op is Op.GATHER and attrs:
            message, line = checks.parted(line)
            op, attrs = CHECK, (message,)
        args = [number[arg] for arg in node.args]
        shape = [_size(size) for size in node.shape]
        return [op, args, node.dtype.name, shape, [*map(attribute, attrs)], origin(line)]

    nodes = [row(node, number) for node in function.nodes]
    guards = []
    for guard in function.guards:
        problem, _, line = guard.message.partition("\n  ")
        guards.append([_size(guard.slack), _printable(problem), origin(line)])
    return {
        "dims": [[dim.name, dim.lo, dim.hi] for dim in function.dims],
        "nodes": nodes,
        "outputs": [[name, number[node]] for name, node in function.outputs.items()],
        "updates": [[number[old], number[new]] for old, new in function.updates.items()],
        "guards": guards,
        "origins": [_without_folders(text) for text in origins],
    }


def _numbers(function: Function) -> dict[Node, int]:
    return {node: n for n, node in enumerate(function.nodes)}


def _attribute(value: Any) -> object:
    match value:
        case Expr():
            return _size(value)
        case Combiner() | Rounding():
            return value.name
        case float():
            sign = "-" if math.copysign(1, value) < 0 else ""  # a NaN has one too
            return sign + repr(abs(value))
        case None | bool() | str():
            return value
    return operator.index(value)


def _size(size: Expr) -> object:
    def factor(atom: Atom) -> object:
        return [atom.op, _size(atom.a), _size(atom.b)] if isinstance(atom, Compound) else repr(atom)

    def joined(sign: str, parts: list[object], empty: int) -> object:
        if len(parts) > 1:
            return [sign, *parts]
        return parts[0] if parts else empty

    terms = []
    for monomial, coefficient in size.terms.items():
        factors = [factor(atom) for atom in monomial]
        terms.append(joined("*", factors if coefficient == 1 else [coefficient, *factors], 1))
    return joined("+", terms, 0)


def _without_folders(origin: str) -> str:
    found = _ORIGIN.fullmatch(origin)
    bare = _printable("at <{}>:{}, in {}".format(*found.groups())) if found else ""
    return bare if _BARE_ORIGIN.fullmatch(bare) else ""


def _printable(text: str) -> str:
    return "".join(x if x.isprintable() else "?" for x in text[:LONGEST_TEXT])


def from_json(value: Any, data: Callable[[Node], object]) -> Function:
    """`data` gives the value of a weight or a state."""
    dims, nodes, outputs, updates, guards, origins = fields(
        value, "dims", "nodes", "outputs", "updates", "guards", "origins"
    )
    reader = _Reader(dims, origins, data)
    reader.read(nodes)
    function = Function(
        tuple(reader.nodes),
        {text(name): reader.earlier(node) for name, node in rows(outputs, 2, "an output")},
        {reader.earlier(old): reader.earlier(new) for old, new in rows(updates, 2, "an update")},
        tuple(reader.dims.values()),
        tuple(reader.guard(*row) for row in rows(guards, 3, "a guard")),
    )
    expect(len(function.outputs) == len(outputs), "outputs with names of their own", outputs)
    expect(len(function.updates) == len(updates), "at most one update of a state", updates)
    return function


def rows(value: Any, width: int, what: str) -> list[list[Any]]:
    for row in _list(value):
        expect(isinstance(row, list) and len(row) == width, f"{what}, with {width} items", row)
    return _list(value)


def text(value: Any) -> str:
    fits = isinstance(value, str) and len(value) <= LONGEST_TEXT
    expect(fits, f"text of at most {LONGEST_TEXT} characters", value)
    return str(value)


def _list(value: Any, longest: float = math.inf) -> list[Any]:
    expect(isinstance(value, list), "a list", value)
    expect(len(value) <= longest, f"at most {longest} items", value)
    return list(value)


def _number(value: Any, low: int = -LARGEST_NUMBER, high: int = LARGEST_NUMBER) -> int:
    fits = type(value) is int and low <= value <= high
    expect(fits, f"a whole number from {low} to {high}", value)
    return int(value)


def _named(name: Any, members: Mapping[str, _T], what: str) -> _T:
    if text(name) not in members:
        raise ValueError(
            f"the {what} {reprlib.repr(name)} is unknown; if a newer snell wrote it, upgrade snell"
        )
    return members[name]


def _element(value: Any, dtype: DType) -> Scalar:
    if dtype.is_float:
        expect(_FLOAT.fullmatch(text(value)), "a float as text", value)
        return dtype.convert(float(value))
    if dtype.is_integer:
        return _number(value, *dtype.range)
    return _flag(value)


def _flag(value: Any) -> bool:
    expect(isinstance(value, bool), "true or false", value)
    return bool(value)


class _Reader:
    def __init__(self, dims: Any, origins: Any, data: Callable[[Node], object]) -> None:
        self.data, self.depth = data, 0
        self.nodes: list[Node] = []
        self.sizes: dict[str, Expr] = {}  # that have been read, by their text
        self.dims = {
            text(name): Var(name, _number(low, 0, LARGEST_DIM), _number(high, low, LARGEST_DIM))
            for name, low, high in rows(_list(dims, MOST_DIMS), 3, "a dim")
        }
        expect(len(self.dims) == len(dims), "dims with names of their own", dims)
        self.origins = [text(x) for x in _list(origins)]
        for origin in self.origins:
            bare = origin.isprintable() and _BARE_ORIGIN.fullmatch(origin)
            expect(bare, "an origin such as 'at <model.py>:7, in forward'", origin)

    def read(self, nodes: Any) -> None:
        for number, row in enumerate(rows(nodes, 6, "a node")):
            try:
                self.nodes.append(self.node(*row))
            except ValueError as error:
                raise ValueError(f"in node {number}, {error}") from None

    def body(self, value: Any) -> Body:
        nodes, outputs = fields(value, "nodes", "outputs")
        expect(self.depth < DEEPEST_BODY, f"bodies nested at most {DEEPEST_BODY} deep", self.depth)
        inner = copy.copy(self)
        inner.nodes, inner.depth = [], self.depth + 1
        inner.read(nodes)
        named = {str(n): inner.earlier(node) for n, node in enumerate(_list(outputs))}
        return Body(tuple(inner.nodes), named, {})

    def earlier(self, number: Any) -> Node:
        return self.nodes[_number(number, 0, len(self.nodes) - 1)]

    def origin(self, number: Any) -> str:
        return self.origins[_number(number, 0, len(self.origins) - 1)]

    def guard(self, slack: Any, problem: Any, origin: Any) -> Guard:
        expect(text(problem).isprintable(), "a line of text in a guard", problem)
        return Guard(self.size(slack), f"{problem}\n  {self.origin(origin)}".rstrip())

    def node(self, op: Any, args: Any, dtype: Any, shape: Any, attrs: Any, origin: Any) -> Node:
        if op == CHECK:
            return self.check(self.node(Op.GATHER.name, args, dtype, shape, [], origin), attrs)
        op, dtype = _named(op, Op.__members__, "op"), _named(dtype, _DTYPES, "dtype")
        sizes = tuple(map(self.size, _list(shape, MOST_DIMS)))
        terms = math.prod(len(size.terms) or 1 for size in sizes)
        expect(terms <= MOST_TERMS, f"a shape of at most {MOST_TERMS} terms", shape)
        kinds = _kinds(op, len(_list(attrs, MOST_DIMS)))
        expect(len(attrs) == len(kinds), f"{len(kinds)} attributes for {op.name}", attrs)
        values = tuple(self.attribute(*x, dtype) for x in zip(kinds, attrs, strict=True))
        if op in (Op.WEIGHT, Op.STATE):
            fixed = all(size.is_constant and size.lo >= 0 for size in sizes)
            expect(fixed, "a fixed shape", shape)
            values = (*values, self.data(Node(op, (), sizes, dtype, values)))
        arguments = tuple(
            map(self.earlier, _list(args, math.inf if op in CONTROL else MOST_DIMS + 2))
        )
        return Node(op, arguments, sizes, dtype, values, self.origin(origin))

    def check(self, gather: Node, attrs: Any) -> Node:
        expect(len(_list(attrs)) == 1, f"1 attribute for {CHECK}", attrs)
        message = text(attrs[0])
        expect(message.isprintable(), "a line of text in a check", message)
        origin = checks.origin(message, gather.origin)
        return replace(gather, attrs=(checks.failing_index(message),), origin=origin)

    def attribute(self, kind: str, value: Any, dtype: DType) -> object:
        match kind:
            case "name":
                return text(value)
            case "label":
                expect(_LABEL.fullmatch(text(value)), "a short label in plain words", value)
                return value
            case "element":
                return _element(value, dtype)
            case "flag":
                return _flag(value)
            case "size":
                return self.size(value)
            case "body":
                return self.body(value)
            case "rounding":
                return None if value is None else _named(value, Rounding.__members__, kind)
            case "combiner":
                return None if value is None else _named(value, Combiner.__members__, kind)
        return _number(value)

    def size(self, value: Any) -> Expr:
        key = repr(value)
        if key not in self.sizes:
            expect(_terms(value) <= MOST_TERMS, f"a size of at most {MOST_TERMS} terms", value)
            self.sizes[key] = self._evaluated(value)
        return self.sizes[key]

    def _evaluated(self, value: Any) -> Expr:
        if isinstance(value, str):
            expect(value in self.dims, "one of the entry point's dims", value)
            return self.dims[value].expr
        if not isinstance(value, list):
            return as_expr(_number(value))
        size = reduce(_OPERATORS[value[0]], map(self._evaluated, value[1:]))
        expect(_magnitude(size) <= LARGEST_NUMBER, "a size that stays within 64 bits", value)
        return size


def _terms(size: Any, depth: int = 0) -> int:
    """A bound on the terms that reasoning about a size may multiply it out to."""
    if not isinstance(size, list):
        return 1
    expect(depth < DEEPEST_SIZE, f"a size nested at most {DEEPEST_SIZE} deep", size)
    expect(len(size) >= 3 and text(size[0]) in _OPERATORS, "an operator and its operands", size)
    most = {"+": MOST_TERMS, "*": MOST_DIMS}.get(size[0], 2)
    expect(len(size) <= 1 + most, f"at most {most} operands", size)
    counts = [_terms(x, depth + 1) for x in size[1:]]
    return min(math.prod(counts) if size[0] == "*" else sum(counts), MOST_TERMS + 1)


def _magnitude(size: Expr) -> int:
    """A bound on every partial result, in whichever order a kernel works the size out."""
    return sum(
        abs(c) * math.prod(max(-atom.lo, atom.hi, 1) for atom in monomial)
        for monomial, c in size.terms.items()
    )
