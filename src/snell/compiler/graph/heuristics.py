"""Where a function is best cut into regions, and which values are worth not storing."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from snell.ir.graph import ELEMENTWISE, FLOAT_FUNCTIONS, REDUCTIONS, SOURCES, VIEWS, Node, Op

# Where regions end, besides where they would get too large. A search may try the second way.
REGION_CUTS, CUTS = "region cuts", ("at skip connections", "by size alone")

LARGEST_REGION = 160  # working nodes. Planning is quadratic in this
SHORTEST_CUT = 1 / 4  # of the largest region, so that a forced cut makes headway
NARROW = 2  # times the least that is ever live: a place that is as good as any to cut at
NEARBY = 24  # nodes before such a place, among which a narrower one is still taken
LONGEST_CHAIN = 4  # statistics, such as a row's maximum, that a region applies to a value in turn
LONGEST_CHEAP = 12  # operations that are better repeated in each region than stored
SKIPPED_CONTRACTIONS = 2  # as in a residual block. A value that waits so long is always stored
LARGEST_FOLDED_GATHER = 1 << 20  # bytes, as of a table of biases for each pair of positions
OVERSIZED_BYTES = 64 << 20  # more than any cache,
OVERSIZED_RATIO = 16  # and so many times its sources, which are then cheaper to keep
EARLY_UPDATE_BYTES = 1 << 20  # of values that are better scattered than kept through a loop

# Rematerialisation
OPERATIONS_PER_BYTE = 4  # that take as long as writing a byte and reading it back from memory
PRESSURES = 1, 8, 64, 1024  # how much dearer memory is taken to be, until a limit is met
OVERSIZED_PRESSURE = 1 << 12  # and for an oversized value, which is all but never kept


def _is_view(node: Node) -> bool:
    """A widened integer counts as one. Stored, it would be larger, and its range would be lost."""
    if node.op is Op.CAST and node.dtype.is_integer:
        source = node.args[0].dtype
        return source.is_integer and source.bits < node.dtype.bits
    return node.op in VIEWS


def base(node: Node) -> Node:
    """What a chain of views looks at."""
    while _is_view(node):
        node = node.args[0]
    return node


def _sums_products(node: Node) -> bool:
    return node.op is Op.SUM_REDUCE and base(node.args[0]).op is Op.MUL


def _is_contraction(node: Node) -> bool:
    return _sums_products(node) and any(x.op is Op.EXPAND for x in base(node.args[0]).args)


def summed_products(nodes: Iterable[Node]) -> dict[Node, Node]:
    """Each sum of products, and the product that it sums. A plan should never store those."""
    return {node: base(node.args[0]) for node in nodes if _sums_products(node)}


def cheap(nodes: Sequence[Node]) -> set[Node]:
    """Views, and short arithmetic on indices and weights: masks, positions, dequantisation."""
    cost: dict[Node, int] = {}
    for node in nodes:
        is_index = node.op is Op.INPUT and not node.dtype.is_float
        is_simple = node.op in ELEMENTWISE and node.op not in FLOAT_FUNCTIONS
        if is_index or node.op in (Op.CONST, Op.IOTA, Op.WEIGHT):
            cost[node] = 0
        elif (is_simple or node.op in VIEWS) and all(arg in cost for arg in node.args):
            total = sum(cost[arg] for arg in node.args) + int(is_simple)
            if total <= LONGEST_CHEAP:
                cost[node] = total
    return {x for x in nodes if _is_view(x) or (x in cost and x.op not in SOURCES)}


def unstored(nodes: Sequence[Node]) -> set[Node]:
    """What is cheap, and any longer dequantisation: stored, it would undo the saving."""
    found = cheap(nodes)
    decoded = {node for node in nodes if node.op is Op.WEIGHT and node.dtype.bits <= 8}
    fixed = {node for node in nodes if node.op in (Op.WEIGHT, Op.CONST, Op.IOTA)}
    for node in (x for x in nodes if x.op in ELEMENTWISE or x.op in VIEWS or x.op is Op.GATHER):
        if fixed.issuperset(node.args):
            fixed.add(node)
            decoded.update([node] * (not decoded.isdisjoint(node.args)))
    return found | decoded


def oversized(nodes: Sequence[Node]) -> set[Node]:
    """Huge values that dwarf what they are made of, as a product of two thin matrices does."""
    made_from: dict[Node, int] = {}  # bits in the last value on the way that was in proportion
    for node in nodes:
        bits = max((made_from[arg] for arg in node.args), default=0)
        in_proportion = node.op not in VIEWS and node.bits <= OVERSIZED_RATIO * bits
        made_from[node] = node.bits if in_proportion or node.op in SOURCES else bits
    return {x for x in nodes if x.bits > max(8 * OVERSIZED_BYTES, OVERSIZED_RATIO * made_from[x])}


def skip_connections(working: Sequence[Node]) -> set[Node]:
    """Values that are read both before and after two contractions. Every plan stores these."""
    depth = defaultdict[Node, int](int)  # contractions on the longest path to a node,
    born = defaultdict[Node, int](int)  # and before it in the program
    ages = defaultdict[Node, list[int]](list)  # of a value, at each of its reads
    count = 0
    for node in working:
        sources, contracts = [base(arg) for arg in node.args], _is_contraction(node)
        count += contracts
        born[node] = count
        depth[node] = max(depth[x] for x in sources) + contracts
        for x in sources:  # what is made again late is old only by its depth
            ages[x].append(min(depth[node] - depth[x], count - born[x]))
    return {node for node, x in ages.items() if max(x) - min(x) >= SKIPPED_CONTRACTIONS}


def read_before_overwritten(working: Sequence[Node], states: Collection[Node]) -> set[Node]:
    """Rows of a state that a scatter then writes to. Stored, they spare a copy of all of it."""
    overwritten = {x.args[0] for x in working if x.op is Op.SCATTER and x in states}
    gathers = ((x, base(x.args[0])) for x in working if x.op is Op.GATHER)
    return {rows for rows, whole in gathers if whole in overwritten and rows.bits < whole.bits}


def _chain_links(working: list[Node], skips: set[Node], unstored: set[Node]) -> set[Node]:
    """Where to cut a value that is normalised again and again, as by a chain of softmaxes. Fusing
    all of it gains little, and each step would add to the work of compiling all that follow."""
    statistics, links = set[Node](), set[Node]()
    applied = defaultdict[Node, int](int)
    for node in working:
        if node.op in REDUCTIONS:
            if not _is_contraction(node):
                statistics.add(node)
        elif node not in skips:
            broadcast = {base(x) for x in node.args if x.op is Op.EXPAND}
            alike = {base(x) for x in node.args if x.op is not Op.EXPAND}
            if alike & statistics:
                statistics.add(node)
            count = max((applied[x] for x in alike), default=0) + bool(broadcast & statistics)
            if count >= LONGEST_CHAIN and node not in unstored:
                links.add(node)
            else:
                applied[node] = count
    return links


def groups(working: list[Node], order: Mapping[Node, int], way: str) -> list[list[Node]]:
    """The working nodes of each region. `order` numbers all of the function's nodes."""
    never_stored = oversized(list(order)).union(summed_products(working).values())
    skips = skip_connections(working)
    cuts = _chain_links(working, skips, never_stored).union(skips if way == CUTS[0] else ())
    last_reader = {base(arg): node for node in working for arg in node.args}
    found: list[list[Node]] = []
    group: list[Node] = []
    for node in working:
        group.append(node)
        crossing = (x for x in group if order[last_reader.get(x, x)] > order[node])
        if node in cuts and never_stored.isdisjoint(crossing):
            at = len(group)
        elif len(group) == LARGEST_REGION:
            at = _narrowest(group, last_reader)
        else:
            continue
        found.append(group[:at])
        group = group[at:]
    return [*found, group] if group else found


def _narrowest(group: Collection[Node], last_reader: Mapping[Node, Node]) -> int:
    """The last place to cut at which about the least is live, since that will have to be stored."""
    born = {node: position for position, node in enumerate(group)}
    dies = {node: born.get(last_reader.get(node, node), len(group)) for node in group}
    bits = {node: node.bits for node in group}
    places = range(int(len(group) * SHORTEST_CUT), len(group) + 1)
    live = {at: sum(bits[x] for x in group if born[x] < at <= dies[x]) for at in places}
    least = min(live.values())
    last = max(at for at in places if live[at] <= NARROW * least)
    return min((at for at in reversed(places) if 0 <= last - at <= NEARBY), key=live.__getitem__)
