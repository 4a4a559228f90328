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

from snell.compiler import terms
from snell.compiler.hardware import Instruction
from snell.compiler.kernel import Kernel
from snell.compiler.layout import Buffer, Layout, Role
from snell.compiler.terms import Apply, Axis, Load, Reduce, Store, Term
from snell.ir import dtypes
from snell.ir.graph import Op

ROOT = "out"
WORTH_A_TILE = 2  # operations
_COSTS = {Op.EXP2: 12, Op.LOG2: 20, Op.SIN: 40, Op.SQRT: 8, Op.RECIP: 6, Op.DIV: 6, Op.MOD: 20}
_COSTS |= {Op.BITCAST: 0}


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

    @property
    def reduced(self) -> tuple[Axis, ...]:
        return self.values[0].axes if isinstance(self.values[0], Reduce) else ()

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
    return 0.25 if widens else _COSTS.get(term.op, 1)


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
    shape, layout = tuple(axis.extent for axis in axes), Layout.ordered(range(len(axes)))
    tile = Buffer(name, shape, held.dtype, Role.TILE, layout, known)
    read = terms.load(tile, (axis.expr for axis in axes))
    return Stage(name, axes, (held,), (tile,), loops), terms.cast(read, value.dtype)


def cut(kernel: Kernel) -> tuple[Stage, ...]:
    """The kernel's stages, each after those that it reads. The root comes last."""
    main, *others = kernel.stores
    roots = [main, *(x for x in others if x.free == set(kernel.axes))]
    work: dict[Term, float] = {}  # done at the term's own level of the loop nest
    for term in kernel.terms:
        level = (work[child] for child in term.children if child.free == term.free)
        work[term] = cost(term) + sum(level) if isinstance(term, Apply) else 0
        if isinstance(term, Load) and term.buffer in kernel.writes:
            work[term] = float("-inf")  # it changes while the kernel runs

    spans: dict[Term, frozenset[Axis]] = {main: frozenset(kernel.axes)}
    owners = defaultdict[Term, set[Term]](set, {root: {main} for root in roots})
    for term in reversed(kernel.terms):
        mine = owners[term]
        repeated = len(mine) > 1 or any(term.free < spans[owner] for owner in mine)
        if not mine or isinstance(term, Reduce) or (repeated and work[term] >= WORTH_A_TILE):
            spans[term] = term.free.union(term.axes if isinstance(term, Reduce) else ())
            mine = {term}
        for child in term.children:
            owners[child] |= mine

    stages: list[Stage] = []
    new: dict[Term, Term] = {}
    for term in kernel.terms:
        new[term] = terms.rebuild(term, new)
        if term in spans and term not in roots:
            stage, new[term] = new_stage(f"s{len(stages) + 1}", new[term], kernel.all_axes)
            stages.append(stage)
    loops = tuple(map(Loop, kernel.axes))
    return (*stages, Stage(ROOT, kernel.axes, tuple(new[x] for x in roots), (), loops))


def readers(stages: Sequence[Stage]) -> dict[str, list[Stage]]:
    """Who reads each stage. A side output counts as read by the root."""
    maker = {tile: stage.name for stage in stages for tile in stage.tiles}
    found: dict[str, list[Stage]] = {stage.name: [] for stage in stages}
    for stage in stages:
        for name in {maker[x.buffer] for x in stage.loads if x.buffer in maker}:
            found[name].append(stage)
    return {name: them or [stages[-1]] * (name != ROOT) for name, them in found.items()}


def inherited(stages: Sequence[Stage]) -> dict[str, frozenset[Axis]]:
    """The root's axes that each stage follows: one of their steps needs one step of the stage."""
    found: dict[str, frozenset[Axis]] = {}
    read_by = readers(stages)
    for stage in reversed(stages):
        above = (found[reader.name] for reader in read_by[stage.name])
        found[stage.name] = frozenset(stage.axes).intersection(*above)
    return found
