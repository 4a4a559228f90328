"""A schedule for a block of threads.

The whole block walks a stage's loops together. What the innermost leave is the stage's tile, a
power of two along each axis, and each bit of an element's place in it belongs either to the number
of the thread that has the element or to the number of its register there.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from snell.compiler.decisions import require
from snell.compiler.kernel import terms
from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import Axis, Load, Term
from snell.schedulers.gpu.access import ceil_power, log2
from snell.schedulers.gpu.hardware import Fragment, Gpu, Matrix
from snell.schedulers.instructions import Instruction
from snell.schedulers.schedule import Placement, Schedule
from snell.schedulers.skipping import step_conditions
from snell.schedulers.stages import ROOT, Kind, Loop, Stage

Bit = tuple[Axis, int]
Spread = tuple[Bit | None, ...]  # for each bit of a thread's number. None: both do the same work


@dataclass(frozen=True)
class Product:
    """How a matrix instruction computes a stage. Each side lists its axes from the fastest."""

    row: Matrix
    m: tuple[Axis, ...]
    n: tuple[Axis, ...]
    k: Axis
    pairs: tuple[tuple[Load, Load], ...]  # of tiles, whose products are all added up


@dataclass(frozen=True)
class SharedLayout:
    """A tile in shared memory as a matrix, whose rows and columns list their axes from the fastest.
    What lies past the end of an axis is zero."""

    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]


@dataclass(frozen=True)
class Ring:
    """The copies in one of a stage's loops run ahead of it, through `slots` buffers."""

    loop: str
    slots: int
    bulk: bool


@dataclass(frozen=True)
class GpuStage(Stage):
    spread: Spread = ()
    instruction: tuple[Instruction, Axis] | None = None  # a lane's own, and the axis of its depth
    product: Product | None = None
    seed: Term | None = None  # what its sum starts from
    shared_layout: SharedLayout | None = None
    is_copy: bool = False  # of global memory, which nothing has to be done to
    is_result: bool = False  # whose tile the copy engine stores, in the root's place
    rings: tuple[Ring, ...] = ()

    __hash__ = Stage.__hash__

    @cached_property
    def loads(self) -> list[Load]:
        operands = itertools.chain(*self.product.pairs) if self.product else self.values
        return terms.loads([*operands, self.seed] if self.seed else list(operands))

    @cached_property
    def steps(self) -> dict[Axis, int]:
        """The size of its tile."""
        return {loop.axis: loop.step for loop in self.loops}

    @property
    def is_asynchronous(self) -> bool:
        """Whether its instruction reads shared memory by itself."""
        return bool(self.product and self.product.row.is_asynchronous)

    def bits(self, axes: Sequence[Axis]) -> list[Bit]:
        return [(axis, n) for axis in axes for n in range(log2(self.steps[axis]))]

    def registers(self, axes: Sequence[Axis]) -> list[Bit]:
        return [bit for bit in self.bits(axes) if bit not in self.spread]

    def named(self, names: str) -> list[Bit]:
        """The bits that a fragment's names stand for."""
        assert self.product
        sides = {"m": self.product.m, "n": self.product.n, "k": (self.product.k,)}
        return [self.bits(sides[name[0]])[int(name[1:])] for name in names.split()]

    def holders(self, tile: Load) -> Spread:
        """Which threads need each element of a tile that it reads."""
        spread = self.spread
        if self.product and (fragment := self.fragment(tile)):
            own = self.named(fragment.threads)
            spread = (*own, *spread[len(own) :])
        return restricted(spread, tile.free)

    def fragment(self, tile: Load) -> Fragment | None:
        assert self.product
        firsts, seconds = zip(*self.product.pairs, strict=True)
        if tile in firsts:
            return self.product.row.a
        return self.product.row.b if tile in seconds else None


def restricted(spread: Spread, axes: Sequence[Axis] | frozenset[Axis]) -> Spread:
    return tuple(bit if bit and bit[0] in axes else None for bit in spread)


