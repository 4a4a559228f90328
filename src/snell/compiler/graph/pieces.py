"""Cuts a function at its loops and branches, into pieces that have none.

The pieces run in order, and a `Loop` says which of them repeat. Values pass between them in
*locals*, which last for one call. A carry is a state that the body updates, so it is overwritten in
place and laid out as its readers like. Other locals are one piece's outputs and another's inputs.
The last piece updates the program's own state, but for what `landings.py` finds.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from snell.compiler.estimates import TYPICAL_TRIPS, typical_size
from snell.compiler.graph import heuristics
from snell.compiler.graph.landings import Landing, landings
from snell.compiler.graph.regions import Partition, Region, partition
from snell.ir import dtypes
from snell.ir.bodies import results
from snell.ir.digest import digest
from snell.ir.graph import CONTROL, SOURCES, VIEWS, Function, Node, Op, needed
from snell.ir.symbolic import Expr, Shape, as_expr

_LOCAL = object()  # in place of a source's data


@dataclass(frozen=True)
class Loop:
    """Repeats some pieces, or once they are linked, their waves. A branch repeats at most once."""

    span: range  # something always comes between its ends and those of any other loop
    count: Expr | None  # the most trips that it takes
    flag: Any = None  # a local's name, or its slot, that must be `wanted` before each trip
    wanted: bool = True


@dataclass(frozen=True)
class Pieces:
    whole: Function
    parts: Sequence[Partition]
    loops: Sequence[Loop]
    aliases: Mapping[str, str]  # for a local, the other local or the output whose memory it has

    @property
    def regions(self) -> list[Region]:
        return [region for parts in self.parts for region in parts.regions]

    def names(self) -> dict[Node, str]:
        """For each local and output of any piece, that of its memory."""
        functions = [parts.function for parts in self.parts]
        found = {node: name for x in functions for name, node in x.outputs.items()}
        found |= {node: node.name for x in functions for node in x.nodes if is_local(node)}
        for old, new in self.aliases.items():
            found |= {node: new for node, name in found.items() if name == old}
        return found


class _Piece(NamedTuple):
    nodes: dict[Node, Node]  # for each node of the whole, its own
    outputs: dict[str, Node]
    updates: Mapping[Node, Node]

    def function(self, like: Function) -> Function:
        nodes = tuple(dict.fromkeys([*self.updates, *self.nodes.values()]))
        outputs = {name: self.nodes[x] for name, x in self.outputs.items()}
        updates = {state: self.nodes[x] for state, x in self.updates.items()}
        return Function(nodes, outputs, updates, like.dims, like.guards)


def trips(loops: Iterable[Loop], place: int, size: Callable[[Expr], int] = typical_size) -> int:
    """About how often a piece or a wave runs. Each branch counts as taken."""
    counts = (x.count for x in loops if place in x.span)
    return math.prod(TYPICAL_TRIPS if count is None else size(count) for count in counts)


def is_local(value: object) -> bool:
    return isinstance(value, Node) and value.op in SOURCES and value.attrs[-1] is _LOCAL


def cut(function: Function, salt: str = "", cuts: str = heuristics.CUTS[0]) -> Pieces:
    """The locals' names follow from `salt`, and are unlike any name that it holds."""
    if not any(node.op in CONTROL for node in function.nodes):
        return Pieces(function, [partition(function, cuts)], (), {})
    cutter = _Cutter(digest(f"{salt} {list(function.outputs)}"))
    new = cutter.inline(function, (), early := landings(function))
    landed = {x.state for own in early.values() for x in own}
    updates = {new[state]: new[x] for state, x in function.updates.items() if state not in landed}
    cutter.end_piece({name: new[x] for name, x in function.outputs.items()}, updates)
    parts = [partition(piece.function(function), cuts) for piece in cutter.pieces]
    return Pieces(function, parts, cutter.loops, cutter.aliases)


