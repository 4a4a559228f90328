"""Cuts a function into regions, which are planned alone. Repeated layers give equal regions."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from snell.compiler.graph.fold import signature
from snell.compiler.kernel.layout import Role
from snell.compiler.kernel.terms import digest
from snell.ir.graph import (
    ELEMENTWISE,
    FLOAT_FUNCTIONS,
    REDUCTIONS,
    SOURCES,
    VIEWS,
    Function,
    Node,
    Op,
    needed,
)
from snell.ir.symbolic import Expr, Var

LARGEST_REGION = 160  # working nodes; planning is quadratic in this
LONGEST_CHAIN = 4  # statistics, such as a row's maximum, that a region applies to a value in turn
LIGHT = 12  # operations that are better repeated in each region than stored
HUGE, DWARFS = 64 << 20, 16  # bytes in a value that is worth not storing, and times its sources
_SOURCE_ROLES = {Op.INPUT: Role.INPUT, Op.WEIGHT: Role.WEIGHT, Op.STATE: Role.STATE}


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
    states: Mapping[Node, Node]  # for each version of a state, that state


def buffer_name(position: int) -> str:
    return f"v{position}"


def partition(function: Function) -> Partition:
    live = needed(function.nodes, function.results)
    light = _light(live)
    function, states = _own_results(function, light)
    live = needed(function.nodes, function.results)
    order = {node: position for position, node in enumerate(live)}
    working = [node for node in live if node not in light and node.op not in SOURCES]
    products = (_base(x.args[0]) for x in working if _sums_products(x))
    unstored = swollen(live).union(products)
    skips = skip_connections(working)
    cuts = skips | chain_links(working, skips, unstored)

    last_read = {_base(arg): node for node in working for arg in node.args}
    groups: list[list[Node]] = [[]]
    for node in working:
        (group := groups[-1]).append(node)
        crossing = (x for x in group if order[last_read.get(x, x)] > order[node])
        if node in cuts and unstored.isdisjoint(crossing):
            groups.append([])
        elif len(group) == LARGEST_REGION:
            at = _narrowest(group, last_read)
            groups[-1:] = group[:at], group[at:]
    members = [_with_light(group, light) for group in groups if group]
    results = {*function.results, *(node for node in working if node.op is Op.SCATTER)}
    results.update(arg for nodes in members for n in nodes for arg in n.args if arg not in nodes)

    regions = []
    for inside in members:
        # Number by first use, since the order of shared and distant nodes differs between layers.
        nodes = _first_use(sorted(inside - light, key=order.__getitem__), inside)
        given = frozenset(nodes) - inside
        roles = {
            node: Role.STATE if node in states else _SOURCE_ROLES.get(node.op, Role.SHARED)
            for node in nodes
            if node in results
        }
        position = {node: number for number, node in enumerate(nodes)}
        text = [
            (signature(replace(n, op=Op.INPUT, args=()), ()), roles[n])
            if n in given
            else (signature(n, (position[arg] for arg in n.args)), roles.get(n))
            for n in nodes
        ]
        regions.append(Region(digest(str(text)), nodes, given, roles))
    return Partition(function, tuple(regions), states)


def _light(nodes: list[Node]) -> set[Node]:
    """Views, and short arithmetic on indices and weights: masks, positions, dequantisation."""
    cost: dict[Node, int] = {}
    for node in nodes:
        is_index = node.op is Op.INPUT and not node.dtype.is_float
        if is_index or node.op in (Op.CONST, Op.IOTA, Op.WEIGHT):
            cost[node] = 0
        elif node.op in VIEWS or (node.op in ELEMENTWISE and node.op not in FLOAT_FUNCTIONS):
            total = sum(cost.get(arg, LIGHT + 1) for arg in node.args) + (node.op not in VIEWS)
            if total <= LIGHT:
                cost[node] = total
    return {n for n in nodes if n.op in VIEWS or (n in cost and n.op not in SOURCES)}


def _own_results(function: Function, light: set[Node]) -> tuple[Function, dict[Node, Node]]:
    """Copy each result that isn't a stored value, or is already some other result."""
    states = {node: node for node in function.sources(Op.STATE)}
    for node in function.nodes:
        if node.op is Op.SCATTER and node.args[0] in states:
            states[node] = states[node.args[0]]
    nodes, taken = list(function.nodes), set[Node]()

    def own(node: Node, state: Node | None) -> Node:
        foreign = states.get(node, state) is not state
        if foreign or node in light or node in taken or node.op in SOURCES:
            node = Node(Op.CAST, (node,), node.shape, node.dtype, (None,), node.origin)
            nodes.append(node)
        taken.add(node)
        if state is not None:
            states[node] = state
        return node

    updates = {state: own(new, state) for state, new in function.updates.items() if new != state}
    outputs = {name: own(node, None) for name, node in function.outputs.items()}
    return replace(function, nodes=tuple(nodes), outputs=outputs, updates=updates), states


