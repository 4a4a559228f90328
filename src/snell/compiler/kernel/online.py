"""One-pass reductions: how the algebra writes them, and how they open into carried values.

A *lane* is a reduction that runs in a pass. Its summand may read the running maximum of some value,
NEW. Its transport, in terms of OLD and NEW, is what the sum so far shrinks by when that moves. All
lanes over the same axes that don't wait for each other share one pass, which takes a block of steps
at a time: so a tuple of accumulators, with the block's size left to the schedule.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from snell.compiler.kernel import terms
from snell.compiler.kernel.layout import Buffer, Role
from snell.compiler.kernel.terms import Apply, Axis, Pass, Reduce, Store, Term
from snell.ir.graph import Combiner, Op


def lane(combiner: Combiner, axes: tuple[Axis, ...], *parts: Term) -> Reduce:
    return Reduce(parts[0].dtype, combiner, axes, Apply(parts[0].dtype, Pass.LANE, parts))


def is_lane(term: Term) -> bool:
    return isinstance(term, Reduce) and isinstance(term.body, Apply) and term.body.op is Pass.LANE


def anchors(lane: Reduce) -> list[Term]:
    """The values whose running maxima a lane reads."""
    inside = terms.walk([lane.body], lambda x: not isinstance(x, Reduce))
    return [x.args[0] for x in inside if isinstance(x, Apply) and x.op is Pass.NEW]


def anchored(root: Term, old: Callable[[Term], Term], new: Callable[[Term], Term]) -> Term:
    """Part of a lane, with other terms for the running maxima that it reads."""
    done: dict[Term, Term] = {}
    for term in terms.walk([root], lambda x: not isinstance(x, Reduce)):
        if isinstance(term, Apply) and term.op in (Pass.OLD, Pass.NEW):
            done[term] = (old if term.op is Pass.OLD else new)(term.args[0])
        elif not isinstance(term, Reduce):
            done[term] = terms.rebuild(term, done)
    return done.get(root, root)


def plain(reduction: Reduce) -> Reduce:
    """What a lane comes to: its sum, measured from the whole maximum."""

    def top(x: Term) -> Term:
        return Reduce(x.dtype, Combiner.MAX, reduction.axes, x)

    if not is_lane(reduction):
        return reduction
    return replace(reduction, body=anchored(reduction.body.children[0], top, top))


def levels(order: Iterable[Term]) -> dict[Term, int]:
    """How many passes each term waits for, its own included. `order` has children first."""
    found: dict[Term, int] = {}
    for term in order:
        found[term] = max((found[x] for x in term.children), default=0) + is_lane(term)
    return found


@dataclass(frozen=True)
class Carry:
    """A value that a pass updates after each block."""

    name: str  # the pass's
    over: tuple[Axis, ...]
    combiner: Combiner
    update: Store  # to the tile that the pass itself reads
    finished: Buffer  # the same memory, as later stages read it


def opened(order: Sequence[Term], all_axes: Sequence[Axis]) -> tuple[dict[Term, Term], list[Carry]]:
    """Each term without its lanes, and the carries in the order in which they are updated."""
    level, new = levels(order), dict[Term, Term]()
    names: dict[object, str] = {}
    carries: dict[Term, Carry] = {}

    def carry(part: Reduce, transport: Term | None = None) -> Carry:
        key = Apply(part.dtype, Pass.LANE, (part, transport or part))
        if key not in carries:
            axes = [x for x in all_axes if x in key.free]
            first = terms.fill(f"c{len(carries) + 1}", axes, part, Role.TILE)
            before = terms.binary(Op.MUL, first.read, transport) if transport else first.read
            update = replace(first, value=terms.combine(part.combiner, before, part))
            done = replace(first.buffer, name=f"{first.buffer.name}_done")
            carries[key] = Carry(part.within, part.axes, part.combiner, update, done)
        return carries[key]

    def open_lane(lane: Reduce, name: str) -> Term:
        def top(x: Term) -> Store:
            return carry(Reduce(x.dtype, Combiner.MAX, lane.axes, x, name)).update

        parts = lane.body.children
        old, new = (lambda x: top(x).read), (lambda x: top(x).value)
        body, *transport = (anchored(x, old, new) for x in parts)
        found = carry(replace(lane, body=body, within=name), *transport)
        return terms.load(found.finished, found.update.index)

    for term in order:
        new[term] = moved = terms.rebuild(term, new)
        if isinstance(moved, Reduce) and is_lane(moved):
            name = names.setdefault((moved.axes, level[term]), f"pass{level[term]}_{len(names)}")
            new[term] = open_lane(moved, name)
    # A maximum is updated last, since the transports read its old value.
    rank = {name: (key[1], name) for key, name in names.items() if isinstance(key, tuple)}
    return new, sorted(carries.values(), key=lambda x: (rank[x.name], x.combiner is Combiner.MAX))
