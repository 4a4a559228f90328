"""Finds each sum of products of an activation and a weight, and writes it in a narrower form.

It sees only primitives, so a matmul, a convolution and an einsum are all alike to it.
"""

import math
from collections.abc import Callable, Container
from typing import NamedTuple

import numpy as np

from snell.errors import ArgumentError
from snell.ir import dtypes
from snell.ir.dtypes import Array
from snell.ir.graph import CONTROL, SOURCES, Node, Op
from snell.ir.symbolic import product
from snell.quantisation.blocks import symmetric
from snell.quantisation.operands import Operand
from snell.tensor import closing
from snell.tensor.base import ORIGIN
from snell.tensor.graph import Graph
from snell.tensor.tensor import Tensor

SHORTEST_SUM = 96  # steps along one dim. Fewer gain little time, and average little error away
FEWEST_USES = 16  # of each element of the activation, to pay for rounding it
LONGEST_BLOCK = (
    128  # elements with one scale. Longer ones are hardly faster, and outliers harm more
)
SHORTEST_BLOCK = 48
BLOCK_UNIT = 16  # elements, which fill a vector of any CPU


class Product(NamedTuple):
    activation: Operand
    weight: Operand
    dims: tuple[int, ...]  # that are summed,
    longest: int  # and the one of them that the operands have their runs along


def _in_bf16(total: Product) -> Tensor:
    operands = total.activation, total.weight
    x, w = (own.spread(own.runs.bfloat16().float()) for own in operands)
    return (x * w).sum(total.dims)


def _in_int8(total: Product) -> Tensor:
    """Each block is summed exactly, and then scaled.

    Both operands' blocks are first turned by the same orthogonal matrix. That leaves their product
    as it is, and shares an outlier among several elements, so that the steps of rounding are finer.
    """
    dim, block = total.longest, block_length(total.weight.length)
    mixing = _hadamard(block // BLOCK_UNIT)
    x, x_scales = _rounded(total.activation, block, mixing / len(mixing))
    w, w_scales = _rounded(total.weight, block, mixing)
    x, w = (codes.unflatten(dim, (-1, block)) for codes in (x, w))
    sums = (x * w).sum(dim + 1, dtype=dtypes.i32)
    return (sums.float() * (x_scales * w_scales)).sum(total.dims)


def _hadamard(most: int) -> Array:
    """Of the largest size that divides `most`."""
    matrix = np.ones((1, 1), np.float32)
    while most % (2 * len(matrix)) == 0:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix


def _rounded(operand: Operand, block: int, mixing: Array) -> tuple[Tensor, Tensor]:
    blocks = operand.runs.pad((0, -operand.length % block)).unflatten(-1, (-1, block))
    codes, scales = symmetric(_mixed(blocks, mixing), Tensor.round)
    return operand.spread(codes.int().flatten(-2)), operand.spread(scales)


def _mixed(blocks: Tensor, mixing: Array) -> Tensor:
    """The matrix times each block's parts, with the block still as one dim."""
    count = len(mixing)
    if count == 1:
        return blocks
    parts = blocks.unflatten(-1, (count, -1))
    factors = mixing.repeat(parts.shape[-1], axis=1)
    repeated = (part.expand_as(parts).flatten(-2) for part in parts.split(1, -2))
    terms = [part * row for part, row in zip(repeated, factors, strict=True)]
    return sum(terms[1:], terms[0])


def block_length(steps: int) -> int:
    """The longest that divides the steps, or else one that needs few zeros after them."""
    lengths = range(LONGEST_BLOCK, SHORTEST_BLOCK - 1, -BLOCK_UNIT)
    blocks = math.ceil(steps / LONGEST_BLOCK)
    padded = math.ceil(steps / blocks / BLOCK_UNIT) * BLOCK_UNIT
    return next((length for length in lengths if steps % length == 0), padded)


QUANTS: dict[str, Callable[[Product], Tensor]] = {"int8": _in_int8, "bf16": _in_bf16}


def require_known(quant: object) -> None:
    if quant not in (None, *QUANTS):
        raise ArgumentError(f"quant is {' or '.join(map(repr, QUANTS))}, not {quant!r}")


def quantise_products(graph: Graph, quant: str) -> None:
    """Every node is made again, so that they all keep their order."""
    new: dict[Node, Tensor] = {}
    constants: set[Node] = set()  # of the new nodes, those that depend on weights alone
    roots = [*graph._outputs.values(), *graph._updates.values(), *graph._checks]
    for node in closing.ancestry(roots):
        args = [new[arg] for arg in node.args]
        token = ORIGIN.set(node.origin)
        try:
            made = _remade(node, args, graph)
            found = _product(made, constants)
            new[node] = QUANTS[quant](found) if found else made
        finally:
            ORIGIN.reset(token)
        may_vary = node.op in (Op.INPUT, Op.STATE, *CONTROL)
        if not may_vary and constants.issuperset(made._node.args):
            constants.add(made._node)
    graph._outputs = {name: new[node]._node for name, node in graph._outputs.items()}
    graph._updates = {state: new[node]._node for state, node in graph._updates.items()}
    graph._checks = [new[node]._node for node in graph._checks]


def _remade(node: Node, args: list[Tensor], graph: Graph) -> Tensor:
    if node.op in SOURCES:
        return Tensor(node, graph)
    return Tensor._make(node.op, args, node.shape, node.dtype, node.attrs, node.guards)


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
    return Product(activation, weight, node.attrs, longest)


def _is_repeated(operand: Operand) -> bool:
    return operand.values._node.op in (Op.EXPAND, Op.CONST)
