"""The driver. It takes functions through each stage, and gives an executable."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from snell.compiler.buckets import buckets
from snell.compiler.decisions import Choices
from snell.compiler.graph.fold import Fold, fold
from snell.compiler.graph.heuristics import CUTS, REGION_CUTS
from snell.compiler.graph.pieces import Pieces, cut, trips
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.link.assemble import assemble
from snell.compiler.link.executable import Entry, Executable, Named, Preparation
from snell.compiler.link.launches import Launch, sharing_summaries
from snell.compiler.link.setup import Setup
from snell.compiler.plan.program import ProgramPlan, RegionPlans, Site
from snell.compiler.scheduler import Scheduler
from snell.compiler.search.heuristics import is_worth_searching
from snell.compiler.search.records import Records
from snell.compiler.search.rivals import Cycles, choose, cycles_of
from snell.ir.digest import digest
from snell.ir.graph import Function, Op
from snell.ir.rivals import Decision, decisions, resolved

Functions = Mapping[str, Function]


def compile_functions(
    functions: Functions, scheduler: Scheduler[Any], records: Records
) -> Executable:
    return Compilation(functions, scheduler, records).executable()


class Compilation:
    """Functions, cut into regions and planned. It follows the records, and a search that changes
    those can have it linked again."""

    def __init__(
        self,
        functions: Functions,
        scheduler: Scheduler[Any],
        records: Records,
        forced: Choices = {},
        known: dict[str, RegionPlans] | None = None,
    ) -> None:
        """`forced` has labels to take, whatever the records and the estimate say. `known` has
        regions that were planned before, and gets the new ones."""
        self.scheduler, self.records = scheduler, records
        self.known = {} if known is None else known
        self.folded = {name: fold(function) for name, function in functions.items()}
        nodes = [node for x in self.folded.values() for node in x.function.nodes]
        self.resident = [node for node in nodes if node.op in (Op.WEIGHT, Op.STATE)]
        self.decisions = decisions(functions.values())  # which only whole programs can settle
        self.labels = choose(self.decisions, self._estimate, records, forced)
        self.pieces = self._cut(self.labels)
        regions = sorted({region.key for x in self.pieces.values() for region in x.regions})
        if any(len(parts.regions) > 1 for x in self.pieces.values() for parts in x.parts):
            self._follow_cuts(Decision(REGION_CUTS, CUTS, digest(f"cuts {regions}")), forced)
        self.program = self._plan(self.pieces)
        folds = [each for x in self.folded.values() for each in x.folds]
        self.preparations = _prepare(self.program, folds)

    def _cut(self, labels: Choices) -> dict[str, Pieces]:
        taken, cuts = [node.name for node in self.resident], labels.get(REGION_CUTS, CUTS[0])
        return {
            name: cut(resolved(x.function, labels), f"{name} {taken}", cuts)
            for name, x in self.folded.items()
        }

    def _follow_cuts(self, decision: Decision, forced: Choices) -> None:
        self.decisions.append(decision)
        label = {**self.records.get(decision.key).choices, **forced}.get(decision.name)
        if label in decision.labels[1:]:
            self.labels = {**self.labels, decision.name: label}
            self.pieces = self._cut(self.labels)

    def _plan(self, pieces: Mapping[str, Pieces]) -> ProgramPlan:
        parts = [x for own in pieces.values() for x in own.parts]
        return ProgramPlan(parts, self.scheduler, self.records, self.known)

    def _estimate(self, labels: Choices) -> Cycles:
        program = self._plan(pieces := self._cut(labels))
        return cycles_of((_link(program, x, Setup()) for x in pieces.values()), self.scheduler)

    def executable(self) -> Executable:
        program, setup = self.program, Setup()
        entries = {name: _link(program, x, setup) for name, x in self.pieces.items()}
        keys = [*program.region_plans, *(x.key for x in self.decisions)]
        unfit = [x for x in program.region_plans.values() if not x.follows_record]
        buffers = {Named(x.op, x.name): program.buffer(x) for x in self.resident}
        return Executable(
            entries,
            self.preparations,
            setup.entry(),
            buffers=buffers | setup.buffers,
            plans={key: self.records.get(key).choices for key in keys},
            substitutes={x.key: x.chosen.choices for x in unfit},
            tunable=tuple(shares(entries.values(), self.scheduler)),
            rivals=self.labels,
        )

    def open_regions(self) -> list[tuple[Site, float]]:
        """Each distinct region whose plans are worth timing, and a measure of its time."""
        repeats = {
            id(region): trips(x.loops, place)
            for x in self.pieces.values()
            for place, parts in enumerate(x.parts)
            for region in parts.regions
        }
        sites, calls, found = self.program.all_sites(), Counter[RegionPlans](), []
        for site in sites:
            calls[site.plans] += repeats[id(site.region)]
        for plans, site in {x.plans: x for x in sites}.items():
            kernels = [x for x in plans.chosen.kernels if not x.is_setup]
            cycles = sum(self.scheduler.workload(x).serial for x in kernels)
            if plans.chosen.space and is_worth_searching(kernels, cycles):
                # Over its elements, so that all buckets count alike.
                found.append((site, calls[plans] * cycles / plans.elements))
        return found


def _link(program: ProgramPlan, pieces: Pieces, setup: Setup) -> Entry:
    dims, assemblies = pieces.whole.dims, []
    for bucket in buckets(pieces.whole):
        launches = [_launches(program, program.sites(x, bucket)) for x in pieces.parts]
        assemblies.append(assemble(pieces, list(map(setup.take_from, launches)), bucket))
    outputs = {name: (x.shape, x.dtype) for name, x in pieces.whole.outputs.items()}
    return Entry(dims, outputs, tuple(assemblies))


def _launches(program: ProgramPlan, sites: Iterable[Site]) -> list[Launch]:
    launches = []
    for site in sites:
        for kernel, names in program.kernels(site, site.plans.chosen):
            # What isn't on a region's boundary is its own.
            values = tuple(site.region.boundary.get(x, (id(site.region), x)) for x in names)
            launches.append(Launch(kernel, values, site.region))
    return sharing_summaries(launches)


def _prepare(program: ProgramPlan, folds: Iterable[Fold]) -> tuple[Preparation, ...]:
    """Entry points may fold the same weights, and layers fold theirs by the same function."""
    distinct = {tuple(x.outputs.values()): x for x in folds}.values()
    functions = {x.key: x.function for x in distinct}
    entries = {key: _link(program, cut(x), Setup()) for key, x in functions.items()}
    return tuple(Preparation(entries[x.key], x.inputs, x.outputs) for x in distinct)


def shares(entries: Iterable[Entry], scheduler: Scheduler[Any]) -> dict[Kernel, float]:
    """Each tunable kernel's share of the time. Every bucket of every entry counts the same."""
    found: dict[Kernel, float] = {}
    for entry in entries:
        for assembly in entry.assemblies:
            calls = assembly.runs()
            cycles = {kernel: scheduler.workload(kernel).serial for kernel in calls}
            total = sum(calls[kernel] * cycles[kernel] for kernel in calls)
            for kernel in calls:
                if is_worth_searching([kernel], cycles[kernel]):
                    found[kernel] = found.get(kernel, 0) + calls[kernel] * cycles[kernel] / total
    return found