class _Cutter:
    """Inlines every body. A node goes to the first piece that needs it."""

    def __init__(self, prefix: str) -> None:
        self.prefix, self.pieces, self.loops = prefix, list[_Piece](), list[Loop]()
        self.nodes: list[Node] = []
        self.checks: list[Node] = []  # that no piece has made yet
        self.homes: dict[Node, _Piece | None] = {}  # of what isn't made anew by each of its readers
        self.stored: dict[Node, Node] = {}  # the local of each that a later piece reads
        self.movable: set[Node] = set()  # locals that an output of the present scope may take over
        self.aliases: dict[str, str] = {}
        self.landing: list[Landing] = []  # in the piece that ends next

    def add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    def local(self, op: Op, like: Node) -> Node:
        name = f"{self.prefix} {len(self.nodes)}"
        return self.add(Node(op, (), like.shape, like.dtype, (name, _LOCAL)))

    def inline(
        self, function: Function, args: Sequence[Node], early: Mapping[Node, list[Landing]] = {}
    ) -> dict[Node, Node]:
        new = dict(zip(function.sources(Op.INPUT), args, strict=False))
        given: dict[Node, list[Node]] = {}  # by each loop and branch
        unstored, checks = heuristics.unstored(function.nodes), set(function.checks)
        for node in needed(function.nodes, [*function.results, *function.updates]):
            own = replace(node, args=tuple(new[x] for x in node.args if x not in given))
            if node.op is Op.RESULT:
                new[node] = given[node.args[0]][node.attrs[0]]
            elif node.op in CONTROL:
                for state, update, readers in early.get(node, ()):
                    self.landing.append(Landing(new[state], new[update], [new[x] for x in readers]))
                given[node] = self.branch(own) if node.op is Op.COND else self.loop(own)
                self.movable.update(x for x in given[node] if x.op is Op.INPUT)
            elif node not in new:
                new[node] = self.add(own)
                if node.args and node not in unstored:
                    self.homes[own] = None
                if node in checks:
                    self.checks.append(own)
        return new

    def outputs(self, body: Function, args: Sequence[Node]) -> list[Node]:
        new = self.inline(body, args)
        return [new[node] for node in body.outputs.values()]

    def end_piece(
        self, outputs: Mapping[str, Node], updates: Mapping[Node, Node], ready: Iterable[Node] = ()
    ) -> None:
        """It also computes what must be `ready` for the pieces of an inner scope."""
        landing, self.landing = self.landing, []
        updates = {**updates, **{x.state: x.update for x in landing}}
        ready = [*ready, *(x for own in landing for x in own.readers if not self.homes.get(x))]
        piece = _Piece(
            {}, {name: x for name, x in outputs.items() if not self.move(x, name)}, updates
        )
        roots = [*piece.outputs.values(), *updates.values(), *ready, *self.checks]
        earlier = {node: home for node, home in self.homes.items() if home}
        for node in needed(self.nodes, roots, earlier):
            if node in earlier and node not in self.stored:
                self.stored[node] = self.local(Op.INPUT, node)
                earlier[node].outputs[self.stored[node].name] = node
            if node in self.homes:
                self.homes[node] = earlier.get(node, piece)
            own = self.stored.get(node)
            piece.nodes[node] = own or node.taking(tuple(piece.nodes[x] for x in node.args))
        self.stored |= {x.update: x.state for x in landing}
        self.checks.clear()
        self.pieces.append(piece)

    def move(self, node: Node, name: str) -> bool:
        """Has a local kept in an output from the start, if it can, which spares a copy."""
        while node.op is Op.RESHAPE:
            (node,) = node.args
        if node not in self.movable:
            return False
        self.movable.remove(node)
        self.aliases[node.name] = name
        return True

    def loop(self, node: Node) -> list[Node]:
        """Gives the locals that hold its results, as `branch` does."""
        held = [self.local(Op.STATE, x) for x in results(node)]
        count, carried, sliced = node.attrs[:3] if node.op is Op.LOOP else (None, len(held), 0)
        carries, stacks = held[:carried], held[carried:]
        first = dict(zip(carries, node.args, strict=False))
        xs = node.args[carried : carried + sliced]
        captured = [self.own_copy(x, first) for x in node.args[carried + sliced :]]
        counter = _Counter(self, node, stacks) if xs or stacks else None
        self.end_piece({}, first | (counter.first if counter else {}), [*xs, *captured])

        start = len(self.pieces)
        slices = [counter.read(x) for x in xs] if counter else []
        outputs = self.outputs(node.bodies[0], [*carries, *slices, *captured])
        updates = dict(zip(carries, outputs, strict=False))
        self.end_piece({}, updates | (counter.updates(outputs[carried:]) if counter else {}))
        flag = carries[0].name if count is None else None
        self.loops.append(Loop(range(start, len(self.pieces)), count, flag))
        # As inputs, stacks stay plain. A reader's own layout would cost the loop at every step.
        return [*carries, *(self.add(replace(x, op=Op.INPUT)) for x in stacks)]

    def branch(self, node: Node) -> list[Node]:
        (test, *captured), outer = node.args, self.movable
        flag, *held = [self.local(Op.INPUT, x) for x in (test, *results(node))]
        for wanted, body in zip((True, False), node.bodies, strict=True):
            self.movable = set()
            self.end_piece({flag.name: test} if wanted else {}, {}, captured)
            start, outputs = len(self.pieces), self.outputs(body, captured)
            self.end_piece({x.name: y for x, y in zip(held, outputs, strict=True)}, {})
            self.loops.append(Loop(range(start, len(self.pieces)), as_expr(1), flag.name, wanted))
        self.movable = outer
        return held

    def own_copy(self, node: Node, updates: dict[Node, Node], is_reused: bool = False) -> Node:
        """What each trip reads many times becomes a state, so that it has the layout that suits."""
        if node.op in VIEWS:
            source = self.own_copy(node.args[0], updates, is_reused or node.op is Op.EXPAND)
            return self.add(replace(node, args=(source,)))
        if not is_reused or not (node.op is Op.INPUT or node in self.homes):
            return node
        local = self.local(Op.STATE, node)
        updates[local] = node
        return local


class _Counter:
    """By this a loop reads a slice of each operand, and writes one of each stack."""

    def __init__(self, cutter: _Cutter, loop: Node, stacks: Sequence[Node]) -> None:
        length, _, _, self.is_reversed, _ = loop.attrs
        self.cutter, self.origin = cutter, loop.origin
        start = self.index(Op.IOTA, (), (as_expr(1),), (length - 1) * self.is_reversed)
        self.counter = cutter.local(Op.STATE, start)
        self.first = {self.counter: start}
        self.stacks = {stack: self.places(stack.shape[1:]) for stack in stacks}

    def index(self, op: Op, args: tuple[Node, ...], shape: Shape, *attrs: object) -> Node:
        return self.cutter.add(Node(op, args, shape, dtypes.i64, attrs, self.origin))

    def places(self, shape: Shape) -> list[Node]:
        """Of a slice's elements, in what it is a slice of."""
        found: list[Node] = []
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
