"""A module's forward pass in snell's primitives, with *holes* for what a user's options decide.

A hole is an input node that has arguments, and whose attribute says what goes there. So one trace
serves every number format, cache and batch size.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from snell import Tensor
from snell.ir.graph import Function, Guard, Node, Op
from snell.ir.symbolic import Size, Var, as_expr
from snell.models.stored import StoredTensor
from snell.tensor.base import ORIGIN


@dataclass(frozen=True)
class Product:
    """Of its argument and a matrix of the shape (outputs, inputs), or each of a stack of them."""

    matrix: StoredTensor
    is_exact: bool  # whether it stays as it is stored, because its results are ranked


@dataclass(frozen=True)
class Routed:
    """The product of each row of its first argument and the expert that its second names."""

    matrix: StoredTensor


@dataclass(frozen=True)
class Rows:
    """Of an embedding, at the indices that its argument has."""

    matrix: StoredTensor


@dataclass(frozen=True)
class History:
    """Takes a token's (heads, 1, features), and gives those of every position of its text."""

    name: str
    window: int | None


Hole = Product | Routed | Rows | History


@dataclass(frozen=True)
class Trace:
    function: Function

    @property
    def inputs(self) -> dict[str, Node]:
        return {x.name: x for x in self.function.sources(Op.INPUT) if not x.args}

    @property
    def parameters(self) -> int:
        """In its matrices."""
        holes = map(hole_of, self.function.nodes)
        matrices = (x.matrix for x in holes if isinstance(x, Product | Routed | Rows))
        return sum({x.name: math.prod(x.shape) for x in matrices}.values())


def hole_of(node: Node) -> Hole | None:
    return node.attrs[0] if node.op is Op.INPUT and node.args else None


def remade(node: Node, args: list[Tensor], sizes: Mapping[Var, Size]) -> Tensor:
    """The same operation, at the same line, on other arguments and with other sizes."""
    shape = tuple(size.substitute(sizes) for size in node.shape)
    attrs = [x.substitute(sizes) if hasattr(x, "substitute") else x for x in node.attrs]
    token = ORIGIN.set(node.origin)
    try:
        return Tensor._make(node.op, args, shape, node.dtype, attrs)
    finally:
        ORIGIN.reset(token)


def guards_at(function: Function, sizes: Mapping[Var, Size]) -> list[Guard]:
    """Those that these sizes may fail."""
    own = (Guard(as_expr(x.slack.substitute(sizes)), x.message) for x in function.guards)
    return [x for x in own if x.slack.lo < 0]
