"""Finds each sum of products of an activation and a weight, and writes it in a narrower form.

It sees only primitives, so a matmul, a convolution and an einsum are all alike to it.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import replace

from snell.errors import ArgumentError
from snell.ir import dtypes
from snell.ir.graph import CONTROL, SOURCES, Node, Op
from snell.ir.symbolic import product
from snell.quantisation.forms import in_bf16, in_int8
from snell.quantisation.operands import Operand, Product
from snell.tensor import closing
from snell.tensor.base import ORIGIN
from snell.tensor.graph import Graph
from snell.tensor.tensor import Tensor

SHORTEST_SUM = 96  # steps along one dim. Fewer gain little time, and average little error away
FEWEST_USES = 16  # of each element of the activation, to pay for rounding it


QUANTS: dict[str, Callable[[Product], Tensor]] = {"int8": in_int8, "bf16": in_bf16}


def require_known(quant: object) -> None:
    if quant not in (None, *QUANTS):
        raise ArgumentError(f"quant is {' or '.join(map(repr, QUANTS))}, not {quant!r}")


def quantise_products(graph: Graph, quant: str) -> None:
    """Every node is made again, so that they all keep their order."""
    new: dict[Node, Tensor] = {}
    roots = [*graph._outputs.values(), *graph._updates.values(), *graph._checks]
    nodes = closing.ancestry(roots)
    products = _products(nodes, graph)
    for node in nodes:
        args = [new[arg] for arg in node.args]
        token = ORIGIN.set(node.origin)
        try:
            if found := products.get(node):
                values = new[found.activation.values._node]
                found = found._replace(activation=replace(found.activation, values=values))
            new[node] = QUANTS[quant](found) if found else _remade(node, args, graph)
        finally:
            ORIGIN.reset(token)
    graph._outputs = {name: new[node]._node for name, node in graph._outputs.items()}
    graph._updates = {state: new[node]._node for state, node in graph._updates.items()}
    graph._checks = [new[node]._node for node in graph._checks]


def _remade(node: Node, args: list[Tensor], graph: Graph) -> Tensor:
    if node.op in SOURCES:
        return Tensor(node, graph)
    return Tensor._make(node.op, args, node.shape, node.dtype, node.attrs, node.guards)


def _products(nodes: Sequence[Node], graph: Graph) -> dict[Node, Product]:
    """Those that multiply one activation learn of each other, so that it is rounded only once."""
    constants: set[Node] = set()  # that depend on weights alone
    found: dict[Node, Product] = {}
    for node in nodes:
        if node.op not in (Op.INPUT, Op.STATE, *CONTROL) and constants.issuperset(node.args):
            constants.add(node)
        elif total := _product(Tensor(node, graph), constants):
            found[node] = total
    readers = defaultdict[object, list[Operand]](list)
    for total in found.values():
        readers[total.activation.source].append(total.weight)
    return {
        node: total._replace(siblings=tuple(readers[total.activation.source]))
        for node, total in found.items()
    }


def _product(total: Tensor, constants: Container[Node]) -> Product | None:
    node = total._node
    if node.op is not Op.SUM_REDUCE or node.dtype != dtypes.f32 or node.args[0].op is not Op.MUL:
        return None
    (terms,) = node.args
    varying, constant = sorted(terms.args, key=constants.__contains__)
    fixed = [dim for dim in node.attrs if terms.shape[dim].is_constant]
    if varying in constants or constant not in constants or not fixed or not terms.bits:
        return None
    longest = max(fixed, key=lambda dim: terms.shape[dim].lo)
    if terms.shape[longest].lo < SHORTEST_SUM:
        return None
    activation, weight = (Operand.of(Tensor(x, total.graph), longest) for x in (varying, constant))
    uses = product(terms.shape).hi / product(activation.values._shape).hi
    # What is still repeated, such as the scale in a mean, is no matrix.
    if uses < FEWEST_USES or _is_repeated(weight):
        return None
    count = product(terms.shape)
    rows = count.lo // product(weight.values._shape).hi if count.is_constant else None
    return Product(activation, weight, node.attrs, longest, rows)


def _is_repeated(operand: Operand) -> bool:
    return operand.values._node.op in (Op.EXPAND, Op.CONST)
