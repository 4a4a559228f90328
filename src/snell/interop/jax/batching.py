"""Gives a function a leading batch dim, so that a whole `vmap` is one program."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from snell.ir import dtypes
from snell.ir.graph import REDUCTIONS, Function, Node, Op, needed
from snell.ir.symbolic import Shape, as_expr

ONE = as_expr(1)


def batched(function: Function, mapped: Sequence[bool], size: int) -> Function:
    """The inputs that are `mapped`, and all outputs, get a first dim of `size`.

    What depends on no mapped input is still computed once.
    """
    batch, nodes = as_expr(size), list[Node]()
    inputs = {
        x for x, is_mapped in zip(function.sources(Op.INPUT), mapped, strict=True) if is_mapped
    }
    lifted: dict[Node, Node] = {}

    def add(node: Node) -> Node:
        nodes.append(node)
        return node

    def spread(node: Node, own: Shape, shape: Shape) -> Node:
        padded = add(Node(Op.RESHAPE, (node,), own, node.dtype))
        return add(Node(Op.EXPAND, (padded,), shape, node.dtype))

    def lift(node: Node) -> Node:
        shape = (batch, *node.shape)
        if node.op is Op.CONST:
            return add(replace(node, shape=shape))
        return lifted.get(node) or spread(node, (ONE, *node.shape), shape)

    def positions(shape: Shape) -> Node:
        iota = add(Node(Op.IOTA, (), (batch,), dtypes.i64, (as_expr(0),)))
        return spread(iota, (batch, *[ONE] * len(shape)), (batch, *shape))

    def arguments(node: Node) -> tuple[Node, ...]:
        match node.op, node.args:
            case Op.GATHER, [source, *index] if source not in lifted:
                return source, *map(lift, index)
            case Op.GATHER, [source, *index]:
                return lift(source), positions(node.shape), *map(lift, index)
            case Op.SCATTER, [base, values, *index]:
                return lift(base), lift(values), positions(values.shape), *map(lift, index)
        return tuple(map(lift, node.args))

    for node in function.nodes:
        if node in inputs or any(arg in lifted for arg in node.args):
            shape, attrs = (batch, *node.shape), _attributes(node)
            lifted[node] = add(replace(node, args=arguments(node), shape=shape, attrs=attrs))
        else:
            add(node)
    outputs = {name: lift(node) for name, node in function.outputs.items()}
    checks = [lifted.get(node, node) for node in function.checks]
    roots = [*outputs.values(), *checks, *(node for node in nodes if node.op is Op.INPUT)]
    return replace(function, nodes=tuple(needed(nodes, roots)), outputs=outputs)


def _attributes(node: Node) -> tuple[Any, ...]:
    """Each dim that they name moves back by one."""
    if node.op in REDUCTIONS:
        return tuple(dim + 1 for dim in node.attrs)
    if node.op is Op.PERMUTE:
        return 0, *(dim + 1 for dim in node.attrs)
    if node.op in (Op.SCAN, Op.SLICE, Op.PAD, Op.WINDOW):
        return node.attrs[0] + 1, *node.attrs[1:]
    return node.attrs
