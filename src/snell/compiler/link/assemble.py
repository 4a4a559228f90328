"""Strings kernels together: where each value lives, and which kernels may run side by side."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from snell.compiler.graph.regions import Partition, Region
from snell.compiler.kernel import terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import SLACK, Buffer, Role
from snell.errors import CompilerError
from snell.ir import dtypes
from snell.ir.graph import ELEMENTWISE, SOURCES, Node, Op
from snell.ir.symbolic import Expr, Shape, Var

ALIGNMENT = 64


@dataclass(frozen=True)
class Named:
    """Memory that outlives a call."""

    kind: Op | None  # None for an output
    name: str

    def __str__(self) -> str:
        return f"{self.kind.name.lower() if self.kind else 'output'} {self.name!r}"


@dataclass(frozen=True)
class Transient:
    """Memory in the arena, from one wave to another."""

    nbytes: Expr
    first: int
    last: int

    def __str__(self) -> str:
        return f"{self.nbytes} bytes of the arena, in waves {self.first} to {self.last}"


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    values: tuple[Hashable, ...]  # for each of its buffers
    region: Region | None

    def of(self, buffers: Sequence[Buffer]) -> list[Hashable]:
        return [self.values[self.kernel.buffers.index(buffer)] for buffer in buffers]


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    slots: tuple[int, ...]  # for each of its buffers
    suspects: tuple[tuple[str, Shape], ...]  # if it fails: user's lines, and the sizes they index
    region: int | None  # its place in the partition; None for a copy into a state
    nodes: frozenset[int]  # of that region, whose work it does
    rules: frozenset[str]  # of the algebra, that made it


@dataclass(frozen=True)
class Assembly:
    """A function for one bucket of its dims. The calls in a wave don't depend on each other."""

    dims: tuple[Var, ...]  # the function's, each narrowed to the bucket
    waves: tuple[tuple[Call, ...], ...]
    slots: tuple[Named | Transient, ...]

    def __str__(self) -> str:
        calls = ([f"{x.kernel.key[:8]}{x.slots}" for x in wave] for wave in self.waves)
        slots = (f"slot {n}: {slot}" for n, slot in enumerate(self.slots))
        return "\n".join([*(f"wave {n}: {' '.join(x)}" for n, x in enumerate(calls)), *slots])

    def verify(self) -> None:
        """Raise if a wave's calls race, or if two values that are live together overlap."""
        sizes = [dim.hi for dim in self.dims]
        dims, (offsets, _) = dict(zip(self.dims, sizes, strict=True)), self.arena(sizes)
        for number, wave in enumerate(self.waves):
            users = Counter(slot for call in wave for slot in set(call.slots))
            written = (x for call in wave for x in call.slots[: len(call.kernel.writes)])
            races = any(users[x] > 1 for x in written)
            spans = sorted(
                (offsets[n], offsets[n] + slot.nbytes.evaluate(dims))
                for n, slot in enumerate(self.slots)
                if isinstance(slot, Transient) and slot.first <= number <= slot.last
            )
            if races or any(a[1] > b[0] for a, b in itertools.pairwise(spans)):
                raise CompilerError(f"wave {number} of this assembly is unsafe:\n{self}")

    def arena(self, largest: Sequence[int]) -> tuple[dict[int, int], int]:
        """Offsets, and the bytes in all, for dims up to `largest`. Dead values' room is reused."""
        dims = {x: Var(x.name, x.lo, n).expr for x, n in zip(self.dims, largest, strict=True)}
        transients = {n: x for n, x in enumerate(self.slots) if isinstance(x, Transient)}
        distinct = {x.nbytes for x in transients.values()}
        sizes = {size: size.substitute(dims).hi + SLACK for size in distinct}
        live: list[tuple[int, int, int]] = []
        offsets, total = {}, 0
        for number, slot in sorted(transients.items(), key=lambda item: item[1].first):
            live = sorted(x for x in live if x[2] >= slot.first)
            size, offset = -(-sizes[slot.nbytes] // ALIGNMENT) * ALIGNMENT, 0
            for start, stop, _ in live:
                offset = offset if offset + size <= start else max(offset, stop)
            live.append((offset, offset + size, slot.last))
            offsets[number], total = offset, max(total, offset + size)
        return offsets, total


def assemble(parts: Partition, launches: Sequence[Launch], dims: tuple[Var, ...]) -> Assembly:
    home, launches = _in_place(parts, launches)
    outputs = {node: name for name, node in parts.function.outputs.items()}
    levels = _levels(launches, home)
    buffers: dict[Hashable, Buffer] = {}
    used = defaultdict[Hashable, list[int]](list)
    for launch, level in zip(launches, levels, strict=True):
        for value, buffer in zip(launch.values, launch.kernel.buffers, strict=True):
            buffers.setdefault(home[value], buffer)
            used[home[value]].append(level)

    def slot(value: Hashable) -> Named | Transient:
        if isinstance(value, Node) and (value in outputs or value.op in SOURCES):
            return Named(None, outputs[value]) if value in outputs else Named(value.op, value.name)
        return Transient(buffers[value].nbytes, min(used[value]), max(used[value]))

    position = {value: number for number, value in enumerate(buffers)}
    regions = {id(region): number for number, region in enumerate(parts.regions)}
    waves: list[list[Call]] = [[] for _ in range(max(levels, default=-1) + 1)]
    for launch, level in zip(launches, levels, strict=True):
        values = tuple(position[home[value]] for value in launch.values)
        kernel, region = launch.kernel, regions.get(id(launch.region))
        call = Call(kernel, values, _suspects(launch), region, kernel.nodes, kernel.rules)
        waves[level].append(call)
    return Assembly(dims, tuple(map(tuple, waves)), tuple(map(slot, buffers)))


def _suspects(launch: Launch) -> tuple[tuple[str, Shape], ...]:
    region = launch.region if launch.kernel.can_fail else None
    nodes = (x for x in region.nodes if x.can_fail and x not in region.given) if region else ()
    return tuple((x.origin, () if x.op in ELEMENTWISE else x.args[0].shape) for x in nodes)


def _in_place(
    parts: Partition, launches: Sequence[Launch]
) -> tuple[dict[Hashable, Hashable], list[Launch]]:
    """The value whose memory each value takes, and the launches that are then still needed."""
    updates, results = parts.function.updates, set[Hashable](parts.function.results)
    last_use = {value: n for n, launch in enumerate(launches) for value in launch.values}
    born = {v: n for n, x in reversed(list(enumerate(launches))) for v in x.of(x.kernel.writes)}
    takes: dict[Hashable, Hashable] = {}
    for n, launch in enumerate(launches):
        new, kernel = launch.values[0], launch.kernel
        state = parts.states.get(new) if isinstance(new, Node) else None
        if born[new] == n and (state or (kernel.is_copy and new not in results)):
            for old in launch.of(kernel.overwritable):
                is_source = isinstance(old, Node) and old.op in SOURCES
                if last_use[old] == n and old not in results and (old is state or not is_source):
                    takes[new] = old if takes.get(new) is not state or state is None else state

    def origin(value: Hashable) -> Hashable:
        while value in takes:
            value = takes[value]
        return value

    for new, old in list(takes.items()):  # a state is only overwritten on the way to its update
        if isinstance(old, Node) and old.op is Op.STATE and origin(updates.get(old)) is not old:
            del takes[new]
    copies = []
    for state, final in updates.items():
        if final in born and (first := origin(final)) is not state:
            if last_use.get(state, -1) < born[first]:
                takes[first] = state
            else:
                writer = launches[born[final]]
                buffer = writer.kernel.buffers[writer.values.index(final)]
                copies.append(Launch(_copy_kernel(buffer.nbytes), (state, final), None))
    home = {value: origin(value) for value in [*last_use, *updates]}
    moves = (x for x in launches if not x.kernel.is_copy or len({home[v] for v in x.values}) > 1)
    return home, [*moves, *copies]


def _copy_kernel(nbytes: Expr) -> Kernel:
    axis = terms.Axis("i", nbytes)
    target, source = (Buffer.plain(x, [nbytes], dtypes.u8, Role.STATE) for x in "yx")
    return Kernel((axis,), (terms.store(target, [axis.expr], terms.load(source, [axis.expr])),))


def _levels(launches: Sequence[Launch], home: Mapping[Hashable, Hashable]) -> list[int]:
    """Each launch's wave: as early as its region and its data allow."""
    read, written = defaultdict[Hashable, int](int), defaultdict[Hashable, int](int)
    levels: list[int] = []
    floor = top = 0
    for n, launch in enumerate(launches):
        reads = [home[v] for v in launch.of(launch.kernel.reads)]
        writes = [home[v] for v in launch.of(launch.kernel.writes)]
        if n and launch.region is not launches[n - 1].region:
            floor = top  # running far ahead would only keep more values alive
        level = max(floor, *(written[v] for v in reads + writes), *(read[v] for v in writes))
        read.update({v: max(read[v], level + 1) for v in reads})
        written.update(dict.fromkeys(writes, level + 1))
        levels.append(level)
        top = max(top, level)
    # An update that nothing waits for goes last, so that a call which fails doesn't apply it.
    risky = max((n for x, n in zip(launches, levels, strict=True) if x.kernel.can_fail), default=-1)
    for n, launch in enumerate(launches):
        values = [home[value] for value in launch.values]
        is_state = isinstance(values[0], Node) and values[0].op is Op.STATE
        later = [read[v] for v in values[: len(launch.kernel.writes)]]
        later += [written[v] for v in values]
        if (
            is_state
            and levels[n] <= risky
            and max(later) <= levels[n] + 1
            and not launch.kernel.can_fail
        ):
            levels[n] = risky + 1
    return levels
