"""Rival graphs: several ways to compute the same values, of which the compiler takes one.

All `EITHER` nodes of one name are chosen together. One of them picks each result. Each rival also
takes its operands through one, which is zero for the other rivals, so that it shares no work with
them, and so that its gradient is dead unless it is chosen. The first rival is the one as written.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeVar

from snell.ir.digest import digest, signature
from snell.ir.graph import Function, Node, Op, needed

_F = TypeVar("_F", bound=Function)


class Decision(NamedTuple):
    name: str
    labels: tuple[str, ...]  # the one as written, and then the others from the likeliest
    key: str  # of its tuning record. A batch, or a gradient, makes it another


def choosers(function: Function) -> Iterator[Node]:
    for node in function.nodes:
        yield from [node] * (node.op is Op.EITHER)
        yield from (x for body in node.bodies for x in choosers(body))


def decisions(functions: Iterable[Function]) -> list[Decision]:
    found = defaultdict[str, list[Node]](list)
    for node in (x for function in functions for x in choosers(function)):
        found[node.name].append(node)
    return [
        Decision(name, nodes[0].attrs[1:], digest(str(sorted(signature(x, ()) for x in nodes))))
        for name, nodes in found.items()
    ]


def resolved(function: _F, labels: Mapping[str, str]) -> _F:
    """With the rival that has each decision's label, or else the first, and without the others."""
    if not any(choosers(function)):
        return function
    new: dict[Node, Node] = {}
    for node in function.nodes:
        args = tuple(new[arg] for arg in node.args)
        terms = [new[x] for x in node.args if _is_zero(x) or not _is_zero(new[x])]
        if node.op is Op.EITHER:
            new[node] = dict(zip(node.attrs[1:], args, strict=True)).get(
                labels.get(node.name), args[0]
            )
        elif node.op is Op.ADD and len(terms) < 2:  # another rival's gradient
            new[node] = (terms or args)[0]
        elif node.bodies:
            attrs = (resolved(x, labels) if isinstance(x, Function) else x for x in node.attrs)
            new[node] = replace(node, args=args, attrs=tuple(attrs))
        else:
            new[node] = node.taking(args)
    outputs = {name: new[node] for name, node in function.outputs.items()}
    updates = {state: new[node] for state, node in function.updates.items()}
    interface = function.sources(Op.INPUT) + function.sources(Op.STATE)
    live = needed(dict.fromkeys(new.values()), [*interface, *(new[x] for x in function.results)])
    return replace(function, nodes=tuple(live), outputs=outputs, updates=updates)


def _is_zero(node: Node) -> bool:
    return node.op is Op.CONST and node.attrs == (0,)
