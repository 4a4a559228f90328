"""Moves what depends only on weights out of a function, to be computed once at load time.

A value is folded only if it is no larger than what it is made from. So quantising a weight is
folded, and dequantising it is not. A small gather may grow, since it reads an element at a time.
So may fields of under a byte, which are made only to be stored.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from snell.compiler.graph.heuristics import LARGEST_FOLDED_GATHER
from snell.ir import dtypes
from snell.ir.digest import digest, signature
from snell.ir.graph import CONTROL, VIEWS, Function, Node, Op, needed
from snell.ir.symbolic import Expr

# A loop might never end. Rivals must all read the same weights, since a saved file has them all.
_UNFOLDED = frozenset({Op.INPUT, Op.STATE, Op.EITHER, *CONTROL})


@dataclass(frozen=True)
class Fold:
    function: Function
    key: str  # the same for all folds that differ only in their weights
    inputs: dict[str, str]  # the weight that each input is
    outputs: dict[str, str]  # and that each output becomes


class Folded(NamedTuple):
    function: Function  # what is left for each call
    folds: list[Fold]


class _Constant(NamedTuple):
    name: str
    weights: frozenset[Node]  # that it comes from
    stored: frozenset[Node]  # the least that must be kept to have it


def fold(function: Function) -> Folded:
    constants = _constants(function.nodes)
    folded = _folded(constants)
    interface = function.sources(Op.INPUT) + function.sources(Op.STATE)
    new: dict[Node, Node] = {}
    by_weights = defaultdict[frozenset[Node], list[Node]](list)
    for node in needed(function.nodes, [*function.results, *interface], folded):
        if node in folded:
            by_weights[constants[node].weights].append(node)
            new[node] = replace(node, op=Op.WEIGHT, args=(), attrs=(constants[node].name, None))
        else:
            new[node] = node.taking(tuple(new[arg] for arg in node.args))
    outputs = {name: new[node] for name, node in function.outputs.items()}
    updates = {state: new[node] for state, node in function.updates.items()}
    rest = replace(function, nodes=tuple(new.values()), outputs=outputs, updates=updates)
    order = {node: position for position, node in enumerate(function.nodes)}
    return Folded(rest, [_extract(results, constants, order) for results in by_weights.values()])


def foldable(nodes: Iterable[Node]) -> set[Node]:
    """Those that `fold` would compute at load time."""
    return _folded(_constants(nodes))


def _folded(constants: dict[Node, _Constant]) -> set[Node]:
    return {node for node, x in constants.items() if node in x.stored and node.op is not Op.WEIGHT}


def _constants(nodes: Iterable[Node]) -> dict[Node, _Constant]:
    """The nodes that depend on no input, no state, no dim, no loop and no rival."""
    found: dict[Node, _Constant] = {}
    for node in nodes:
        if node.op is Op.WEIGHT:
            found[node] = _Constant(node.name, frozenset([node]), frozenset([node]))
        elif node.op not in _UNFOLDED and all(arg in found for arg in node.args):
            if any(isinstance(x, Expr) and x.leaves for x in (*node.shape, *node.attrs)):
                continue
            args = [found[arg] for arg in node.args]
            name = "folded " + digest(signature(node, (x.name for x in args)))
            weights = frozenset[Node]().union(*(x.weights for x in args))
            stored = frozenset[Node]().union(*(x.stored for x in args))
            if node.op not in VIEWS and 0 < node.bits <= _most_bits(node, stored):
                stored = frozenset([node])
            found[node] = _Constant(name, weights, stored)
    return found


def _most_bits(node: Node, sources: frozenset[Node]) -> int:
    """That it may have, to be stored in their place."""
    if node.op is Op.CAST and node.dtype.is_field and sources:
        return node.bits
    is_quantised = any(x.dtype.bits <= 8 and x.dtype != dtypes.boolean for x in sources)
    is_table = node.op is Op.GATHER and node.dtype.is_float  # a check is a gather too
    may_grow = is_table and bool(sources) and not is_quantised
    return max(sum(x.bits for x in sources), 8 * LARGEST_FOLDED_GATHER * may_grow)


def _extract(results: list[Node], constants: dict[Node, _Constant], order: dict[Node, int]) -> Fold:
    """The function that computes these results, with their weights as its inputs."""
    found, pending = set(results), list(results)
    while pending:
        fresh = set(pending.pop().args) - found
        found |= fresh
        pending += fresh
    nodes = sorted(found, key=order.__getitem__)
    position = {node: number for number, node in enumerate(nodes)}
    new: dict[Node, Node] = {}
    inputs = {}
    for node, number in position.items():
        if node.op is Op.WEIGHT:
            new[node] = replace(node, op=Op.INPUT, attrs=(f"w{number}",))
            inputs[new[node].name] = node.name
        else:
            new[node] = node.taking(tuple(new[arg] for arg in node.args))
    outputs = {f"y{position[node]}": node for node in results}
    function = Function(tuple(new.values()), {name: new[x] for name, x in outputs.items()}, {})
    text = [signature(node, (position[arg] for arg in node.args)) for node in nodes]
    key = digest(f"{text} {list(outputs)}")
    return Fold(function, key, inputs, {name: constants[x].name for name, x in outputs.items()})