def _base(node: Node) -> Node:
    while node.op in VIEWS:
        node = node.args[0]
    return node


def _sums_products(node: Node) -> bool:
    return node.op is Op.SUM_REDUCE and _base(node.args[0]).op is Op.MUL


def _contracts(node: Node) -> bool:
    return _sums_products(node) and any(x.op is Op.EXPAND for x in _base(node.args[0]).args)


def chain_links(working: list[Node], skips: set[Node], unstored: set[Node]) -> set[Node]:
    """Where to cut a value that is normalised again and again, as by a chain of softmaxes. Fusing
    all of it gains little, and each step would add to the work of compiling all that follow."""
    statistics, links, depth = set[Node](), set[Node](), defaultdict[Node, int](int)
    for node in working:
        spread = {_base(x) for x in node.args if x.op is Op.EXPAND}
        alike = {_base(x) for x in node.args if x.op is not Op.EXPAND}
        if node.op in REDUCTIONS:
            statistics.update([] if _contracts(node) else [node])
        elif node not in skips:
            statistics.update([node] if alike & statistics else [])
            count = max((depth[x] for x in alike), default=0) + bool(spread & statistics)
            if count >= LONGEST_CHAIN and node not in unstored:
                links.add(node)
            else:
                depth[node] = count
    return links


def skip_connections(working: list[Node]) -> set[Node]:
    """Values that are read both before and after two contractions. Every plan stores these."""
    depth, read_at = defaultdict[Node, int](int), defaultdict[Node, list[int]](list)
    born, count = defaultdict[Node, int](int), 0  # what is made again late is old only by its depth
    for node in working:
        bases = [_base(arg) for arg in node.args]
        contracts = _contracts(node)
        depth[node] = max(depth[base] for base in bases) + contracts
        born[node] = count = count + contracts
        for base in bases:
            read_at[base].append(min(depth[node] - depth[base], count - born[base]))
    return {node for node, depths in read_at.items() if max(depths) - min(depths) >= 2}


def swollen(nodes: Sequence[Node]) -> set[Node]:
    """Huge values that dwarf what they are made of, as a product of two thin matrices does."""
    seeds: dict[Node, int] = {}
    for x in nodes:
        seed = x.bits if x.op in SOURCES else max(map(seeds.__getitem__, x.args), default=0)
        seeds[x] = x.bits if x.bits <= DWARFS * seed and x.op not in VIEWS else seed
    return {x for x in nodes if x.bits > max(8 * HUGE, DWARFS * seeds[x])}


def _narrowest(group: list[Node], last_read: Mapping[Node, Node]) -> int:
    """The last place to cut at which about the least is live, since that will have to be stored."""
    place = {node: n for n, node in enumerate(group)}
    lives = [(n, place.get(last_read.get(x, x), len(group)), x.bits) for x, n in place.items()]
    places = range(len(group) // 4, len(group) + 1)
    live = {at: sum(bits for born, read, bits in lives if born < at <= read) for at in places}
    return max(at for at in places if live[at] <= 2 * min(live.values()))


def _with_light(group: list[Node], light: set[Node]) -> set[Node]:
    inside, pending = set(group), list(group)
    while pending:
        fresh = light.intersection(pending.pop().args) - inside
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
