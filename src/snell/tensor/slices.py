"""Lets the many like slices of one tensor, such as those of `unbind`, share their kernels.

A slice's start is a constant in its reader's code, so each reader would be compiled apart. Here the
start becomes a tiny weight, and the slice the window that it picks.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from snell.ir.graph import REDUCTIONS, VIEWS, Function, Node, Op
from snell.tensor.base import ORIGIN
from snell.tensor.ops.indexing import Indexing

FEW = 6  # kernels, that are worth compiling apart
_STORED = {*REDUCTIONS, Op.SCAN, Op.SCATTER, Op.PAD}  # the last, as a part of a concatenation


def shared(function: Function) -> Function:
    families = list(_families(function))
    if not families:
        return function
    member_of = {node: family for family in families for node in family.members}
    new: dict[Node, Node] = {}
    waiting: set[Node] = set()  # picked only when they are read, so that their readers fuse them
    order = _Order(function.sources(Op.WEIGHT))
    for node in function.nodes:
        args = tuple(new[arg] for arg in node.args)
        new[node] = member_of[node].pick(node, *args) if node in member_of else node.taking(args)
        if node in member_of or (node.op in VIEWS and node.args[0] in waiting):
            waiting.add(node)
        else:
            new[node] = order.add(new[node])

    def result(node: Node) -> Node:
        if node not in waiting:
            return new[node]
        return order.add(Node(Op.CAST, (new[node],), node.shape, node.dtype, (None,), node.origin))

    outputs = {name: result(node) for name, node in function.outputs.items()}
    updates = {state: result(node) for state, node in function.updates.items()}
    return replace(function, nodes=tuple(order.nodes), outputs=outputs, updates=updates)


class _Family:
    """Slices of one tensor that differ only in their start."""

    def __init__(self, members: Sequence[Node]) -> None:
        self.members, self.dim = members, members[0].attrs[0]
        self.length = members[0].shape[self.dim].lo
        starts: list[int] = [node.attrs[1].lo for node in members]
        self.first, self.last = min(starts), max(starts)
        self.step = math.gcd(*(start - self.first for start in starts))
        self.windows: Indexing | None = None

    @property
    def is_regular(self) -> bool:
        """Whether most of the windows between its ends are members."""
        return self.last - self.first < 2 * len(self.members) * self.step

    def pick(self, member: Node, source: Node) -> Node:
        token = ORIGIN.set(member.origin)
        try:
            if self.windows is None:
                span = self.last - self.first + self.length
                covered = Indexing(source, None).narrow(self.dim, self.first, span)
                self.windows = covered.unfold(self.dim, self.length, self.step)
            number = np.array([(member.attrs[1].lo - self.first) // self.step])
            window = self.windows.index_select(self.dim, number)
            return window.transpose(self.dim, -1).squeeze(-1)._node
        finally:
            ORIGIN.reset(token)


def _families(function: Function) -> Iterator[_Family]:
    """Those that many kernels would read. Slices of weights are left to be laid out whole."""
    varies: set[Node] = set()
    alike = defaultdict[object, list[Node]](list)
    for node in function.nodes:
        if node.op in (Op.INPUT, Op.STATE) or not varies.isdisjoint(node.args):
            varies.add(node)
        if node.op is Op.SLICE and node in varies:
            dim, start, step = node.attrs
            if step == 1 and start.is_constant and node.shape[dim].is_constant and node.bits:
                alike[node.args[0], dim, node.shape].append(node)
    large = [_Family(members) for members in alike.values() if len(members) > FEW]
    stored = _first_stored(function) if large else {}
    return (x for x in large if x.is_regular and len({stored.get(y) for y in x.members}) > FEW)


def _first_stored(function: Function) -> dict[Node, Node]:
    """For each value, the nearest that is likely to be stored, by way of first readers."""
    found = {node: node for node in function.results}
    ends = set(found)
    for node in reversed(function.nodes):
        if node in ends or node.op in _STORED or node not in found:
            found[node] = node
        found.update(dict.fromkeys(node.args, found[node]))
    return found


class _Order:
    """A function's nodes, arguments first, with one for each weight's name."""

    def __init__(self, weights: Sequence[Node]) -> None:
        self.weights = {node.name: node for node in weights}
        self.nodes: dict[Node, None] = {}
        self.added: dict[Node, Node] = {}

    def add(self, node: Node) -> Node:
        if node not in self.added:
            if node.op is Op.WEIGHT:
                own = self.weights.setdefault(node.name, node)
            else:
                own = node.taking(tuple(map(self.add, node.args)))
            self.nodes[own] = None
            self.added[node] = self.added[own] = own
        return self.added[node]
