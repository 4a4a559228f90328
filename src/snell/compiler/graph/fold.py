"""Moves what depends only on weights out of a function, to be computed once at load time.

A value is folded only if it is no larger than what it is made from. So quantising a weight is
folded, and dequantising it is not.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from snell.compiler.kernel.terms import digest
from snell.ir.graph import VIEWS, Function, Node, Op, needed
from snell.ir.symbolic import Expr


@dataclass(frozen=True)
class Fold:
    function: Function
    key: str  # the same for all folds that differ only in their weights
    inputs: dict[str, str]  # the weight that each input is
    outputs: dict[str, str]  # and that each output becomes


def signature(node: Node, args: Iterable[object]) -> str:
    """Text that tells a node from any other, given that of its arguments."""
    attrs = node.attrs if node.args or node.op in (Op.CONST, Op.IOTA) else ()
    details = [x.key if isinstance(x, Expr) else x for x in (*node.shape, "|", *attrs)]
    return f"{node.op.name} {node.dtype.name} {details} {list(args)}"


def fold(function: Function) -> tuple[Function, list[Fold]]:
    names: dict[Node, str] = {}  # of each constant
    weights: dict[Node, frozenset[Node]] = {}  # that it comes from
    stored: dict[Node, frozenset[Node]] = {}  # the least that must be kept to have it
    folded: set[Node] = set()
    for node in function.nodes:
        if node.op is Op.WEIGHT:
            names[node], weights[node], stored[node] = node.name, *[frozenset([node])] * 2
        elif node.op not in (Op.INPUT, Op.STATE) and all(arg in names for arg in node.args):
            if any(isinstance(x, Expr) and x.leaves for x in (*node.shape, *node.attrs)):
                continue
            names[node] = "folded " + digest(signature(node, (names[arg] for arg in node.args)))
            weights[node] = frozenset[Node]().union(*(weights[arg] for arg in node.args))
            stored[node] = frozenset[Node]().union(*(stored[arg] for arg in node.args))
            if node.op not in VIEWS and 0 < node.bits <= sum(x.bits for x in stored[node]):
                stored[node] = frozenset([node])
                folded.add(node)

    new: dict[Node, Node] = {}
    groups = defaultdict[frozenset[Node], list[Node]](list)
    for node in needed(function.nodes, [*function.results, *_interface(function)], folded):
        if node in folded:
            groups[weights[node]].append(node)
            new[node] = replace(node, op=Op.WEIGHT, args=(), attrs=(names[node], None))
        else:
            new[node] = _copy(node, new)
    outputs = {name: new[node] for name, node in function.outputs.items()}
    updates = {state: new[node] for state, node in function.updates.items()}
    rest = replace(function, nodes=tuple(new.values()), outputs=outputs, updates=updates)
    order = {node: position for position, node in enumerate(function.nodes)}
    return rest, [_extract(results, names, order) for results in groups.values()]


def _interface(function: Function) -> list[Node]:
    return function.sources(Op.INPUT) + function.sources(Op.STATE)


def _copy(node: Node, new: dict[Node, Node]) -> Node:
    return node.taking(tuple(new[arg] for arg in node.args))


def _extract(results: list[Node], names: dict[Node, str], order: dict[Node, int]) -> Fold:
    found, pending = set(results), list(results)
    while pending:
        fresh = set(pending.pop().args) - found
        found |= fresh
        pending += fresh
    nodes = sorted(found, key=order.__getitem__)
    position = {node: number for number, node in enumerate(nodes)}
    new: dict[Node, Node] = {}
    for node, number in position.items():
        is_weight = node.op is Op.WEIGHT
        new[node] = (
            replace(node, op=Op.INPUT, attrs=(f"w{number}",)) if is_weight else _copy(node, new)
        )
    outputs = {f"y{position[node]}": new[node] for node in results}
    text = [signature(node, (position[arg] for arg in node.args)) for node in nodes]
    return Fold(
        Function(tuple(new.values()), outputs, {}),
        digest(f"{text} {list(outputs)}"),
        {new[node].name: node.name for node in nodes if node.op is Op.WEIGHT},
        {output: names[node] for output, node in zip(outputs, results, strict=True)},
    )
