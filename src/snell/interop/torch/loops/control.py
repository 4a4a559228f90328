"""PyTorch's higher-order operators, whose arguments are graphs, as loops and branches."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from snell.interop.torch import symbols
from snell.tensor.loops.control import cond, scan, while_loop
from snell.tensor.tensor import Tensor

Graph = Callable[..., list[Any]]  # translates one, from tensors for its inputs


def _cond(test: Any, yes: Graph, no: Graph, operands: Sequence[Any]) -> Any:
    return cond(Tensor._tensor(test).bool(), lambda: yes(*operands), lambda: no(*operands))


def _while_loop(test: Graph, body: Graph, init: Sequence[Any], rest: Sequence[Any]) -> Any:
    return while_loop(lambda x: test(*x, *rest)[0], lambda x: body(*x, *rest), list(init))


def _scan(step: Graph, init: Sequence[Any], xs: Sequence[Any], additional_inputs: Any) -> Any:
    def split(carries: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
        results = step(*carries, *x, *additional_inputs)
        return results[: len(init)], results[len(init) :]

    last, ys = scan(split, list(init), list(xs))
    return [*last, *ys]


def _map(function: Graph, xs: Sequence[Any], rest: Sequence[Any]) -> Any:
    return _scan(function, (), xs, rest)


OPERATORS: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": _map,
}


def find(target: Any) -> Callable[..., Any] | None:
    is_higher = isinstance(target, torch._ops.HigherOrderOperator)
    return OPERATORS.get(target.name()) if is_higher else None


def attribute(node: fx.Node) -> Any:
    """What a node takes from its module, such as a graph or a constant; else None."""
    if node.op != "get_attr":
        return None
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def is_graph(node: fx.Node) -> bool:
    return isinstance(attribute(node), fx.GraphModule)


def as_view(op: Any) -> Any:
    """In the graphs that it makes for a gradient, PyTorch has a copy in place of each view."""
    if torch.Tag.view_copy not in getattr(op, "tags", ()):
        return op
    packet = getattr(torch.ops.aten, op.overloadpacket.__name__.removesuffix("_copy"), None)
    return getattr(packet, op._overloadname, op)


def forget_unread_numbers(graph: fx.Graph) -> None:
    """A loop's counter comes out as a size that depends on data, even if nothing then reads it."""
    for node in (x for x in list(graph.nodes) if find(x.target)):
        for user in list(node.users):
            if symbols.is_number(user.meta.get("val")) and not user.users:
                graph.erase_node(user)
        read = {user.args[1] for user in node.users}
        results = enumerate(node.meta["val"])
        node.meta["val"] = [
            None if symbols.is_number(x) and n not in read else x for n, x in results
        ]
