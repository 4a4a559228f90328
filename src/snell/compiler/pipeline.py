"""The compiler's driver: fold, cut into regions, lower, plan, lay out, assemble and search."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property

from snell.compiler.assemble import Launch, Named, assemble
from snell.compiler.estimate import LAUNCH, Workload
from snell.compiler.executable import Entry, Executable, Preparation
from snell.compiler.fold import fold
from snell.compiler.hardware import Hardware
from snell.compiler.kernel import Kernel
from snell.compiler.layout import Buffer, Layout, Role
from snell.compiler.lower import lower
from snell.compiler.plan import Plan, plan
from snell.compiler.regions import Partition, Region, partition
from snell.compiler.search import Trial, Tuning, search, winner
from snell.compiler.terms import digest
from snell.compiler.tiling import wanted_layouts
from snell.ir.graph import Function, Node, Op
from snell.ir.symbolic import Var

BUCKETS = ((1, 16), (1,), ())  # where a dim's range is cut, from the finest way to the coarsest
MOST_BUCKETS = 9
WORTH_SEARCHING = 20_000  # cycles in a kernel
PLAN_SHARE = 0.2  # of the budget
PLAN_MARGIN = 0.9
SECONDS_PER_CYCLE = 1 / 3e9


def compile_functions(
    functions: Mapping[str, Function], hardware: Hardware, tuning: Tuning
) -> Executable:
    compiler = _Compiler(hardware, tuning)
    folded = {name: fold(function) for name, function in functions.items()}
    parts = {name: partition(function) for name, (function, _) in folded.items()}
    compiler.lay_out(parts.values())
    start = time.monotonic()
    if tuning.budget:
        compiler.time_rival_plans(parts.values(), start + tuning.budget * PLAN_SHARE)
    entries = {name: compiler.entry(part) for name, part in parts.items()}
    if tuning.budget:
        search(_shares(entries.values(), hardware), hardware, tuning, start + tuning.budget)
    folds = {tuple(x.outputs.values()): x for _, found in folded.values() for x in found}.values()
    distinct = {x.key: x.function for x in folds}
    loaders = {key: compiler.entry(partition(function)) for key, function in distinct.items()}
    stored = (x for f, _ in folded.values() for x in f.nodes if x.op in (Op.WEIGHT, Op.STATE))
    return Executable(
        entries,
        tuple(Preparation(loaders[x.key], x.inputs, x.outputs) for x in folds),
        {Named(node.op, node.name): compiler.buffer(node) for node in stored},
        {key: tuning.records.get(key).choices for key in compiler.pieces},
        tuple(_shares(entries.values(), hardware)),
    )


def buckets(dims: tuple[Var, ...]) -> list[tuple[Var, ...]]:
    """Each combination of the dims' sub-ranges, from the largest sizes down."""
    for cuts in BUCKETS:
        ranges = []
        for number, dim in enumerate(dims):
            ends = [dim.lo - 1, *(cut for cut in cuts if dim.lo <= cut < dim.hi), dim.hi]
            ranges.append(
                [Var(f"d{number}", lo + 1, hi) for lo, hi in itertools.pairwise(ends)][::-1]
            )
        if math.prod(map(len, ranges)) <= MOST_BUCKETS:
            break
    return list(itertools.product(*ranges))


class _Piece:
    """A distinct region in one bucket."""

    def __init__(
        self, region: Region, dims: Mapping[Var, Var], hardware: Hardware, key: str
    ) -> None:
        self.hardware, self.key = hardware, key
        # The algebra's equivalent forms of these definitions will each be planned from here.
        self.definitions = lower(region, {dim: narrow.expr for dim, narrow in dims.items()})
        self.first = self.chosen = plan(self.definitions, hardware)
        self.finished: dict[object, list[tuple[Kernel, list[str]]]] = {}

    def wishes(self, plan: Plan) -> dict[str, Layout]:
        works = sorted((Workload(x, self.hardware) for x in plan.kernels), key=lambda x: x.serial)
        return {b.name: layout for work in works for b, layout in wanted_layouts(work).items()}

    @cached_property
    def first_wishes(self) -> dict[str, Layout]:
        return self.wishes(self.first)

    def kernels(self, plan: Plan, fixed: dict[str, Layout]) -> list[tuple[Kernel, list[str]]]:
        """A plan's kernels with their layouts, and the names of the buffers that they take."""
        if (key := (plan.actions, *fixed.items())) not in self.finished:
            own = {b.name for x in plan.kernels for b in x.writes if b.role is Role.TEMPORARY}
            wishes = self.first_wishes if plan is self.first else self.wishes(plan)
            layouts = {name: wishes[name] for name in own & wishes.keys()} | fixed
            self.finished[key] = [
                (x.canonical(layouts), [b.name for b in x.buffers]) for x in plan.kernels
            ]
        return self.finished[key]


