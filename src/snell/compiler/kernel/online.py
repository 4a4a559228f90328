"""Online reductions: how the algebra writes them, and how they open into carried values.

An *online* reduction doesn't wait for a maximum that it needs, as in online softmax. Its summand
reads the running maximum of some value, NEW. Its *rescaling factor*, in terms of OLD and NEW, is
what the sum so far shrinks by when that moves. Online reductions over the same axes that don't wait
for each other share one *pass*, which takes a *chunk* of steps at a time. So a pass is a loop with
a tuple of accumulators, and the schedule chooses the length of its chunks.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from snell.compiler.kernel import terms
from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import Apply, Axis, Pass, Reduce, Store, Term
from snell.compiler.roles import Role
from snell.ir.graph import Combiner, Op


def reduction(combiner: Combiner, axes: tuple[Axis, ...], *parts: Term) -> Reduce:
    """An online one. Its `parts` are the summand and, if it has one, the rescaling factor."""
    return Reduce(parts[0].dtype, combiner, axes, Apply(parts[0].dtype, Pass.ONLINE, parts))


def is_online(term: Term) -> bool:
    return isinstance(term, Reduce) and isinstance(term.body, Apply) and term.body.op is Pass.ONLINE


def tracked(online: Reduce) -> list[Term]:
    """The values whose running maxima it reads."""
    inside = terms.walk([online.body], lambda x: not isinstance(x, Reduce))
    return [x.args[0] for x in inside if isinstance(x, Apply) and x.op is Pass.NEW]


def with_maxima(root: Term, old: Callable[[Term], Term], new: Callable[[Term], Term]) -> Term:
    """A summand or a rescaling factor, with other terms for the running maxima that it reads."""
    done: dict[Term, Term] = {}
    for term in terms.walk([root], lambda x: not isinstance(x, Reduce)):
        if isinstance(term, Apply) and term.op in (Pass.OLD, Pass.NEW):
            done[term] = (old if term.op is Pass.OLD else new)(term.args[0])
        elif not isinstance(term, Reduce):
            done[term] = terms.rebuild(term, done)
    return done.get(root, root)


def offline(online: Reduce) -> Reduce:
    """What it comes to: an ordinary reduction, measured from the whole maximum."""

    def whole_maximum(x: Term) -> Term:
        return Reduce(x.dtype, Combiner.MAX, online.axes, x)

    if not is_online(online):
        return online
    return replace(online, body=with_maxima(online.body.children[0], whole_maximum, whole_maximum))


def pass_counts(order: Iterable[Term]) -> dict[Term, int]:
    """How many passes each term waits for, its own included. `order` has children first."""
    found: dict[Term, int] = {}
    for term in order:
        found[term] = max((found[x] for x in term.children), default=0) + is_online(term)
    return found


@dataclass(frozen=True)
class Carry:
    """A value that a pass updates after each chunk."""

    name: str  # the pass's
    over: tuple[Axis, ...]
    combiner: Combiner
    update: Store  # to the tile that the pass itself reads
    finished: Buffer  # the same memory, as later stages read it


def open_passes(
    order: Sequence[Term], all_axes: Sequence[Axis]
) -> tuple[dict[Term, Term], list[Carry]]:
    """Each term with carries for its online reductions, and those in the order of their updates."""
    levels = pass_counts(order)
    names: dict[tuple[int, tuple[Axis, ...]], str] = {}  # of the passes, by level and axes
    carries: dict[tuple[Term, Term | None], Carry] = {}

    def carry(chunk: Reduce, rescale: Term | None = None) -> Carry:
        """`chunk` reduces the steps of one chunk."""
        if (chunk, rescale) not in carries:
            free = chunk.free | rescale.free if rescale else chunk.free
            axes = [axis for axis in all_axes if axis in free]
            tile = terms.fill(f"c{len(carries) + 1}", axes, chunk, Role.TILE)
            so_far = terms.binary(Op.MUL, tile.read, rescale) if rescale else tile.read
            update = replace(tile, value=terms.combine(chunk.combiner, so_far, chunk))
            done = replace(tile.buffer, name=f"{tile.buffer.name}_done")
            carries[chunk, rescale] = Carry(chunk.within, chunk.axes, chunk.combiner, update, done)
        return carries[chunk, rescale]

    def result(online: Reduce, name: str) -> Term:
        def running(x: Term) -> Store:
            return carry(Reduce(x.dtype, Combiner.MAX, online.axes, x, name)).update

        def opened(part: Term) -> Term:
            return with_maxima(part, lambda x: running(x).read, lambda x: running(x).value)

        summand, *rescale = map(opened, online.body.children)
        total = carry(replace(online, body=summand, within=name), *rescale)
        return terms.load(total.finished, total.update.index)

    new: dict[Term, Term] = {}
    for term in order:
        new[term] = moved = terms.rebuild(term, new)
        if isinstance(moved, Reduce) and is_online(moved):
            name = names.setdefault((levels[term], moved.axes), f"pass{levels[term]}_{len(names)}")
            new[term] = result(moved, name)
    level_of = {name: level for (level, _), name in names.items()}

    def turn(x: Carry) -> tuple[int, str, bool]:
        """A maximum is updated last, since the rescaling factors read its old value."""
        return level_of[x.name], x.name, x.combiner is Combiner.MAX

    return new, sorted(carries.values(), key=turn)
