"""The driver: fold, cut into regions, lower, rewrite, plan, lay out, assemble and search."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial

from snell.compiler.algebra import forms
from snell.compiler.graph.fold import fold
from snell.compiler.graph.regions import Partition, Region, partition
from snell.compiler.kernel import terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer, Layout, Role
from snell.compiler.kernel.lower import lower
from snell.compiler.kernel.terms import digest
from snell.compiler.link.assemble import Launch, Named, assemble
from snell.compiler.link.executable import Entry, Executable, Preparation
from snell.compiler.plan.fusion import Plan, plan
from snell.compiler.search.rounds import Subject, Tuning, search, winner
from snell.ir.graph import Function, Node, Op
from snell.ir.symbolic import Var
from snell.schedulers.cpu.layouts import Layouts, arrange, joined, undividing
from snell.schedulers.cpu.recipe import Candidate
from snell.schedulers.hardware import Hardware
from snell.schedulers.workload import typical, workload

BUCKETS = ((1, 16), (1,), ())  # where a dim's range is cut, from the finest way to the coarsest
MOST_BUCKETS = 9
WORTH_SEARCHING = 20_000  # cycles in a kernel
PLAN_SHARE = 0.2  # of the budget
PLAN_MARGIN = 0.9
_Given = tuple[tuple[str, Layout], ...]


def compile_functions(
    functions: Mapping[str, Function], hardware: Hardware, tuning: Tuning
) -> Executable:
    compiler = _Compiler(hardware, tuning)
    folded = {name: fold(function) for name, function in functions.items()}
    parts = {name: partition(function) for name, (function, _) in folded.items()}
    compiler.lay_out(parts.values())
    start = time.monotonic()
    if tuning.budget:
        compiler.search_plans(parts.values(), start + tuning.budget * PLAN_SHARE)
    entries = {name: compiler.entry(part) for name, part in parts.items()}
    shares = _shares(entries.values(), hardware)
    if tuning.budget:
        subjects = [Subject.of(x, hardware, share, tuning) for x, share in shares.items()]
        search(subjects, start + tuning.budget)
    folds = {tuple(x.outputs.values()): x for _, found in folded.values() for x in found}.values()
    distinct = {x.key: x.function for x in folds}
    loaders = {key: compiler.entry(partition(function)) for key, function in distinct.items()}
    stored = (x for f, _ in folded.values() for x in f.nodes if x.op in (Op.WEIGHT, Op.STATE))
    return Executable(
        entries,
        tuple(Preparation(loaders[x.key], x.inputs, x.outputs) for x in folds),
        {Named(node.op, node.name): compiler.buffer(node) for node in stored},
        {key: tuning.records.get(key).choices for key in compiler.pieces},
        tuple(shares),
    )


def buckets(dims: tuple[Var, ...]) -> list[tuple[Var, ...]]:
    """Each combination of the dims' sub-ranges, from the largest sizes down."""
    for cuts in BUCKETS:
        ranges = []
        for number, dim in enumerate(dims):
            ends = [dim.lo - 1, *(cut for cut in cuts if dim.lo <= cut < dim.hi), dim.hi]
            spans = [*itertools.pairwise(ends)][::-1]
            ranges.append([Var(f"d{number}", lo + 1, hi) for lo, hi in spans])
        if math.prod(map(len, ranges)) <= MOST_BUCKETS:
            break
    return list(itertools.product(*ranges))


class _Piece:
    """A distinct region in one bucket."""

    def __init__(
        self, region: Region, dims: Mapping[Var, Var], hardware: Hardware, key: str
    ) -> None:
        self.hardware, self.key = hardware, key
        self.elements = math.prod(map(typical, dims.values()))  # so that all buckets count alike
        self.forms = forms.forms(lower(region, {dim: x.expr for dim, x in dims.items()}))
        self.first = self.chosen = plan(self.forms, hardware)
        self.arranged = cache(lambda kernels, *given: arrange(kernels, dict(given), hardware))
        self.finished = cache(self._finished)
        reads = (x for kernel in self.first.kernels for x in terms.loads(kernel.stores))
        self.reshaped = {x.buffer.name: x for x in reads if undividing(x)}

    def _finished(
        self, kernels: tuple[Kernel, ...], given: _Given, fixed: _Given
    ) -> list[tuple[Kernel, list[str]]]:
        """Kernels with their layouts, and the names of the buffers that they take."""
        arranged, wishes = self.arranged(kernels, *given)
        own = (b.name for x in kernels for b in x.writes if b.role is not Role.STATE)
        layouts = {name: wishes[name] for name in own if name in wishes} | dict(fixed)
        return [joined(x.laid_out(layouts), self.hardware).canonical() for x in arranged]


@dataclass(frozen=True)
class _Use:
    """A piece, at one place in a function."""

    piece: _Piece
    region: Region
    given: _Given  # the layouts that its neighbours had settled,
    shared: Layouts  # and those of all the values that it has in common with them
    owners: dict[str, Named]  # the weights and state among its buffers


