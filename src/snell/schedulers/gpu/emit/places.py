"""Where a thread is: its place in each loop, its elements in each tile, and their addresses."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from snell.compiler.kernel import terms
from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import Axis, Const, Index, Load, Store, Term, index_value
from snell.compiler.roles import Role
from snell.ir import dtypes
from snell.ir.dtypes import DType
from snell.ir.graph import Op
from snell.ir.symbolic import Expr, Size, Var, as_expr, minimum, total
from snell.schedulers.gpu import storage
from snell.schedulers.gpu.emit.nest import TRUE, Code, Unrolled
from snell.schedulers.gpu.schedule import Bit, GpuSchedule, GpuStage, Spread, runs
from snell.schedulers.nest import Declare, Let, Local, element

ZERO = as_expr(0)
_Key = TypeVar("_Key", bound=Hashable)
# For each bit, the number that it is taken from, and its place there.
Digits = Mapping[Bit, tuple[Expr, int]]


class Window(NamedTuple):
    """A ring that has part of a weight, and what to add to an offset to find it there."""

    ring: Buffer
    shift: Expr


@dataclass(frozen=True)
class Scope:
    """What the block's loops have fixed."""

    starts: Mapping[Axis, Expr]
    stops: Mapping[Axis, Expr]  # a mask may bring one forward
    spans: Mapping[Axis, int | None] = field(default_factory=dict)  # the step of the loop around
    origins: Mapping[str, Mapping[Axis, Expr]] = field(default_factory=dict)  # of tiles in sight
    slots: Mapping[str, Expr] = field(default_factory=dict)  # of those that are in a ring
    task: Mapping[Axis, Expr] = field(default_factory=dict)  # its starts
    windows: Mapping[str, Window] = field(default_factory=dict)  # by the names of their weights

    def narrowed(self, axis: Axis, start: Expr, span: int | None) -> "Scope":
        return replace(self, starts={**self.starts, axis: start}, spans={**self.spans, axis: span})


@dataclass(frozen=True)
class Array:
    """A thread's own elements of something, numbered by these bits from the lowest."""

    buffer: Buffer
    bits: Sequence[Bit]

    def number(self, digits: Digits) -> Expr:
        return gather(digits, [(bit, 1 << n) for n, bit in enumerate(self.bits)])

    def at(self, digits: Digits) -> Load:
        return terms.load(self.buffer, [self.number(digits)])


class _BitField(NamedTuple):
    """Consecutive bits of a number, whose weights double."""

    number: Expr
    low: int
    width: int
    weight: int  # of the lowest

    @property
    def next_bit(self) -> "_BitField":
        return _BitField(self.number, self.low + self.width, 1, self.weight << self.width)

    @property
    def value(self) -> Expr:
        return self.number // (1 << self.low) % (1 << self.width) * self.weight


def gather(digits: Mapping[_Key, tuple[Expr, int]], weights: Sequence[tuple[_Key, int]]) -> Expr:
    """The sum of some bits, each times its weight. A bit with no digit is zero."""
    fields: list[_BitField] = []
    for bit, weight in weights:
        if bit not in digits:
            continue
        number, place = digits[bit]
        alone = _BitField(number, place, 1, weight)
        if fields and fields[-1].next_bit == alone:
            fields[-1] = fields[-1]._replace(width=fields[-1].width + 1)
        else:
            fields.append(alone)
    return total(x.value for x in fields)


def along(digits: Digits, axis: Axis) -> Expr:
    return gather(digits, [(bit, 1 << bit[1]) for bit in sorted(digits) if bit[0] == axis])


def below(a: Size, b: Size) -> Term:
    a, b = as_expr(a), as_expr(b)
    narrow = all(dtypes.i32.holds((x.lo, x.hi)) for x in (a, b))
    return terms.less(*(index_value(x, dtypes.i32 if narrow else dtypes.i64) for x in (a, b)))


def both(a: Term, b: Term) -> Term:
    return terms.apply(Op.AND, dtypes.boolean, (a, b))


def assign(target: Load, value: Term) -> Store:
    return terms.store(target.buffer, target.index, value)


