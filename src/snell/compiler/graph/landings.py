"""Which states are updated before a function's last loop, and from which loop on they can be.

A state is as a rule updated in the last piece. If a loop needs its new value, that would take a
copy of all of it, however little a scatter changes.
"""

from collections import defaultdict
from typing import NamedTuple

from snell.compiler.graph import heuristics
from snell.ir.graph import CONTROL, Function, Node, Op, needed


class Landing(NamedTuple):
    state: Node
    update: Node
    readers: list[Node]  # of earlier values of the state. They have to be computed first


def landings(function: Function) -> dict[Node, list[Landing]]:
    """Those that come before each loop or branch."""
    nodes = needed(function.nodes, [*function.results, *function.updates])
    order = {node: place for place, node in enumerate(nodes)}
    controls = [node for node in nodes if node.op in CONTROL]
    feeding, unstored = set(needed(nodes, controls)), heuristics.unstored(nodes)
    results, readers = function.results, defaultdict[Node, list[Node]](list)
    for node in nodes:
        for arg in node.args:
            readers[arg].append(node)

    found = defaultdict[Node, list[Landing]](list)
    for state, update in function.updates.items():
        versions = _versions(state, update)
        is_large = any(x.args[1].bits >= 8 * heuristics.EARLY_UPDATE_BYTES for x in versions[1:])
        if len(versions) < 2 or not (update in feeding or is_large):
            continue
        old, direct = set(versions[:-1]), []
        pending = list(old)
        while pending:
            for reader in (x for x in readers[pending.pop()] if x not in (*old, update)):
                (pending if reader in unstored else direct).append(reader)
                old.update([reader] * (reader in unstored))
        last = max(order[x] for x in (update, *direct))
        control = next((x for x in controls if order[x] > last), None)
        if control and old.isdisjoint(results):
            found[control].append(
                Landing(state, update, [x for x in direct if x.op not in CONTROL])
            )
    return found


def _versions(state: Node, update: Node) -> list[Node]:
    """From the state to its update, if only scatters lie between them."""
    found = [update]
    while found[-1].op is Op.SCATTER:
        found.append(found[-1].args[0])
    return found[::-1] if found[-1] is state else []
