"""A kernel as stages, each with loops of its own.

Every reduction is a stage, and so is any other work that would be done twice. A stage leaves its
values in tiles, which its readers load. All stages share the kernel's named axes, so the tile that
a stage computes at some loop is simply what is left of each of its axes there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

from snell.compiler.kernel import online, terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer, Role
from snell.compiler.kernel.terms import Apply, Axis, Load, Pass, Reduce, Store, Term
from snell.ir import dtypes
from snell.ir.graph import Op
from snell.schedulers.hardware import Instruction

ROOT = "out"
WORTH_A_TILE = 2  # operations
# An accumulator's rounding errors grow with its steps. So a long sum is a sum of shorter runs.
LONGEST_SUM, RUN = 16384, 4096  # steps
COSTS: dict[object, float]
COSTS = {Op.EXP2: 12, Op.LOG2: 20, Op.SIN: 40, Op.SQRT: 8, Op.RECIP: 6, Op.DIV: 6, Op.MOD: 20}
COSTS |= {Op.BITCAST: 0, Pass.LANE: 0}


class Kind(StrEnum):
    SERIAL = "serial"
    PARALLEL = "parallel"
    UNROLLED = "unrolled"
    PARTIAL = "partial"  # unrolled, and each copy has accumulators of its own


@dataclass(frozen=True)
class Loop:
    """Walks what the enclosing loops leave of `axis`, `step` elements at a time."""

    axis: Axis
    step: int = 1
    kind: Kind = Kind.SERIAL

    @property
    def name(self) -> str:
        return f"{self.axis}/{self.step}"

    @property
    def rolled(self) -> bool:
        return self.kind in (Kind.SERIAL, Kind.PARALLEL)


@dataclass(frozen=True)
class Vector:
    """The last loop over `axis` steps by `lanes`; over `depth`, by the instruction's depth."""

    axis: Axis
    lanes: int
    instruction: Instruction | None = None
    depth: Axis | None = None
    swapped: bool = False  # the instruction takes the factors in the other order


@dataclass(frozen=True)
class Stage:
    name: str
    axes: tuple[Axis, ...]
    values: tuple[Term, ...]  # stores, or reductions over the same axes, or plain terms
    tiles: tuple[Buffer, ...]  # one for each value that isn't a store
    loops: tuple[Loop, ...]
    vector: Vector | None = None
    place: tuple[str, str] | None = None  # inside this stage's loop; "" is before its loops
    prefetch: tuple[tuple[str, int], ...] = ()  # buffers, and how many bytes ahead
    carry: online.Carry | None = None  # if it updates one
    over: tuple[Axis, ...] = ()  # if it is a pass, which has no values: only loops, and results

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def reduced(self) -> tuple[Axis, ...]:
        return self.over or (self.values[0].axes if isinstance(self.values[0], Reduce) else ())

    @property
    def within(self) -> str:
        """The pass, if the stage reduces only the block that one has reached."""
        return self.values[0].within if self.values and isinstance(self.values[0], Reduce) else ""

    @property
    def walked(self) -> tuple[Axis, ...]:
        """The axes that it goes through from their start."""
        return () if self.within else self.reduced

    @property
    def span(self) -> tuple[Axis, ...]:
        return self.axes + self.reduced

    @cached_property
    def loads(self) -> list[Load]:
        return terms.loads(self.values)

    @cached_property
    def operations(self) -> float:
        """Roughly the instructions in one step."""
        return sum(map(cost, terms.walk(self.values)))

    def reading(self, old: Term, new: Term) -> Stage:
        values = terms.transform(self.values, lambda term: new if term == old else term)
        return replace(self, values=tuple(values))


def cost(term: Term) -> float:
    if not isinstance(term, Apply):
        return 0.5 if isinstance(term, Load | Store) else 0
    widens = term.op is Op.CAST and term.dtype.bits > term.args[0].dtype.bits
    return 0.25 if widens else COSTS.get(term.op, 1)


def new_stage(name: str, value: Term, order: Sequence[Axis]) -> tuple[Stage, Term]:
    """A stage with naive loops, and the term that reads its result."""
    axes = tuple(axis for axis in order if axis in value.free)
    loops = tuple(map(Loop, axes + (value.axes if isinstance(value, Reduce) else ())))
    if isinstance(value, Store):
        return Stage(name, axes, (value,), (), loops), value
    held, known = value, None if value.dtype.is_float else value.range
    if value.dtype.is_integer and not isinstance(value, Reduce):  # in as few bytes as will do
        fitting = (x for x in (dtypes.i8, dtypes.u8, dtypes.i16) if x.holds(value.range))
        held = terms.cast(value, next(fitting, value.dtype))
    tile = replace(Buffer.plain(name, (x.extent for x in axes), held.dtype, Role.TILE), range=known)
    read = terms.load(tile, (axis.expr for axis in axes))
    return Stage(name, axes, (held,), (tile,), loops), terms.cast(read, value.dtype)


