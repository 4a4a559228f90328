"""Folds: reductions that run beside those that they need, and how they open into carried values.

An *online* reduction doesn't wait for another over the same axes, as in online softmax. Its summand
reads the other's running value, NEW, and so its total is only right for that value. Its *transport*
corrects the total when that value moves from OLD to NEW: it multiplies it by a *rescaling factor*,
and adds a *drift*, which may read the OLD totals of other online reductions.

Online reductions that don't wait for each other make one *fold*. Its state is the tuple of their
totals. To merge two states is to transport each total to the merged values that it reads, and to
combine the two, and that is associative. A *pass* is the loop that merges in one *chunk* of steps
after another, and split-K merges parts that ran side by side.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from snell.compiler.kernel import terms
from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import Apply, Axis, Pass, Reduce, Store, Term
from snell.compiler.roles import Role
from snell.ir.graph import Combiner, Op

State = Callable[[Reduce], Term]  # gives the total of each online reduction, at some point


def reduction(combiner: Combiner, axes: tuple[Axis, ...], *parts: Term) -> Reduce:
    """An online one. Its `parts` are the summand, and perhaps a rescaling factor and a drift."""
    return Reduce(parts[0].dtype, combiner, axes, Apply(parts[0].dtype, Pass.ONLINE, parts))


def is_online(term: Term) -> bool:
    return isinstance(term, Reduce) and _is(term.body, Pass.ONLINE)


def _is(term: Term, *ops: Pass) -> bool:
    return isinstance(term, Apply) and term.op in ops


def _source(running: Term, axes: tuple[Axis, ...]) -> Reduce:
    """What OLD or NEW reads: the online sum with that body, or else the maximum of that value."""
    (x,) = running.children
    is_sum = _is(x, Pass.ONLINE)
    return Reduce(x.dtype, Combiner.SUM, axes, x) if is_sum else reduction(Combiner.MAX, axes, x)


def needs(online: Reduce) -> list[Reduce]:
    """The others in the least fold that it can be part of."""
    inside = terms.walk([online.body], lambda x: not isinstance(x, Reduce))
    return [*dict.fromkeys(_source(x, online.axes) for x in inside if _is(x, Pass.OLD, Pass.NEW))]


def _reading(online: Reduce, part: Term, old: State, new: State) -> Term:
    """One of its parts, with these states in the place of the running values."""
    done: dict[Term, Term] = {}
    for term in terms.walk([part], lambda x: not (isinstance(x, Reduce) or _is(x, *Pass))):
        if _is(term, Pass.OLD, Pass.NEW):
            done[term] = (old if _is(term, Pass.OLD) else new)(_source(term, online.axes))
        elif not isinstance(term, Reduce):
            done[term] = terms.rebuild(term, done)
    return done.get(part, part)


def transported(online: Reduce, old: State, new: State) -> Term:
    """Its total in the `old` state, as it would be had it read the `new` one all along."""
    total = old(online)
    for op, part in zip((Op.MUL, Op.ADD), online.body.children[1:], strict=False):
        total = terms.binary(op, total, _reading(online, part, old, new))
    return total


def offline(online: Reduce) -> Reduce:
    """What it comes to: an ordinary reduction, which reads the others' final values."""
    if not is_online(online):
        return online
    return replace(online, body=_reading(online, online.body.children[0], offline, offline))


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
    turns: dict[Carry, tuple[int, str, bool, int]] = {}

    @cache
    def carry(online: Reduce, level: int) -> Carry:
        name = names.setdefault((level, online.axes), f"pass{level}_{len(names)}")
        updates = {x: carry(x, level).update for x in needs(online)}
        axes = [axis for axis in all_axes if axis in online.free]
        tile = terms.fill(f"c{len(turns) + 1}", axes, online, Role.TILE)
        old = {x: update.read for x, update in (updates | {online: tile}).items()}.__getitem__
        new = {x: update.value for x, update in updates.items()}.__getitem__
        summand = _reading(online, online.body.children[0], old, new)
        chunk = replace(online, body=summand, within=name)
        merged = terms.combine(online.combiner, transported(online, old, new), chunk)
        done = replace(tile.buffer, name=f"{tile.buffer.name}_done")
        found = Carry(name, online.axes, online.combiner, replace(tile, value=merged), done)
        # Each is updated before those whose old values it reads, and so a maximum comes last.
        sums = sum(x.combiner is Combiner.SUM for x in updates)
        turns[found] = level, name, online.combiner is Combiner.MAX, -sums
        return found

    new: dict[Term, Term] = {}
    for term in order:
        new[term] = moved = terms.rebuild(term, new)
        if isinstance(moved, Reduce) and is_online(moved):
            total = carry(moved, levels[term])
            new[term] = terms.load(total.finished, total.update.index)
    return new, sorted(turns, key=turns.__getitem__)