@dataclass(frozen=True)
class GpuSchedule(Schedule[GpuStage]):
    hardware: Gpu
    threads: int = 0  # in a block
    blocks: int = 0  # at most, if there is a limit: each then takes several tasks
    producers: int = 0  # further threads, which only start the copy engine
    band: int = 0  # steps of the tasks' innermost loop that all the others are done for, in turn
    prefetch: int = 0  # bytes of the weights that a block has copied ahead of its loops
    library: str = ""  # that computes the whole kernel in its place

    @cached_property
    def makers(self) -> dict[Buffer, GpuStage]:
        found = {tile: x for x in self.stages if not x.over for tile in x.tiles}
        return found | {x.carry.finished: x for x in self.stages if x.carry}

    @cached_property
    def users(self) -> dict[str, list[tuple[GpuStage, Load]]]:
        """Every read of each stage's tiles."""
        found: dict[str, list[tuple[GpuStage, Load]]] = {x.name: [] for x in self.stages}
        for stage in self.stages:
            for load in (x for x in stage.loads if x.buffer in self.makers):
                found[self.makers[load.buffer].name].append((stage, load))
        return found

    def options(self, stage: Stage) -> list[Placement]:
        """What a sum starts from is needed before that sum's loops."""
        late = {
            (x.name, len(x.axes) + 1)
            for x in self.stages
            if x.seed and any(load.buffer in stage.tiles for load in terms.loads([x.seed]))
        }
        return [x for x in super().options(stage) if late.isdisjoint(x.path)]

    def room(self, stage: Stage) -> dict[Axis, int]:
        """The most that is left of each axis where a stage is placed."""
        return self.extents(stage, {axis: axis.extent.hi for axis in self.kernel.all_axes})[1]

    def kept(self, stage: Stage) -> dict[Axis, int]:
        """The size of what a stage keeps for its readers. A carry lasts for its whole pass."""
        room = self.room(self[stage.carry.name] if stage.carry else stage)
        return {axis: room[axis] for axis in stage.axes}

    def aligned(self, maker: GpuStage, reader: GpuStage) -> bool:
        """Whether a reader takes all of a tile in one step, which is as large as its maker's."""
        kept = self.kept(maker).items()
        return all(n <= maker.steps[axis] == reader.steps[axis] for axis, n in kept)

    @cached_property
    def in_registers(self) -> frozenset[str]:
        """The stages whose every element is read only by threads that computed it."""

        def stays(maker: GpuStage, reader: GpuStage, load: Load) -> bool:
            if reader.product and load in (b for _, b in reader.product.pairs):
                return False
            own = restricted(maker.spread, maker.axes)
            return self.aligned(maker, reader) and reader.holders(load) == own

        return frozenset(
            x.name
            for x in self.stages
            if x.tiles and not (x.over or x.is_copy or x.is_result)
            if all(stays(x, *use) for use in self.users[x.name])
        )

    @cached_property
    def result(self) -> GpuStage | None:
        return next((x for x in self.stages if x.is_result), None)

    def skipping_loop(self, stage: GpuStage) -> Loop | None:
        """The loop of a reduction that takes only the steps which a mask's summary leaves."""
        masked = step_conditions(self.kernel).keys() & set(stage.walked)
        return next((loop for loop in stage.loops if loop.axis in masked), None)

    def ring_of(self, stage: GpuStage) -> Ring | None:
        if not stage.is_copy:
            return None
        owner, loop = self.spot(self.placement(stage.name).path[-1])
        return next((x for x in self[owner].rings if x.loop == loop), None)

    def verify(self) -> None:
        for stage in self.stages:
            self._verify_loops(stage)
            if not stage.over:
                self._verify_spread(stage)
        self._verify_order()

    def _verify_loops(self, stage: GpuStage) -> None:
        left = {axis: size for axis, size in self.room(stage).items() if size < axis.extent.hi}
        for loop in stage.loops:
            nests = loop.step == ceil_power(loop.step) <= left.get(loop.axis, loop.step)
            require(nests, f"{loop.name} must divide the step of the loop around it")
            require(loop.kind is Kind.SERIAL or stage.name == ROOT, "only the root has tasks")
            left[loop.axis] = loop.step

    def _verify_spread(self, stage: GpuStage) -> None:
        taken = [bit for bit in stage.spread if bit]
        is_valid = len(set(taken)) == len(taken) and set(taken) <= set(stage.bits(stage.span))
        require(is_valid and 1 << len(stage.spread) == self.threads, "elements would be missed")

    def _verify_order(self) -> None:
        root, ordered = self[ROOT], self.kernel.ordered
        loops = [loop for loop in root.loops if loop.axis in ordered]
        in_order = [x.axis for x in loops] == list(ordered) and all(x.step == 1 for x in loops[:-1])
        in_one_task = all(x.kind is Kind.SERIAL for x in loops)
        in_one_thread = in_one_task and not any(restricted(root.spread, ordered))
        require(in_order and in_one_thread, "steps that touch one element must keep their order")

    def __str__(self) -> str:
        if self.library:
            return f"{self.library}: {self.kernel.stores[0]}"
        return "\n".join(self._lines(self[ROOT], ""))

    def _lines(self, stage: GpuStage, indent: str) -> Iterator[str]:
        """Loops with a single step aren't shown."""
        left = self.room(stage)
        for depth in range(len(stage.loops) + 1):
            for child in self.children.get((stage.name, depth), ()):
                yield f"{indent}{child.name}:{self._kept_in(child)}"
                yield from self._lines(child, indent + "  ")
            for loop in stage.loops[depth : depth + 1]:
                if loop.step < left[loop.axis]:
                    yield f"{indent}for {loop.name}{_remark(stage, loop)}"
                    left[loop.axis], indent = loop.step, indent + "  "
        if stage.name == ROOT and self.result:
            yield f"{indent}{stage.values[0]}  # by the copy engine"
            return
        for line in self._spread(stage) if stage.values else ():
            yield indent + line
            indent += "  "
        row = stage.product.row if stage.product else stage.instruction and stage.instruction[0]
        for n, value in enumerate(stage.values):
            target = f"{stage.tiles[n].name} = " if stage.tiles else ""
            start = f"{stage.seed} + " if stage.seed else ""
            yield f"{indent}{target}{start}{value}" + (f"  # {row.name}" if row else "")

    def _kept_in(self, stage: GpuStage) -> str:
        if stage.over or not stage.tiles:
            return ""
        return "  # in registers" if stage.name in self.in_registers else "  # shared"

    def _spread(self, stage: GpuStage) -> Iterator[str]:
        lanes = log2(self.hardware.lanes)
        groups = {
            "warps": list(filter(None, stage.spread[lanes:])),
            "lanes": list(filter(None, stage.spread[:lanes])),
            "registers": stage.registers(stage.span),
        }
        for who, bits in groups.items():
            if bits:
                parts = (f"{axis}/{1 << low} x{1 << count}" for axis, low, count in runs(bits))
                yield f"for {', '.join(parts)} in {who}"


def _remark(stage: GpuStage, loop: Loop) -> str:
    rings = (f" pipelined through {x.slots} slots" for x in stage.rings if x.loop == loop.name)
    return " in blocks" if loop.kind is Kind.PARALLEL else next(rings, "")


def runs(bits: Sequence[Bit]) -> list[tuple[Axis, int, int]]:
    """Runs of consecutive bits: each one's axis, lowest bit and length."""
    found: list[tuple[Axis, int, int]] = []
    for axis, n in bits:
        if found and found[-1][0] == axis and sum(found[-1][1:]) == n:
            _, low, length = found.pop()
            found.append((axis, low, length + 1))
        else:
            found.append((axis, n, 1))
    return found