class Places:
    """The names and memory of one kernel."""

    def __init__(self, schedule: GpuSchedule) -> None:
        self.schedule, self.storage = schedule, storage.allocate(schedule)
        self.thread = Local("thread", 0, schedule.threads - 1)
        self.is_leader = below(self.thread.expr, 1)  # the one thread that starts the copy engine
        self.numbers = defaultdict[str, "itertools.count[int]"](itertools.count)
        self.preamble: Code = []  # what depends on nothing but the thread
        self.known: dict[Expr, Expr] = {}
        self.arrays: dict[str, Array] = {}  # the tiles that are in registers
        self.may_write_state: Term = TRUE

    def name(self, stem: str) -> str:
        return f"{stem}_{next(self.numbers[stem])}"

    def let(self, stem: str, value: Expr, code: Code) -> Expr:
        if value.is_constant or isinstance(value.atom, Local):
            return value
        unit = math.gcd(*value.terms.values())
        local = Local(self.name(stem), value.lo // unit, value.hi // unit)
        code.append(Let(local, index_value(value // unit)))
        return local.expr * unit

    def own(self, stem: str, value: Expr) -> Expr:
        if value not in self.known:
            self.known[value] = self.let(f"{stem}_own", value, self.preamble)
        return self.known[value]

    def threads(self, spread: Spread) -> Digits:
        return {bit: (self.thread.expr, n) for n, bit in enumerate(spread) if bit}

    def is_first(self, spread: Spread, among: Callable[[Bit | None], bool]) -> Term:
        """Whether a thread is the first of those that differ only in some bits."""
        mask = sum(1 << n for n, bit in enumerate(spread) if among(bit))
        masked = terms.binary(Op.AND, Index(dtypes.i32, self.thread.expr), mask)
        return terms.less(masked, Const(dtypes.i32, 1)) if mask else TRUE

    def declare(
        self, stem: str, dtype: DType, bits: Sequence[Bit], code: Code, count: int = 0
    ) -> Array:
        buffer = Buffer.plain(self.name(stem), [as_expr(count or 1 << len(bits))], dtype, Role.TILE)
        code.append(Declare(buffer))
        return Array(buffer, bits)

    def unrolled(self, bits: Sequence[Bit], digits: Digits, body: Callable[[Digits], Code]) -> Code:
        """Loops over some bits of the registers' numbers, with the first bit changing fastest."""
        if not bits:
            return body(digits)
        axis, low, count = runs(bits)[-1]
        counter = Local(self.name(str(axis)), 0, (1 << count) - 1)
        mine = {(axis, low + n): (counter.expr, n) for n in range(count)}
        return [Unrolled(counter, self.unrolled(bits[:-count], {**digits, **mine}, body))]

    def in_memory(self, tile: Buffer, scope: Scope, spread: Spread, digits: Digits) -> Load:
        """The element of a tile that a thread with this spread has in the register of `digits`."""
        maker = self.schedule.makers[tile]
        allocation = self.storage.allocations[maker.tiles[0].name if maker.carry else tile.name]
        buffer, origin, threads = allocation.buffer, scope.origins[maker.name], self.threads(spread)
        mine = [along(threads, axis) for axis in maker.axes]
        rest = [scope.starts[a] - origin[a] + along(digits, a) for a in maker.axes]
        first, second = (buffer.layout.locate(buffer.shape, x)[0] for x in (mine, rest))
        slot = scope.slots.get(maker.name, ZERO) * (allocation.pitch // buffer.dtype.itemsize)
        return terms.load(buffer, [self.own(buffer.name, first), second + slot])

    def tile(self, tile: Buffer, scope: Scope, spread: Spread, digits: Digits) -> Load:
        maker = self.schedule.makers[tile]
        if maker.name in self.schedule.in_registers:
            return self.arrays[maker.tiles[0].name if maker.carry else tile.name].at(digits)
        return self.in_memory(tile, scope, spread, digits)


def flattened(access: Term) -> Term:
    assert isinstance(access, Load | Store)
    offset, field = access.buffer.layout.locate(access.buffer.shape, access.index)
    if isinstance(access, Store):
        return replace(access, index=(offset,))
    return element(access.buffer, offset, field, access.buffer.layout.packed)


class Element:
    """One of a thread's elements in a stage. Where it is padding, it reads as the last real one."""

    def __init__(self, places: Places, stage: GpuStage, scope: Scope, digits: Digits) -> None:
        self.places, self.stage, self.scope, self.digits = places, stage, scope, digits
        threads = places.threads(stage.spread)
        self.at: dict[Var, Expr] = {
            axis: scope.starts[axis]
            + places.own(str(axis), along(threads, axis))
            + along(digits, axis)
            for axis in stage.span
            if axis in scope.starts
        }
        self.ragged = [
            axis
            for axis in stage.span
            if axis in self.at and scope.stops[axis] % stage.steps[axis] != 0
        ]

    def real(self, axes: Sequence[Axis] | frozenset[Axis]) -> Term:
        test: Term = TRUE
        for axis in (x for x in self.ragged if x in axes):
            test = both(test, below(self.at[axis], self.scope.stops[axis]))
        return test

    def clamped(self, run: tuple[Axis, int] | None = None) -> dict[Var, Size]:
        """With a `run`, the start of so many elements along an axis."""
        lengths = dict([run] if run else [])
        ends: dict[Var, Expr] = {
            axis: self.scope.stops[axis] - lengths.get(axis, 1) for axis in self.ragged
        }
        return {a: minimum(x, ends[a]) if a in ends else x for a, x in self.at.items()}

    def value(
        self, root: Term, fetched: Mapping[Term, Term] = {}, run: tuple[Axis, int] | None = None
    ) -> Term:
        """A term of the stage, with flat addresses."""
        clamped, new = self.clamped(run), dict[Term, Term]()
        for term in terms.walk([root], lambda x: x not in fetched):
            if term in fetched:
                new[term] = fetched[term]
            elif not isinstance(term, Load | Store):
                new[term] = terms.rebuild(term, new, self.at)
            elif term.buffer.role is Role.TILE:
                new[term] = self.places.tile(
                    term.buffer, self.scope, self.stage.spread, self.digits
                )
            else:
                new[term] = self.in_windows(flattened(terms.rebuild(term, new, clamped)))
        return new[root]

    def in_windows(self, flat: Term) -> Term:
        def moved(term: Term) -> Term:
            if isinstance(term, Load) and (window := self.scope.windows.get(term.buffer.name)):
                return Load(term.dtype, window.ring, (ZERO, term.index[0] + window.shift))
            return term

        return terms.transform([flat], moved)[0] if self.scope.windows else flat

    def address(self, access: Load | Store, run: tuple[Axis, int] | None) -> Load:
        """Where a run starts, as a load of the buffer's own items."""
        plain = self.value(
            terms.store(access.buffer, access.index, Const(access.dtype, 0)), run=run
        )
        assert isinstance(plain, Store)
        found = self.in_windows(plain.read)
        assert isinstance(found, Load)
        return found
