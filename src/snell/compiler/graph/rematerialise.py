"""Rematerialisation: which values a backward pass keeps, and which it computes again.

Keeping a value costs its bytes, and computing it again costs its work, and needs its arguments in
turn. The cheapest choice is a minimum cut between the past and the future.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

from snell.compiler.estimates import OPERATION_COSTS, typical_size
from snell.compiler.graph.heuristics import (
    OPERATIONS_PER_BYTE,
    OVERSIZED_PRESSURE,
    oversized,
    skip_connections,
    summed_products,
)
from snell.ir.graph import CONTROL, REDUCTIONS, SOURCES, VIEWS, Function, Node, Op, needed
from snell.ir.symbolic import product

_T = TypeVar("_T", bound=Hashable)


class Price(NamedTuple, Generic[_T]):
    """In operations. What can't be done costs infinity."""

    args: Iterable[_T]
    keep: float
    repeat: float


def repeated(prices: Mapping[_T, Price[_T]], wanted: Iterable[_T]) -> set[_T]:
    """The values to compute again, so as to have the wanted ones at the least cost."""
    import networkx  # a graph with one phase doesn't wait for it

    net = networkx.DiGraph()
    net.add_nodes_from(["past", "future"])
    for value, (args, keep, repeat) in prices.items():
        net.add_edge("past", ("made", value), capacity=repeat)
        net.add_edge(("made", value), ("had", value), capacity=keep)
        net.add_edges_from((("had", arg), ("made", value)) for arg in args)
    net.add_edges_from((("had", value), "future") for value in wanted)
    flow = networkx.algorithms.flow.boykov_kolmogorov
    _, (_, future) = networkx.minimum_cut(net, "past", "future", flow_func=flow)
    return {value for value in prices if ("made", value) in future}


def keep_price(node: Node, is_oversized: bool) -> int:
    nbytes = typical_size(product(node.shape)) * node.dtype.itemsize
    return nbytes * OPERATIONS_PER_BYTE * (OVERSIZED_PRESSURE if is_oversized else 1)


def repeat_price(node: Node) -> float:
    if node.op in SOURCES or node.op in (Op.SCATTER, Op.SCAN, Op.RESULT, *CONTROL):  # never fused
        return math.inf
    if node.op in VIEWS or not node.args:
        return 0
    steps = node.args[0].shape if node.op in REDUCTIONS else node.shape
    return int(typical_size(product(steps)) * OPERATION_COSTS.get(node.op, 1))


def rematerialise(function: Function, phase_of: Callable[[Node], int], pressure: int) -> Function:
    """With a copy of each value that a phase computes again, just before its first reader."""
    done: list[Node] = []
    new: dict[Node, Node] = {}
    for _, phase in itertools.groupby(function.nodes, phase_of):
        own = list(phase)
        wanted = dict.fromkeys(new[arg] for node in own for arg in node.args if arg in new)
        past = needed(done, wanted)
        again = repeated(_prices(past, pressure), wanted) if wanted else set()
        for peak in (new.get(x) for x in _compared_maxima(own)):
            if peak and _repeats_a_sum(peak.args[0], again):
                again.add(peak)  # or else no element of the copy, which rounds anew, may equal it
        copies: dict[Node, Node] = {}
        # Under pressure whole layers are copied. They go ahead of a product that awaits its sum,
        # or else a region would have to end between the two.
        for run in _unbroken_runs(own) if pressure > 1 else ([node] for node in own):
            for node in run:
                args = [new[arg] for arg in node.args]
                done += _copy(args, again, copies)
                new[node] = node.taking(tuple(copies.get(arg, arg) for arg in args))
            done += [new[node] for node in run]
    outputs = {name: new[node] for name, node in function.outputs.items()}
    updates = {state: new[node] for state, node in function.updates.items()}
    roots = [*(new[x] for x in function.results), *(x for x in done if x.op in SOURCES)]
    return replace(function, nodes=tuple(needed(done, roots)), outputs=outputs, updates=updates)


def _compared_maxima(nodes: Sequence[Node]) -> Iterator[Node]:
    for operand in (x for node in nodes if node.op is Op.LESS_THAN for x in node.args):
        while operand.op in VIEWS:
            operand = operand.args[0]
        if operand.op is Op.MAX_REDUCE:
            yield operand


def _repeats_a_sum(root: Node, again: set[Node]) -> bool:
    seen, pending = set[Node](), [root]
    while pending:
        node = pending.pop()
        if node in again and node not in seen:
            seen.add(node)
            pending += node.args
    return any(x.op is Op.SUM_REDUCE and x.dtype.is_float for x in seen)


def _unbroken_runs(nodes: Sequence[Node]) -> Iterator[Sequence[Node]]:
    """The nodes in the shortest runs that part no product from its sum."""
    last_sum = {product: total for total, product in summed_products(nodes).items()}
    awaited, start = set[Node](), 0
    for position, node in enumerate(nodes, 1):
        awaited.discard(node)
        if node in last_sum:
            awaited.add(last_sum[node])
        if not awaited:
            yield nodes[start:position]
            start = position


def _prices(past: Sequence[Node], pressure: int) -> dict[Node, Price[Node]]:
    large = oversized(past)
    checkpoints = _checkpoints(past) - large if pressure > 1 else set()

    def keep(node: Node) -> float:
        if node.op in SOURCES or node in checkpoints:
            return 0
        is_stored = node.args and node.op not in VIEWS
        return keep_price(node, node in large) * pressure if is_stored else math.inf

    return {node: Price(node.args, keep(node), repeat_price(node)) for node in past}


def _checkpoints(past: Sequence[Node]) -> set[Node]:
    """Always kept, or else all would be computed again at once, and nothing would be saved."""
    working = [x for x in past if x.args and x.op not in VIEWS]
    sums = [x for x in working if x.op is Op.SUM_REDUCE]
    stride = math.isqrt(len(sums)) + 1
    return skip_connections(working) | set(sums[stride - 1 :: stride])


def _copy(roots: Sequence[Node], again: set[Node], copies: dict[Node, Node]) -> list[Node]:
    """The new nodes that the roots need, each after its arguments."""
    made, pending = [], list(reversed(roots))
    while pending:
        node = pending[-1]
        if node not in again or node in copies:
            pending.pop()
        elif missing := [arg for arg in node.args if arg in again and arg not in copies]:
            pending += reversed(missing)
        else:
            args = tuple(copies.get(arg, arg) for arg in node.args)
            copies[node] = Node(node.op, args, node.shape, node.dtype, node.attrs, node.origin)
            made.append(copies[node])
    return made
