"""A kernel as stages, each with loops of its own.

Every reduction is a stage, and so is any other work that would be done twice. A stage leaves its
values in tiles, which its readers load. All stages share the kernel's named axes, so the tile that
a stage computes at some loop is simply what is left of each of its axes there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from enum import StrEnum
from functools import cached_property, lru_cache
from typing import NamedTuple, Self, TypeVar

from snell.compiler.decisions import IllegalError
from snell.compiler.kernel import online, terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import Apply, Axis, Load, Reduce, Store, Term
from snell.compiler.kernel.work import term_cost
from snell.compiler.roles import Role
from snell.ir import dtypes
from snell.schedulers.heuristics import WORTH_A_TILE
from snell.schedulers.skipping import Condition, without_hints

ROOT = "out"  # the stage that writes the kernel's results


class Kind(StrEnum):
    SERIAL = "serial"
    PARALLEL = "parallel"
    UNROLLED = "unrolled"
    PARTIAL = "partial"  # unrolled, and each copy has accumulators of its own


class Loop(NamedTuple):
    """Walks what the enclosing loops leave of `axis`, `step` elements at a time."""

    axis: Axis
    step: int = 1
    kind: Kind = Kind.SERIAL

    @property
    def name(self) -> str:
        return f"{self.axis.name}/{self.step}"

    @property
    def rolled(self) -> bool:
        return self.kind in (Kind.SERIAL, Kind.PARALLEL)


@dataclass(frozen=True)
class Stage:
    name: str
    axes: tuple[Axis, ...]
    values: tuple[Term, ...]  # stores, or reductions over the same axes, or plain terms
    tiles: tuple[Buffer, ...]  # one for each value that isn't a store
    loops: tuple[Loop, ...]
    place: tuple[str, str] | None = None  # inside this stage's loop; "" is before its loops
    carry: online.Carry | None = None  # if it updates one
    over: tuple[Axis, ...] = ()  # if it is a pass, which has no values: only loops, and results
    condition: Condition | None = None  # if it is a reduction that is needed only under a flag

    def __hash__(self) -> int:
        return hash(self.name)

    @classmethod
    def of(cls, stage: Stage) -> Self:
        """The same stage, in a scheduler's own subclass."""
        return cls(**{x.name: getattr(stage, x.name) for x in fields(Stage)})

    def axis(self, name: str) -> Axis:
        for axis in self.span:
            if axis.name == name:
                return axis
        raise IllegalError(f"{self.name} has no axis {name}")

    @property
    def reduced(self) -> tuple[Axis, ...]:
        return self.over or (self.values[0].axes if isinstance(self.values[0], Reduce) else ())

    @property
    def within(self) -> str:
        """The pass, if the stage reduces only the chunk that one has reached."""
        return self.values[0].within if self.values and isinstance(self.values[0], Reduce) else ""

    @property
    def walked(self) -> tuple[Axis, ...]:
        """The axes that it goes through from their start."""
        return () if self.within else self.reduced

    @property
    def span(self) -> tuple[Axis, ...]:
        return self.axes + self.reduced

    @property
    def loads(self) -> list[Load]:
        return _loads(self.values)

    @property
    def operations(self) -> float:
        """Roughly the instructions in one step."""
        return _operations(self.values)

    def reading(self, old: Term, new: Term) -> Self:
        return replace(self, values=_reading(self.values, old, new))


# A stage is copied at each rewrite, and all of a kernel's candidates have the same few values.
remembered = lru_cache(maxsize=4096)
_loads = remembered(terms.loads)


@remembered
def _operations(values: tuple[Term, ...]) -> float:
    return sum(map(term_cost, terms.walk(values)))


@remembered
def _reading(values: tuple[Term, ...], old: Term, new: Term) -> tuple[Term, ...]:
    return tuple(terms.transform(values, lambda term: new if term == old else term))


StageT = TypeVar("StageT", bound=Stage)


@remembered
def new_stage(name: str, value: Term, order: tuple[Axis, ...]) -> tuple[Stage, Term]:
    """A stage with naive loops, and the term that reads its result."""
    axes = tuple(axis for axis in order if axis in value.free)
    reduced = value.axes if isinstance(value, Reduce) else ()
    loops = tuple(map(Loop, axes + reduced))
    if isinstance(value, Store):
        return Stage(name, axes, (value,), (), loops), value
    held = value
    if value.dtype.is_integer and not reduced:  # in as few bytes as will do
        fitting = (x for x in (dtypes.i8, dtypes.u8, dtypes.i16) if x.holds(value.range))
        held = terms.cast(value, next(fitting, value.dtype))
    tile = Buffer.plain(name, (axis.extent for axis in axes), held.dtype, Role.TILE)
    if not value.dtype.is_float:
        tile = replace(tile, range=value.range)
    read = terms.load(tile, (axis.expr for axis in axes))
    return Stage(name, axes, (held,), (tile,), loops), terms.cast(read, value.dtype)


