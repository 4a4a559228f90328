"""Turns assertions about numbers that are read from tensors into assertions about the tensors.

A program can check those. And a later trace, which takes what was asserted for granted, may find
an assertion about a number always true, and drop it.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from snell.interop.torch.translate import is_check

aten = torch.ops.aten
ITEMS = "item", aten.item.default, aten._local_scalar_dense.default
_OPERATORS = "eq ne lt le gt ge add sub mul truediv floordiv mod pow neg abs and_ or_"
ON_TENSORS: dict[Any, Callable[..., Any]] = {
    **{getattr(operator, x): getattr(operator, x) for x in _OPERATORS.split()},
    torch.sym_not: torch.logical_not,
    torch.sym_float: torch.Tensor.double,
    torch.sym_ite: torch.where,
    torch.sym_max: lambda a, b: torch.where(a < b, b, a),
    torch.sym_min: lambda a, b: torch.where(a < b, a, b),
    torch.sym_sum: sum,
}


def about_tensors(graph: fx.Graph) -> None:
    twins: dict[fx.Node, fx.Node] = {}  # of each such number, and of each assertion about one
    for node in list(graph.nodes):
        if node.target in ITEMS and node.op.startswith("call"):
            twins[node] = _after(node, _as_python_holds_it, node.args)
        elif not twins.keys().isdisjoint(node.all_input_nodes):
            args = fx.node.map_arg(node.args, lambda x: twins.get(x, x))
            if node.target is aten._assert_scalar.default:
                twins[node] = _after(node, aten._assert_async.msg, args)
            elif node.target in ON_TENSORS:
                twins[node] = _after(node, ON_TENSORS[node.target], args)
    needed = _needed(twins)
    for node, twin in reversed(twins.items()):
        if not twin.users and not is_check(twin):
            graph.erase_node(twin)
        if node not in needed:
            graph.erase_node(node)


def _needed(twins: dict[fx.Node, fx.Node]) -> set[fx.Node]:
    """A number that has another use stays, with all that the trace is told about it."""
    needed = {node for node in twins if node.users.keys() - twins.keys()}
    pending = list(needed)
    while pending:
        node = pending.pop()
        near = {x for x in (*node.all_input_nodes, *node.users) if x in twins} - needed
        needed |= near
        pending += near
    return needed


def _after(node: fx.Node, function: Callable[..., Any], args: Any) -> fx.Node:
    with node.graph.inserting_after(node):
        twin = node.graph.call_function(function, args)
    twin.meta = {x: node.meta[x] for x in ("stack_trace", "nn_module_stack") if x in node.meta}
    return twin


def _as_python_holds_it(x: torch.Tensor) -> torch.Tensor:
    wide = torch.float64 if x.is_floating_point() else torch.int64
    return x.detach().reshape(()).to(x.dtype if x.dtype == torch.bool else wide, copy=True)


class Deferred(TorchFunctionMode):
    """While it is on, PyTorch's own ways to assert don't read their tensor, which a trace can't."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch._assert and isinstance(args[0], torch.Tensor):
            return aten._assert_async.msg(*args)
        if function is torch._is_all_true:  # with which a distribution validates
            message = "a distribution's parameter or value is outside its constraint"
            aten._assert_async.msg(args[0].all(), message)
            return True
        return function(*args, **kwargs or {})
