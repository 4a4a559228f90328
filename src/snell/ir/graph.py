"""The primitives and views, and the static graph that a model is."""

from __future__ import annotations

import textwrap
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import Any, Protocol

import numpy as np

from snell.ir.dtypes import Array, DType, Scalar
from snell.ir.symbolic import Expr, Shape, Var, product


class Op(Enum):
    """What a node does. The comments give its arguments, then its `attrs` in brackets.

    The names are in saved files, and in the keys of tuning records, so they never change.
    """

    __hash__ = object.__hash__  # Enum's own is written in Python, and graphs hash a great deal

    # Sources
    INPUT = auto()  # [name]
    WEIGHT = auto()  # [name, data]
    STATE = auto()  # [name, data]: the value when the call begins
    CONST = auto()  # [value], everywhere

    # Primitives. Element-wise arguments have the node's own shape.
    LOG2 = auto()
    EXP2 = auto()
    SIN = auto()  # [quarter turns added to the angle]: 1 gives a cosine that keeps its phase
    SQRT = auto()
    RECIP = auto()
    ADD = auto()
    MUL = auto()
    DIV = auto()  # integers round towards zero
    MOD = auto()  # the sign is the dividend's
    AND = auto()
    LESS_THAN = auto()  # [or_equal]
    SELECT = auto()  # condition, if true, if false
    CAST = auto()  # [Rounding or None]
    BITCAST = auto()
    SUM_REDUCE = auto()  # [dims], which are dropped
    MAX_REDUCE = auto()  # [dims]; NaN wins
    SCAN = auto()  # [dim, Combiner]: inclusive
    IOTA = auto()  # [start]: consecutive i64
    GATHER = auto()  # source, then an index for each of its dims, all of the node's shape
    # One that has an attribute is a check of values: [the index that it reads at if it fails]
    SCATTER = auto()  # base, values, then an index for each dim of the base; [Combiner or None]

    # Views: index arithmetic, and no work
    RESHAPE = auto()
    PERMUTE = auto()  # [the source's dim for each dim]
    EXPAND = auto()  # dims of size one are repeated
    SLICE = auto()  # [dim, start, step]
    PAD = auto()  # [dim, before, value]
    WINDOW = auto()  # [dim, step]: each window runs along a new last dim

    # Control. Such a node has no value of its own, and only its results read it.
    LOOP = auto()  # carries, operands to slice, the rest; [length, carries, sliced, reverse, body]
    WHILE = auto()  # carries, the rest; [body], which runs for as long as the first carry is true
    COND = auto()  # a test, the rest; [body if true, body if false]
    RESULT = auto()  # a control node; [place]. A loop's are its carries, and then stacks

    # The argument that a decision picks, which is settled before anything runs. See `rivals.py`.
    EITHER = auto()  # [the decision's name, a label for each argument]


class Rounding(StrEnum):
    """How a cast takes a float to a whole number. Without one, a cast to an integer truncates."""

    EVEN = "even"
    FLOOR = "floor"
    TRUNC = "trunc"


class Combiner(StrEnum):
    SUM = "sum"
    MAX = "max"
    PRODUCT = "product"  # only of a scan
    ANY = "any"  # only of a scatter, whose writes then keep no order: of several, any may stay

    def identity(self, dtype: DType) -> Scalar:
        if self is Combiner.MAX:
            return -np.inf if dtype.is_float else dtype.range[0]
        return int(self is Combiner.PRODUCT)


SOURCES = frozenset({Op.INPUT, Op.WEIGHT, Op.STATE})
VIEWS = frozenset({Op.RESHAPE, Op.PERMUTE, Op.EXPAND, Op.SLICE, Op.PAD, Op.WINDOW})
CONTROL = frozenset({Op.LOOP, Op.WHILE, Op.COND})
FLOAT_FUNCTIONS = frozenset({Op.LOG2, Op.EXP2, Op.SIN, Op.SQRT, Op.RECIP})
ARITHMETIC = FLOAT_FUNCTIONS | {Op.ADD, Op.MUL, Op.DIV, Op.MOD, Op.AND}
ELEMENTWISE = ARITHMETIC | {Op.LESS_THAN, Op.SELECT, Op.CAST, Op.BITCAST}
REDUCTIONS = {Op.SUM_REDUCE: Combiner.SUM, Op.MAX_REDUCE: Combiner.MAX}


class Data(Protocol):
    """An array, or anything that reads one on demand, such as a tensor in a file."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    def __array__(self) -> Array: ...


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Node:
    op: Op
    args: tuple[Node, ...]
    shape: Shape
    dtype: DType
    attrs: tuple[Any, ...] = ()
    origin: str = ""  # the user's line
    serial: int = 0  # later nodes have higher ones
    guards: tuple[Guard, ...] = ()

    def taking(self, args: tuple[Node, ...]) -> Node:
        """The same operation on other arguments."""
        if args == self.args:
            return self
        return Node(self.op, args, self.shape, self.dtype, self.attrs, self.origin)

    @property
    def name(self) -> str:
        """What a source is called."""
        return str(self.attrs[0])

    @property
    def can_fail(self) -> bool:
        divides = self.op in (Op.DIV, Op.MOD) and self.dtype.is_integer
        return divides or self.op in (Op.GATHER, Op.SCATTER) or self.op in CONTROL

    @property
    def bodies(self) -> list[Function]:
        return [x for x in self.attrs if isinstance(x, Function)] if self.op in CONTROL else []

    @property
    def bits(self) -> int:
        return product(self.shape).hi * self.dtype.bits


@dataclass(frozen=True)
class Guard:
    """A condition on the dims that only a call can settle: `slack` may not be negative."""

    slack: Expr
    message: str


@dataclass(frozen=True)
class Function:
    """One entry point. `nodes` are in the order of the user's program, arguments first."""

    nodes: tuple[Node, ...]
    outputs: Mapping[str, Node]
    updates: Mapping[Node, Node]
    dims: tuple[Var, ...] = ()
    guards: tuple[Guard, ...] = ()

    def sources(self, op: Op) -> list[Node]:
        return [node for node in self.nodes if node.op is op]

    @property
    def checks(self) -> list[Node]:
        """And the loops and branches that hold any."""
        own = (x for x in self.nodes if x.attrs and (x.op is Op.GATHER or x.op in CONTROL))
        return [x for x in own if x.op is Op.GATHER or any(body.checks for body in x.bodies)]

    @property
    def results(self) -> list[Node]:
        """What a call has to compute."""
        return [*self.outputs.values(), *self.updates.values(), *self.checks]

    def __str__(self) -> str:
        names = {node: f"%{number}" for number, node in enumerate(self.nodes)}
        lines = []
        for node in self.nodes:
            attrs = node.attrs[: 1 if node.op in SOURCES else len(node.attrs) - len(node.bodies)]
            words = ", ".join([*(names[arg] for arg in node.args), *map(str, attrs)])
            lines.append(f"{names[node]}: {node.dtype}{list(node.shape)} = {node.op.name}({words})")
            lines += [textwrap.indent(str(body), "    ") for body in node.bodies]
        lines += [f"output {name} = {names[node]}" for name, node in self.outputs.items()]
        lines += [f"update {old.name} = {names[new]}" for old, new in self.updates.items()]
        return "\n".join(lines)


def needed(nodes: Iterable[Node], roots: Iterable[Node], given: Container[Node] = ()) -> list[Node]:
    """Those of `nodes` that the roots depend on, looking no further than what is `given`."""
    ordered, live = list(nodes), set(roots)
    for node in reversed(ordered):
        if node in live and node not in given:
            live.update(node.args)
    return [node for node in ordered if node in live]
