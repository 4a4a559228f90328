"""Cuts a function into regions, which are planned alone. Repeated layers give equal regions."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from snell.compiler.graph import heuristics
from snell.compiler.roles import Role
from snell.ir.digest import digest, signature
from snell.ir.graph import SOURCES, Function, Node, Op, needed
from snell.ir.symbolic import Expr, Var

_SOURCE_ROLES = {Op.INPUT: Role.INPUT, Op.WEIGHT: Role.WEIGHT}


@dataclass(frozen=True)
class Region:
    """Regions are equal if they compute the same thing, whichever nodes they hold."""

    key: str
    nodes: tuple[Node, ...] = field(compare=False)
    given: frozenset[Node] = field(compare=False)  # computed elsewhere
    roles: Mapping[Node, Role] = field(compare=False)  # of what is given, and of the results

    @cached_property
    def boundary(self) -> dict[str, Node]:
        """The values that it shares with the rest of the function, by their buffers' names."""
        return {buffer_name(n): node for n, node in enumerate(self.nodes) if node in self.roles}

    @cached_property
    def dims(self) -> frozenset[Var]:
        sizes = (x for node in self.nodes for x in (*node.shape, *node.attrs))
        return frozenset(var for x in sizes if isinstance(x, Expr) for var in x.leaves)


@dataclass(frozen=True)
class Partition:
    function: Function  # each of its results now has a buffer of its own
    regions: tuple[Region, ...]
    states: Mapping[Node, Node]  # for each version of a state or an updated input, the first


def buffer_name(position: int) -> str:
    return f"v{position}"


def partition(function: Function, cuts: str = heuristics.CUTS[0]) -> Partition:
    """Each region has its share of the working nodes, and its own copy of the cheap ones."""
    cheap = heuristics.cheap(needed(function.nodes, function.results))
    function, states = _own_results(function, cheap)
    live = needed(function.nodes, function.results)
    order = {node: position for position, node in enumerate(live)}
    working = [node for node in live if node not in cheap and node.op not in SOURCES]
    groups = heuristics.groups(working, order, cuts)
    members = [_with_cheap(group, cheap) for group in groups]

    stored = {*function.results, *(node for node in working if node.op is Op.SCATTER)}
    stored |= heuristics.read_before_overwritten(working, states)
    for inside in members:
        stored.update(arg for node in inside for arg in node.args if arg not in inside)
    roles = {x: _role(x, states) for x in stored}
    regions = (_region(group, inside, roles) for group, inside in zip(groups, members, strict=True))
    return Partition(function, tuple(regions), states)


def _role(node: Node, states: Mapping[Node, Node]) -> Role:
    if node in states:
        return Role.STATE if states[node].op is Op.STATE else Role.LENT
    return _SOURCE_ROLES.get(node.op, Role.SHARED)


def _region(working: list[Node], inside: set[Node], all_roles: Mapping[Node, Role]) -> Region:
    # Number by first use, since the order of shared and distant nodes differs between layers.
    nodes = _first_use(working, inside)
    position = {node: number for number, node in enumerate(nodes)}
    roles = {node: all_roles[node] for node in nodes if node in all_roles}
    described = []
    for node in nodes:
        seen_as = node if node in inside else replace(node, op=Op.INPUT, args=())
        text = signature(seen_as, (position[arg] for arg in seen_as.args))
        described.append((text, roles.get(node)))
    return Region(digest(str(described)), nodes, frozenset(nodes) - inside, roles)


def _own_results(function: Function, cheap: set[Node]) -> tuple[Function, dict[Node, Node]]:
    """Copy each result that isn't a stored value, or is already some other result."""
    states = {node: node for node in (*function.sources(Op.STATE), *function.updates)}
    for node in function.nodes:
        if node.op is Op.SCATTER and node.args[0] in states:
            states[node] = states[node.args[0]]
    nodes, taken = list(function.nodes), set[Node]()

    def own(node: Node, state: Node | None) -> Node:
        foreign = states.get(node, state) is not state
        if foreign or node in cheap or node in taken or node.op in SOURCES:
            node = Node(Op.CAST, (node,), node.shape, node.dtype, (None,), node.origin)
            nodes.append(node)
        taken.add(node)
        if state is not None:
            states[node] = state
        return node

    updates = {state: own(new, state) for state, new in function.updates.items() if new != state}
    outputs = {name: own(node, None) for name, node in function.outputs.items()}
    return replace(function, nodes=tuple(nodes), outputs=outputs, updates=updates), states


def _with_cheap(group: list[Node], cheap: set[Node]) -> set[Node]:
    inside, pending = set(group), list(group)
    while pending:
        fresh = cheap.intersection(pending.pop().args) - inside
        inside |= fresh
        pending += fresh
    return inside


def _first_use(working: list[Node], inside: set[Node]) -> tuple[Node, ...]:
    order: dict[Node, None] = {}
    stack = [(node, False) for node in reversed(working)]
    while stack:
        node, expanded = stack.pop()
        if expanded or node not in inside:
            order[node] = None
        elif node not in order:
            stack += [(node, True), *((arg, False) for arg in reversed(node.args))]
    return tuple(order)