class _Compiler:
    def __init__(self, hardware: Hardware, tuning: Tuning) -> None:
        self.hardware, self.tuning = hardware, tuning
        self.pieces: dict[str, _Piece] = {}
        self.layouts: dict[Named, Layout] = {}

    def piece(self, region: Region, part: Partition, bucket: tuple[Var, ...]) -> _Piece:
        dims = {a: b for a, b in zip(part.function.dims, bucket, strict=True) if a in region.dims}
        key = digest(f"plan {region.key} {[(a.key, b.key) for a, b in dims.items()]}")
        if key not in self.pieces:
            piece = self.pieces[key] = _Piece(region, dims, self.hardware, key)
            if forced := self.tuning.records.get(key).choices:
                piece.chosen = plan(piece.definitions, self.hardware, forced)
        return self.pieces[key]

    def each(self, parts: Iterable[Partition]) -> list[tuple[_Piece, dict[str, Named]]]:
        """Every region in every bucket, with the weights and state among its buffers."""
        return [
            (self.piece(region, part, bucket), _owners(region, part))
            for part in parts
            for bucket in buckets(part.function.dims)
            for region in part.regions
        ]

    def fixed(self, owners: Mapping[str, Named]) -> dict[str, Layout]:
        return {name: self.layouts[x] for name, x in owners.items() if x in self.layouts}

    def lay_out(self, parts: Iterable[Partition]) -> None:
        """All buckets share one copy of a weight or a state, so the first to ask has its way."""
        for piece, owners in self.each(parts):
            for name in owners.keys() & piece.first_wishes.keys():
                self.layouts.setdefault(owners[name], piece.first_wishes[name])

    def entry(self, part: Partition) -> Entry:
        assemblies = []
        for bucket in buckets(part.function.dims):
            launches = []
            for number, region in enumerate(part.regions):
                piece = self.piece(region, part, bucket)
                for kernel, names in piece.kernels(piece.chosen, self.fixed(_owners(region, part))):
                    values = tuple(region.boundary.get(name, (number, name)) for name in names)
                    launches.append(Launch(kernel, values, region))
            assemblies.append(assemble(part, launches, bucket))
        outputs = {name: (x.shape, x.dtype) for name, x in part.function.outputs.items()}
        return Entry(part.function.dims, outputs, tuple(assemblies))

    def buffer(self, node: Node) -> Buffer:
        layout = self.layouts.get(Named(node.op, node.name), Layout.ordered(range(len(node.shape))))
        return Buffer(node.name, node.shape, node.dtype, Role(node.op.name.lower()), layout)

    def time_rival_plans(self, parts: Iterable[Partition], deadline: float) -> None:
        """Time the plans that the estimate could hardly tell from the chosen one."""
        everything = self.each(parts)
        owners, records = dict(everything), self.tuning.records
        for piece, _ in Counter(piece for piece, _ in everything).most_common():
            for name, action in piece.chosen.rivals:
                record, trial = records.get(piece.key), f"{action} {name}"
                if time.monotonic() >= deadline or trial in record.trials or record.settled:
                    continue
                choices = {**record.choices, name: action}
                rival = plan(piece.definitions, self.hardware, choices)
                old, new = (
                    {x for x, _ in piece.kernels(p, self.fixed(owners[piece]))}
                    for p in (piece.chosen, rival)
                )
                before, after = self.time_kernels(old - new, new - old)
                if after < before * PLAN_MARGIN:  # it has to win twice
                    before, after = self.time_kernels(old - new, new - old)
                if after < before * PLAN_MARGIN < math.inf:
                    piece.chosen, record = rival, replace(record, choices=choices)
                trials = {
                    **record.trials,
                    trial: Trial(choices, after if after < math.inf else None, time.time()),
                }
                records.put(piece.key, replace(record, trials=trials))

    def time_kernels(self, *sides: set[Kernel]) -> list[float]:
        kernels = [kernel for side in sides for kernel in side]
        cycles = sum(Workload(kernel, self.hardware).serial for kernel in kernels)
        if cycles < WORTH_SEARCHING or any(x.is_recurrence for x in kernels):
            return [math.inf] * len(sides)
        schedules = [winner(x, self.hardware, self.tuning.records.get(x.record)) for x in kernels]
        seconds = dict(zip(kernels, self.tuning.bench.measure(schedules), strict=True))
        self.tuning.report(len(kernels))
        return [sum(seconds[x] + LAUNCH * SECONDS_PER_CYCLE for x in side) for side in sides]


def _owners(region: Region, part: Partition) -> dict[str, Named]:
    nodes: dict[str, Node] = {name: part.states.get(x, x) for name, x in region.boundary.items()}
    return {name: Named(x.op, x.name) for name, x in nodes.items() if x.op in (Op.WEIGHT, Op.STATE)}


def _shares(entries: Iterable[Entry], hardware: Hardware) -> dict[Kernel, float]:
    """Each kernel's share of the time, with every bucket of every entry counting the same."""
    shares: dict[Kernel, float] = {}
    for assembly in (assembly for entry in entries for assembly in entry.assemblies):
        calls = Counter(launch.kernel for wave in assembly.waves for launch in wave)
        cycles = {kernel: Workload(kernel, hardware).serial for kernel in calls}
        total = sum(calls[kernel] * cycles[kernel] for kernel in calls)
        for kernel in calls:
            if cycles[kernel] >= WORTH_SEARCHING and not kernel.is_recurrence:
                shares[kernel] = shares.get(kernel, 0) + calls[kernel] * cycles[kernel] / total
    return shares