class _Compiler:
    def __init__(self, hardware: Hardware, tuning: Tuning) -> None:
        self.hardware, self.tuning = hardware, tuning
        self.pieces: dict[str, _Piece] = {}
        self.layouts: dict[Named, Layout] = {}
        self.schedule = cache(lambda x: winner(x, hardware, tuning.records.get(x.record)))

    def piece(self, region: Region, part: Partition, bucket: tuple[Var, ...]) -> _Piece:
        dims = {a: b for a, b in zip(part.function.dims, bucket, strict=True) if a in region.dims}
        key = digest(f"plan {region.key} {[(a.key, b.key) for a, b in dims.items()]}")
        if key not in self.pieces:
            self.pieces[key] = _Piece(region, dims, self.hardware, key)
            self.replan(self.pieces[key])
        return self.pieces[key]

    def replan(self, piece: _Piece) -> None:
        if wishes := self.tuning.records.get(piece.key).choices:
            piece.chosen = plan(piece.forms, self.hardware, wishes)

    def uses(self, part: Partition, bucket: tuple[Var, ...]) -> Iterator[_Use]:
        """A value lies as its region's first plan writes it, if that suits one that reshapes it."""
        pairs = [(region, self.piece(region, part, bucket)) for region in part.regions]
        reshaped = {r.boundary.get(name): x for r, p in pairs for name, x in p.reshaped.items()}
        layouts = {x: Layout.plain(x.shape) for x in part.function.results}
        for region, piece in pairs:
            nodes = {n: x for n, x in region.boundary.items() if region.roles[x] is Role.SHARED}
            given = tuple((name, layouts[x]) for name, x in nodes.items() if x in layouts)
            _, wishes = piece.arranged(piece.first.kernels, *given)
            for name, x in nodes.items():
                wish = wishes.get(name, Layout.plain(x.shape))
                layouts.setdefault(x, (x in reshaped and undividing(reshaped[x], wish)) or wish)
            shared = {name: layouts[x] for name, x in nodes.items()}
            yield _Use(piece, region, given, shared, _owners(region, part))

    def each(self, parts: Iterable[Partition]) -> list[_Use]:
        cases = ((part, bucket) for part in parts for bucket in buckets(part.function.dims))
        return [use for case in cases for use in self.uses(*case)]

    def kernels(self, use: _Use, plan: Plan) -> list[tuple[Kernel, list[str]]]:
        stored = ((name, self.layouts[x]) for name, x in use.owners.items() if x in self.layouts)
        return use.piece.finished(plan.kernels, use.given, (*use.shared.items(), *stored))

    def lay_out(self, parts: Collection[Partition]) -> None:
        """All buckets share one copy of a weight or a state, so the first to ask has its way."""
        for use in self.each(parts):
            _, wishes = use.piece.arranged(use.piece.first.kernels, *use.given)
            for name in use.owners.keys() & wishes.keys():
                self.layouts.setdefault(use.owners[name], wishes[name])
        for node in (x for part in parts for x in part.function.sources(Op.WEIGHT) if x.shape):
            layout = self.buffer(node).layout  # a field that no instruction packed still is
            if node.dtype.is_field and not (layout.packed or self.hardware.scheduler):
                self.layouts[Named(node.op, node.name)] = layout.packing(node.dtype.bits)

    def entry(self, part: Partition) -> Entry:
        assemblies = []
        for bucket in buckets(part.function.dims):
            launches = []
            for number, use in enumerate(self.uses(part, bucket)):
                for kernel, names in self.kernels(use, use.piece.chosen):
                    values = tuple(use.region.boundary.get(name, (number, name)) for name in names)
                    launches.append(Launch(kernel, values, use.region))
            assemblies.append(assemble(part, launches, bucket))
        outputs = {name: (x.shape, x.dtype) for name, x in part.function.outputs.items()}
        return Entry(part.function.dims, outputs, tuple(assemblies))

    def buffer(self, node: Node) -> Buffer:
        layout = self.layouts.get(Named(node.op, node.name), Layout.plain(node.shape))
        return Buffer(node.name, node.shape, node.dtype, Role(node.op.name.lower()), layout)

    def candidate(self, use: _Use, wishes: Mapping[str, str]) -> Candidate:
        """One of a region's plans, with the best known schedule for each kernel."""
        found = plan(use.piece.forms, self.hardware, wishes)
        schedules = tuple(map(self.schedule, (x for x, _ in self.kernels(use, found))))
        return Candidate(schedules, found.choices, found.space)

    def search_plans(self, parts: Iterable[Partition], deadline: float) -> None:
        everything, subjects = self.each(parts), []
        calls = Counter(use.piece for use in everything)
        for piece, use in {x.piece: x for x in everything}.items():
            kernels = piece.chosen.kernels
            cycles = sum(workload(x, self.hardware).serial for x in kernels)
            recurs = any(x.is_recurrence for x in kernels)
            if piece.chosen.space and cycles >= WORTH_SEARCHING and not recurs:
                build = partial(self.candidate, use)
                share = calls[piece] * cycles / piece.elements
                subjects.append(Subject(piece.key, build, share, self.tuning, PLAN_MARGIN))
        search(subjects, deadline)
        for piece in calls:
            self.replan(piece)


def _owners(region: Region, part: Partition) -> dict[str, Named]:
    nodes: dict[str, Node] = {name: part.states.get(x, x) for name, x in region.boundary.items()}
    return {name: Named(x.op, x.name) for name, x in nodes.items() if x.op in (Op.WEIGHT, Op.STATE)}


def _shares(entries: Iterable[Entry], hardware: Hardware) -> dict[Kernel, float]:
    """Each kernel's share of the time, with every bucket of every entry counting the same."""
    shares: dict[Kernel, float] = {}
    for assembly in (assembly for entry in entries for assembly in entry.assemblies):
        calls = Counter(launch.kernel for wave in assembly.waves for launch in wave)
        cycles = {kernel: workload(kernel, hardware).serial for kernel in calls}
        total = sum(calls[kernel] * cycles[kernel] for kernel in calls)
        for kernel in calls:
            if cycles[kernel] >= WORTH_SEARCHING and not kernel.is_recurrence:
                shares[kernel] = shares.get(kernel, 0) + calls[kernel] * cycles[kernel] / total
    return shares