def cut(kernel: Kernel) -> tuple[Stage, ...]:
    """The kernel's stages, each after those that it reads. The root comes last."""
    order, stores, carries = kernel.terms, list[Term](kernel.stores), dict[Term, online.Carry]()
    if any(map(online.is_lane, order)):
        opened, found = online.opened(order, kernel.all_axes)
        stores, carries = [opened[x] for x in stores], {x.update: x for x in found}
        order = terms.walk([*carries, *stores])
    main, *others = stores
    roots = [main, *(x for x in others if x.free == set(kernel.axes))]
    work: dict[Term, float] = {}  # done at the term's own level of the loop nest
    for term in order:
        level = (work[child] for child in term.children if child.free == term.free)
        work[term] = cost(term) + sum(level) if isinstance(term, Apply) else 0
        if isinstance(term, Load) and term.buffer in kernel.writes:
            work[term] = float("-inf")  # it changes while the kernel runs

    spans: dict[Term, frozenset[Axis]] = {main: frozenset(kernel.axes)}
    owners = defaultdict[Term, set[Term]](set, {root: {main} for root in roots})
    for term in reversed(order):
        mine = owners[term]
        repeated = len(mine) > 1 or any(term.free < spans[owner] for owner in mine)
        if not mine or isinstance(term, Reduce) or (repeated and work[term] >= WORTH_A_TILE):
            spans[term] = term.free.union(term.axes if isinstance(term, Reduce) else ())
            mine = {term}
        for child in term.children:
            owners[child] |= mine

    stages: list[Stage] = []
    new: dict[Term, Term] = {}
    for term in order:
        new[term] = moved = terms.rebuild(term, new)
        if term in spans and term not in roots:
            stage, new[term] = new_stage(f"s{len(stages) + 1}", moved, kernel.all_axes)
            if carry := carries.pop(term, None):
                tile = carry.update.buffer
                stage = Stage(
                    tile.name, stage.axes, moved.children, (tile,), stage.loops, carry=carry
                )
            stages.append(stage)
            if carry and all(x.name != carry.name for x in carries.values()):
                stages.append(_pass(carry, stages, kernel))
    loops = tuple(map(Loop, kernel.axes))
    return (*stages, Stage(ROOT, kernel.axes, tuple(new[x] for x in roots), (), loops))


def _pass(last: online.Carry, stages: Sequence[Stage], kernel: Kernel) -> Stage:
    own = [x.carry for x in stages if x.carry and x.carry.name == last.name]
    axes = tuple(axis for axis in kernel.all_axes if any(axis in x.update.free for x in own))
    loops = tuple(map(Loop, last.over))
    return Stage(last.name, axes, (), tuple(x.finished for x in own), loops, over=last.over)


def readers(stages: Sequence[Stage]) -> dict[str, list[Stage]]:
    """Who reads each stage. A carry counts as read by its pass, and a side output by the root."""
    maker = {tile: stage.name for stage in stages for tile in stage.tiles if not stage.carry}
    found: dict[str, list[Stage]] = {stage.name: [] for stage in stages}
    for stage in stages:
        carries = (x.name for x in stages if x.carry and x.carry.name == stage.name)
        for name in {maker[x.buffer] for x in stage.loads if x.buffer in maker}.union(carries):
            found[name].append(stage)
    return {name: them or [stages[-1]] * (name != ROOT) for name, them in found.items()}


def passes_around(stages: Sequence[Stage]) -> dict[str, set[Stage]]:
    """The passes that each stage must be in, since its value changes from block to block."""
    named = {x.name: x for x in stages}
    tiles = {x.tiles[0]: {named[x.carry.name]} for x in stages if x.carry}
    found: dict[str, set[Stage]] = {}
    for stage in stages:
        inner = [x for x in stages if x.carry and x.carry.name == stage.name]
        around = {named[stage.within]} if stage.within else set()
        around = around.union(*(tiles.get(x.buffer, ()) for x in stage.loads))
        found[stage.name] = around.union(*(found[x.name] for x in inner)) - {stage}
        tiles |= dict.fromkeys(() if stage.carry else stage.tiles, found[stage.name])
    return found


def inherited(stages: Sequence[Stage]) -> dict[str, frozenset[Axis]]:
    """The root's axes that each stage follows: one of their steps needs one step of the stage."""
    found: dict[str, frozenset[Axis]] = {}
    read_by = readers(stages)
    for stage in reversed(stages):
        above = (found[reader.name] for reader in read_by[stage.name])
        found[stage.name] = frozenset(stage.axes).intersection(*above)
    return found
