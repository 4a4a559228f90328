"""Cuts a function at its loops and branches, into pieces that have none.

The pieces run in order, and a `Loop` says which of them repeat. Values pass between them in
*locals*: states that last for one call. So a body is a function that updates its carries, and is
planned like any other. Only the last piece gives outputs and updates the program's own state.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from snell.compiler.estimates import TYPICAL_TRIPS, typical_size
from snell.compiler.graph import heuristics
from snell.compiler.graph.regions import Partition, Region, partition
from snell.ir import dtypes
from snell.ir.bodies import results
from snell.ir.graph import CONTROL, SOURCES, VIEWS, Function, Node, Op, needed
from snell.ir.symbolic import Expr, Shape, as_expr


@dataclass(frozen=True)
class Loop:
    """Repeats some pieces, or once they are linked, their waves. A branch repeats at most once."""

    span: range  # something always comes between its ends and those of any other loop
    count: Expr | None  # the most trips that it takes
    flag: Any = None  # a local, or its slot, that must be `wanted` before each trip
    wanted: bool = True


@dataclass(frozen=True)
class Pieces:
    parts: Sequence[Partition]
    loops: Sequence[Loop] = ()

    @property
    def outputs(self) -> Mapping[str, Node]:
        return self.parts[-1].function.outputs

    @property
    def regions(self) -> list[Region]:
        return [region for parts in self.parts for region in parts.regions]


class _Piece(NamedTuple):
    nodes: dict[Node, Node]  # for each node of the whole, its own
    updates: dict[Node, Node]


def trips(loops: Iterable[Loop], place: int, size: Callable[[Expr], int] = typical_size) -> int:
    """About how often a piece or a wave runs. Each branch counts as taken."""
    counts = (x.count for x in loops if place in x.span)
    return math.prod(TYPICAL_TRIPS if count is None else size(count) for count in counts)


def is_local(value: object) -> bool:
    return isinstance(value, Node) and value.op is Op.STATE and value.attrs[1] is None


def cut(function: Function, prefix: str = "") -> Pieces:
    """The names of the locals start with `prefix`."""
    if not any(node.op in CONTROL for node in function.nodes):
        return Pieces([partition(function)])
    cutter = _Cutter(prefix)
    new = cutter.inline(function, ())
    updates = {new[state]: new[node] for state, node in function.updates.items()}
    last = cutter.end_piece(updates, map(new.__getitem__, function.outputs.values()))
    pieces = []
    for own, updates in cutter.pieces:
        nodes = tuple(dict.fromkeys([*updates, *own.values()]))
        pieces.append(Function(nodes, {}, {x: own[y] for x, y in updates.items()}, function.dims))
    outputs = {name: last.nodes[new[node]] for name, node in function.outputs.items()}
    pieces[-1] = replace(pieces[-1], outputs=outputs)
    return Pieces(list(map(partition, pieces)), cutter.loops)


class _Cutter:
    """Inlines every body. A node goes to the first piece that needs it."""

    def __init__(self, prefix: str) -> None:
        self.prefix, self.pieces, self.loops = prefix, list[_Piece](), list[Loop]()
        self.nodes: list[Node] = []
        self.checks: list[Node] = []  # that no piece has made yet
        self.repeated: set[Node] = set()  # by each piece that needs them
        self.homes: dict[Node, _Piece] = {}  # of the others
        self.stored: dict[Node, Node] = {}  # the local of each that a later piece reads

    def add(self, node: Node, is_repeated: bool = True) -> Node:
        self.nodes.append(node)
        self.repeated.update([node] * is_repeated)
        return node

    def local(self, like: Node) -> Node:
        name = f"{self.prefix} {len(self.nodes)}"
        return self.add(Node(Op.STATE, (), like.shape, like.dtype, (name, None)))

    def inline(self, function: Function, args: Sequence[Node]) -> dict[Node, Node]:
        new = dict(zip(function.sources(Op.INPUT), args, strict=False))
        given: dict[Node, list[Node]] = {}  # by each loop and branch
        repeated, checks = heuristics.unstored(function.nodes), set(function.checks)
        for node in needed(function.nodes, [*function.results, *function.updates]):
            if node.op is Op.RESULT:
                new[node] = given[node.args[0]][node.attrs[0]]
            elif node.op in CONTROL:
                given[node] = self.control(replace(node, args=tuple(new[x] for x in node.args)))
            elif node not in new:
                own = replace(node, args=tuple(new[x] for x in node.args))
                new[node] = self.add(own, node in repeated or node.op in SOURCES)
                self.checks += [own] * (node in checks)
        return new

    def outputs(self, body: Function, args: Sequence[Node]) -> list[Node]:
        new = self.inline(body, args)
        return [new[node] for node in body.outputs.values()]

    def end_piece(self, updates: Mapping[Node, Node], wanted: Iterable[Node] = ()) -> _Piece:
        piece = _Piece({}, dict(updates))
        for node in needed(self.nodes, [*updates.values(), *wanted, *self.checks], self.homes):
            if node not in self.homes:
                piece.nodes[node] = node.taking(tuple(piece.nodes[x] for x in node.args))
                self.homes |= {} if node in self.repeated else {node: piece}
                continue
            if node not in self.stored:
                self.stored[node] = self.local(node)
                self.homes[node].updates[self.stored[node]] = node
            piece.nodes[node] = self.stored[node]
        self.checks.clear()
        self.pieces.append(piece)
        return piece

    def control(self, node: Node) -> list[Node]:
        """Gives the locals that hold its results."""
        held = [self.local(x) for x in results(node)]
        if node.op is Op.COND:
            self.branch(node, held)
            return held
        count, carried, sliced = node.attrs[:3] if node.op is Op.LOOP else (None, len(held), 0)
        carries, stacks = held[:carried], held[carried:]
        first = dict(zip(carries, node.args, strict=False))
        xs = node.args[carried : carried + sliced]
        captured = [self.own_copy(x, first) for x in node.args[carried + sliced :]]
        counter = _Counter(self, node, stacks) if xs or stacks else None
        self.end_piece(first | (counter.first if counter else {}), [*xs, *captured])

        start = len(self.pieces)
        slices = [counter.read(x) for x in xs] if counter else []
        outputs = self.outputs(node.bodies[0], [*carries, *slices, *captured])
        updates = dict(zip(carries, outputs, strict=False))
        self.end_piece(updates | (counter.updates(outputs[carried:]) if counter else {}))
        flag = carries[0] if count is None else None
        self.loops.append(Loop(range(start, len(self.pieces)), count, flag))
        return held

    def branch(self, node: Node, held: list[Node]) -> None:
        test, *captured = node.args
        flag = self.local(test)
        for wanted, body in zip((True, False), node.bodies, strict=True):
            self.end_piece({flag: test} if wanted else {}, captured)
            start = len(self.pieces)
            self.end_piece(dict(zip(held, self.outputs(body, captured), strict=True)))
            self.loops.append(Loop(range(start, len(self.pieces)), as_expr(1), flag, wanted))

    def own_copy(self, node: Node, updates: dict[Node, Node], is_reused: bool = False) -> Node:
        """An input that each trip reads many times is copied once, in the layout that suits it."""
        if node.op in VIEWS:
            source = self.own_copy(node.args[0], updates, is_reused or node.op is Op.EXPAND)
            return self.add(replace(node, args=(source,)))
        if node.op is not Op.INPUT or not is_reused:
            return node
        local = self.local(node)
        updates[local] = node
        return local


class _Counter:
    """By this a loop reads a slice of each operand, and writes one of each stack."""

    def __init__(self, cutter: _Cutter, loop: Node, stacks: Sequence[Node]) -> None:
        length, _, _, self.is_reversed, _ = loop.attrs
        self.cutter, self.origin = cutter, loop.origin
        start = self.index(Op.IOTA, (), (as_expr(1),), (length - 1) * self.is_reversed)
        self.counter = cutter.local(start)
        self.first = {self.counter: start}
        self.stacks = {stack: self.places(stack.shape[1:]) for stack in stacks}

    def index(self, op: Op, args: tuple[Node, ...], shape: Shape, *attrs: object) -> Node:
        return self.cutter.add(Node(op, args, shape, dtypes.i64, attrs, self.origin))

    def places(self, shape: Shape) -> list[Node]:
        """Of a slice's elements, in what it is a slice of."""
        found = []
        for dim, size in enumerate([as_expr(1), *shape], -1):
            along = self.index(Op.IOTA, (), (size,), as_expr(0)) if found else self.counter
            thin = tuple(size if n == dim else as_expr(1) for n in range(len(shape)))
            found.append(self.index(Op.EXPAND, (self.index(Op.RESHAPE, (along,), thin),), shape))
        return found

    def read(self, whole: Node) -> Node:
        args = whole, *self.places(whole.shape[1:])
        return self.cutter.add(Node(Op.GATHER, args, whole.shape[1:], whole.dtype, (), self.origin))

    def updates(self, values: Sequence[Node]) -> dict[Node, Node]:
        found, nodes = {}, self.cutter.nodes
        for (stack, places), value in zip(self.stacks.items(), values, strict=True):
            args = stack, value, *places
            found[stack] = Node(Op.SCATTER, args, stack.shape, stack.dtype, (None,), self.origin)
            # As early as it can be, a carry is stacked before its next value could overwrite it.
            nodes.insert(max(map(nodes.index, args)) + 1, found[stack])
        step = self.index(Op.CONST, (), self.counter.shape, -1 if self.is_reversed else 1)
        return found | {self.counter: self.index(Op.ADD, (self.counter, step), step.shape)}
