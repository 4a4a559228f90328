"""Finds the part of a token's trace that has to wait for the token before it.

That part is the step of a `scan`. It holds whatever leads from a state to its next value, and all
around that which is as large as the state, so that only small values go in and come out.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from snell import ModelError
from snell.ir.graph import SOURCES, Function, Node, needed
from snell.ir.symbolic import product
from snell.models.traced.trace import History, hole_of


@dataclass(frozen=True, eq=False)
class Recurrence:
    old: Node  # the state
    new: Node
    body: tuple[Node, ...]  # in order
    operands: tuple[Node, ...]  # that it reads from outside
    results: tuple[Node, ...]  # that depend on the state, and are read outside


def recurrences(function: Function, updates: Mapping[Node, Node]) -> list[Recurrence]:
    readers = defaultdict[Node, list[Node | None]](list)
    for node in function.nodes:
        for arg in node.args:
            readers[arg].append(node)
    for result in (*function.outputs.values(), *function.checks):
        if result not in updates.values():
            readers[result].append(None)
    insides = _insides(function.nodes, updates)
    found, claimed = [], set[Node]().union(*insides.values())
    for old, new in updates.items():
        inside, others = insides[old], {x for state, x in updates.items() if state is not old}
        results = [x for x in inside if x in others or not inside.issuperset(readers[x])]
        inside |= _large_operands(inside, claimed, new, old)
        read = [new, *(arg for node in function.nodes if node in inside for arg in node.args)]
        found.append(
            Recurrence(
                old,
                new,
                body=tuple(x for x in function.nodes if x in inside and x is not old),
                operands=tuple(dict.fromkeys(x for x in read if x not in inside)),
                results=tuple(x for x in function.nodes if x in results),
            )
        )
    return found


def _insides(nodes: Sequence[Node], updates: Mapping[Node, Node]) -> dict[Node, set[Node]]:
    """For each state, the nodes that depend on it and belong to its step. None of them waits for
    a state that this one feeds."""
    after = {old: dependents(nodes, old) for old in updates}
    found, claimed = {}, set[Node]()
    for old, new in updates.items():
        cycle = after[old].intersection(needed(nodes, [new])) | {old}
        _require_plain(cycle, claimed, old)
        fed = (after[x] for x in updates if x is not old and updates[x] in after[old])
        free = after[old].difference(claimed, *fed)
        found[old] = _with_large_results(nodes, cycle, free, after[old], old)
        claimed |= found[old]
    return found


def dependents(nodes: Sequence[Node], source: Node) -> set[Node]:
    found = {source}
    for node in nodes:
        if not found.isdisjoint(node.args):
            found.add(node)
    return found


def _require_plain(cycle: set[Node], claimed: set[Node], state: Node) -> None:
    for node in cycle:
        if node in claimed or isinstance(hole_of(node), History):
            raise ModelError(f"its state {state.name} is entangled with another\n  {node.origin}")


def _is_large(node: Node, state: Node) -> bool:
    return product(node.shape).hi >= product(state.shape).hi


def _with_large_results(
    nodes: Sequence[Node], cycle: set[Node], free: set[Node], dependent: set[Node], state: Node
) -> set[Node]:
    inside = set(cycle)
    for node in (x for x in nodes if x in free and x not in cycle and x.op not in SOURCES):
        own = [arg for arg in node.args if arg in dependent]
        if inside.issuperset(own) and any(_is_large(arg, state) for arg in own):
            inside.add(node)
    return inside


def _large_operands(inside: set[Node], claimed: set[Node], new: Node, state: Node) -> set[Node]:
    """Such as an outer product that is added to the state. Each step computes its own."""
    found: set[Node] = set()
    pending = [new, *(arg for node in inside for arg in node.args)]
    while pending:
        node = pending.pop()
        is_new = node not in claimed and node not in found
        if is_new and node.op not in SOURCES and _is_large(node, state):
            found.add(node)
            pending += node.args
    return found