def cut(kernel: Kernel) -> tuple[Stage, ...]:
    """The kernel's stages, each after those that it reads. The root comes last."""
    kernel, conditions = without_hints(kernel)
    order, stores = kernel.terms, list[Term](kernel.stores)
    carries: dict[Term, online.Carry] = {}  # by their updates
    if any(map(online.is_online, order)):
        opened, found = online.open_passes(order, kernel.all_axes)
        stores = [opened[x] for x in stores]
        conditions = {opened[x]: y for x, y in conditions.items() if not online.is_online(x)}
        carries = {x.update: x for x in found}
        order = terms.walk([*carries, *stores])
    main, *others = stores
    roots = [main, *(x for x in others if x.free == set(kernel.axes))]
    staged = _staged_terms(kernel, order, roots)

    stages: list[Stage] = []
    new: dict[Term, Term] = {}
    for term in order:
        new[term] = moved = terms.rebuild(term, new)
        if term not in staged:
            continue
        stage, new[term] = new_stage(f"s{len(stages) + 1}", moved, kernel.all_axes)
        carry = carries.pop(term, None)
        if carry:
            tile = carry.update.buffer
            stage = Stage(tile.name, stage.axes, moved.children, (tile,), stage.loops, carry=carry)
        stages.append(replace(stage, condition=conditions.get(term)))
        if carry and all(x.name != carry.name for x in carries.values()):
            stages.append(_pass(carry, stages, kernel))
    loops = tuple(map(Loop, kernel.axes))
    return (*stages, Stage(ROOT, kernel.axes, tuple(new[x] for x in roots), (), loops))


def _staged_terms(kernel: Kernel, order: Sequence[Term], roots: Sequence[Term]) -> set[Term]:
    """The terms that get a stage of their own: stores, reductions, and work that would repeat."""
    work = _work_at_own_level(kernel, order)
    main = roots[0]
    spans: dict[Term, frozenset[Axis]] = {main: frozenset(kernel.axes)}
    owners = defaultdict[Term, set[Term]](set, {root: {main} for root in roots})
    for term in reversed(order):
        inside = owners[term]
        repeats = len(inside) > 1 or any(term.free < spans[owner] for owner in inside)
        if not inside or isinstance(term, Reduce) or (repeats and work[term] >= WORTH_A_TILE):
            spans[term] = term.span if isinstance(term, Reduce) else term.free
            inside = {term}
        for child in term.children:
            owners[child] |= inside
    return set(spans).difference(roots)


def _work_at_own_level(kernel: Kernel, order: Sequence[Term]) -> Mapping[Term, float]:
    """The operations in each term that vary with all of its axes, and so can't be hoisted."""
    work: dict[Term, float] = {}
    for term in order:
        if isinstance(term, Apply):
            work[term] = term_cost(term) + sum(
                work[x] for x in term.children if x.free == term.free
            )
        elif isinstance(term, Load) and term.buffer in kernel.writes:
            work[term] = float("-inf")  # it changes while the kernel runs, so it is never staged
        else:
            work[term] = 0
    return work


def _pass(last: online.Carry, stages: Sequence[Stage], kernel: Kernel) -> Stage:
    own = [x.carry for x in stages if x.carry and x.carry.name == last.name]
    axes = tuple(axis for axis in kernel.all_axes if any(axis in x.update.free for x in own))
    loops = tuple(map(Loop, last.over))
    return Stage(last.name, axes, (), tuple(x.finished for x in own), loops, over=last.over)


def carries_of(pass_: Stage, stages: Sequence[StageT]) -> list[StageT]:
    """The stages that update what a pass carries."""
    return [x for x in stages if x.carry and x.carry.name == pass_.name]


def readers(stages: Sequence[Stage]) -> dict[str, list[Stage]]:
    """Who reads each stage. A carry counts as read by its pass, and a side output by the root."""
    makers = {tile: stage.name for stage in stages for tile in stage.tiles if not stage.carry}
    found: dict[str, list[Stage]] = {stage.name: [] for stage in stages}
    for stage in stages:
        read = {makers[x.buffer] for x in stage.loads if x.buffer in makers}
        for name in read.union(x.name for x in carries_of(stage, stages)):
            found[name].append(stage)
    *others, root = stages
    for stage in others:
        found[stage.name] = found[stage.name] or [root]
    return found


def conditions(stages: Sequence[Stage]) -> dict[str, Condition]:
    """Of the stages that have one of their own, and of those that only they read."""
    found = {x.name: x.condition for x in stages if x.condition}
    read_by = readers(stages) if found else {}
    for name in reversed(read_by):
        condition, *others = {found.get(reader.name) for reader in read_by[name]} or [None]
        if condition and not others:
            found.setdefault(name, condition)
    return found


def passes_around(stages: Sequence[Stage]) -> dict[str, set[Stage]]:
    """The passes that each stage must be in, since its value changes from chunk to chunk."""
    named = {x.name: x for x in stages}
    of_tile = {x.tiles[0]: {named[x.carry.name]} for x in stages if x.carry}
    found: dict[str, set[Stage]] = {}
    for stage in stages:
        around = {named[stage.within]} if stage.within else set()
        for load in stage.loads:
            around |= of_tile.get(load.buffer, set())
        for carry in carries_of(stage, stages):
            around |= found[carry.name]
        found[stage.name] = around - {stage}
        if not stage.carry:
            of_tile |= dict.fromkeys(stage.tiles, found[stage.name])
    return found


def inherited(stages: Sequence[Stage]) -> dict[str, frozenset[Axis]]:
    """The root's axes that each stage follows: one of their steps needs one step of the stage."""
    found: dict[str, frozenset[Axis]] = {}
    read_by = readers(stages)
    for stage in reversed(stages):
        above = (found[reader.name] for reader in read_by[stage.name])
        found[stage.name] = frozenset(stage.axes).intersection(*above)
    return found


class Links:
    """How stages depend on each other, by their names. No rewrite of a loop changes this."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = stages

    @cached_property
    def readers(self) -> dict[str, list[str]]:
        return {name: [x.name for x in found] for name, found in readers(self.stages).items()}

    @cached_property
    def passes_around(self) -> dict[str, set[str]]:
        return {name: {x.name for x in found} for name, found in passes_around(self.stages).items()}

    @cached_property
    def conditions(self) -> dict[str, Condition]:
        return conditions(self.stages)
