"""Gathers a report: finds each kernel's lines and schedule, times it, and holds it to the roofline.

Kernels run in the search's own process, on made-up arguments, so the program itself is untouched.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from snell.backends.builder import Builder
from snell.backends.registry import REFERENCE
from snell.compiler.buckets import typical_dims
from snell.compiler.graph.fold import fold
from snell.compiler.graph.heuristics import CUTS, REGION_CUTS
from snell.compiler.graph.pieces import cut
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import Axis
from snell.compiler.link.executable import Assembly, Call, Entry, Named
from snell.compiler.search.candidates import propose
from snell.errors import DeviceError
from snell.explain import structure
from snell.explain.derivation import derivation
from snell.explain.findings import KernelReport, Line, Machine, Phase, Search
from snell.explain.history import Clock
from snell.explain.lines import lines
from snell.explain.precision import left_in_f32
from snell.explain.report import Report
from snell.explain.units import counted
from snell.ir.dtypes import Array
from snell.ir.graph import Function, Op
from snell.ir.rivals import choosers, resolved
from snell.runtime.calls import assembly_for
from snell.runtime.engine import CompiledEngine
from snell.runtime.loops import without_swaps
from snell.runtime.program import LoadedProgram
from snell.runtime.signature import Signature
from snell.schedulers.schedule import Schedule
from snell.tuning.bench import Bench, is_cold
from snell.tuning.demand import Demand, demand
from snell.tuning.fixtures import Scene
from snell.tuning.roofline import Roofline

PROBES = 3  # more, while a kernel beats the roofline: the machine may have been busy before
RETUNED = (
    "A search has found other winners since this program was compiled. The report describes"
    " those, which the next compilation will use."
)
STALE = (
    "The tuning records of {} and {} are stale: some of their choices no longer apply."
    " To replace them, tune again, after `snell cache reopen` if they were imported."
)


@dataclass(frozen=True)
class Case:
    """A call to explain. Its `arguments` are any of the entry's dims and inputs."""

    name: str
    entry: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    summary: str = ""


@dataclass(frozen=True)
class _Timed:
    """A kernel in one case."""

    calls: list[Call]
    demand: Demand
    seconds: float | None  # of one call
    runs: int  # its calls, each counted for every trip of the loops that it is in

    @property
    def total(self) -> float:
        return (self.seconds or 0) * self.runs


@dataclass(frozen=True)
class _Run:
    case: Case
    values: Sequence[int]  # of the entry's dims
    assembly: Assembly
    kernels: Mapping[Kernel, _Timed]


def require_kernels(device: str) -> None:
    if device == REFERENCE:
        raise DeviceError(
            "the reference device interprets the graph, so it has no kernels to explain;"
            " use the cpu device"
        )


def explain(
    program: LoadedProgram,
    functions: Mapping[str, Function],
    builder: Builder[Any],
    cases: Sequence[Case],
    title: str,
) -> Report:
    engine = cast(CompiledEngine, program._engine)
    _require_support(program.device, builder, engine.executable.kernels)
    arguments = [_bind(program._signatures[case.entry], case.arguments) for case in cases]
    executable = engine.executable
    binaries, cold = builder.kernels(executable.kernels), is_cold(functions)
    with Bench(builder, cold) as bench:
        runs = [
            _run(case, executable.entries[case.entry], *bound, binaries, bench, engine.swaps)
            for case, bound in zip(cases, arguments, strict=True)
        ]
        roofs = _roofline([x for run in runs for x in run.kernels.values()], bench)
    survey, hardware = _Survey(engine, builder, functions, roofs, cold), builder.hardware
    machine = Machine(
        hardware.name,
        hardware.threads,
        hardware.lanes,
        roofs.peak,
        roofs.bandwidths,
        builder.core,
        roofs.issue,
    )
    phases, search = tuple(map(survey.phase, runs)), survey.search()
    notes = []
    if not builder.is_current(engine):
        notes.append(RETUNED)
    notes += builder.caveats
    if wide := left_in_f32(functions[entry] for entry in dict.fromkeys(x.entry for x in cases)):
        notes.append(wide)
    stale = {x.key for phase in phases for x in phase.kernels if x.stale}
    if stale or search.stale_plans:
        counts = counted(len(stale), "kernel"), counted(search.stale_plans, "plan")
        notes.append(STALE.format(*counts))
    return Report(title, machine, phases, search, tuple(notes))


def _require_support(device: str, builder: Builder[Any], kernels: Sequence[Kernel]) -> None:
    """A back end from another package may lack what a report is made from."""
    if not builder.can_time:
        problem = "can't time its kernels"
    elif kernels and not isinstance(builder.schedule(kernels[0]), Schedule):
        problem = "has schedules of its own"
    else:
        return
    raise DeviceError(
        f"the device {device} {problem}, so there is no report; SNELL_DEBUG=3 prints the kernels"
    )


def passes(schedule: Schedule[Any]) -> Counter[Axis]:
    """How many times a kernel walks each axis that it reduces."""
    return Counter(axis for stage in schedule.stages for axis in stage.walked)


def _bind(
    signature: Signature, arguments: Mapping[str, Any]
) -> tuple[dict[str, Array], tuple[int, ...]]:
    """As for a call, but any input may be missing, and a dim that nothing sets is typical."""
    given = tuple(node for name, node in signature.inputs.items() if name in arguments)
    shown = {dim for node in given for size in node.shape for dim in size.leaves}
    usual = {x.name: size for x, size in typical_dims(signature.function).items() if x not in shown}
    return Signature(replace(signature.function, nodes=given)).bind({**usual, **arguments})


def _run(
    case: Case,
    entry: Entry,
    inputs: Mapping[str, Array],
    values: Sequence[int],
    binaries: Mapping[Kernel, object],
    bench: Bench,
    swaps: bool,
) -> _Run:
    assembly = assembly_for(entry, values)
    assembly = without_swaps(assembly) if swaps else assembly
    dims = dict(zip(assembly.dims, values, strict=True))
    calls = defaultdict(list)
    for call in assembly.calls:
        calls[call.kernel].append(call)
    sizes = dict(zip(entry.dims, values, strict=True))
    timed, runs = {}, assembly.runs(lambda count: count.evaluate(sizes))
    for kernel, own in calls.items():
        scene = Scene({x: dims[x] for x in kernel.dims}, _steering(own[0], assembly, inputs))
        seconds = bench.time(kernel, binaries[kernel], scene)
        work = demand(kernel, bench.builder.hardware, scene)
        timed[kernel] = _Timed(own, work, seconds if seconds < math.inf else None, runs[kernel])
    return _Run(case, values, assembly, timed)


def _steering(call: Call, assembly: Assembly, inputs: Mapping[str, Array]) -> dict[Buffer, Array]:
    """Only integers change a kernel's work: they are indices, and the positions behind masks."""
    given = {}
    for buffer, slot in zip(call.kernel.buffers, call.slots, strict=True):
        match assembly.slots[slot]:
            case Named(Op.INPUT, name) if name in inputs and buffer.dtype.is_integer:
                given[buffer] = inputs[name]
    return given


def _roofline(kernels: Sequence[_Timed], bench: Bench) -> Roofline:
    roofs = bench.roofline()
    for _ in range(PROBES):
        bounds = ((roofs.bound(x.demand, bench.cold).seconds, x.seconds) for x in kernels)
        if not any(seconds and bound > seconds for bound, seconds in bounds):
            break
        roofs = bench.roofline(again=True)
    return roofs


class _Survey:
    def __init__(
        self,
        engine: CompiledEngine,
        builder: Builder[Any],
        functions: Mapping[str, Function],
        roofs: Roofline,
        cold: bool,
    ) -> None:
        self.engine, self.builder, self.plans = engine, builder, engine.executable.plans
        self.functions, self.roofs, self.cold = functions, roofs, cold
        # From the live graph, since a cached program may have been compiled from other lines.
        rivals = engine.executable.rivals
        cuts = rivals.get(REGION_CUTS, CUTS[0])
        self.regions = {
            name: cut(resolved(fold(x).function, rivals), cuts=cuts).regions
            for name, x in functions.items()
        }
        choices = (x for function in functions.values() for x in choosers(function))
        self.forms = {x.origin: rivals[x.name] for x in choices if rivals[x.name] != x.attrs[1]}
        keys = [*(kernel.record for kernel in engine.executable.kernels), *self.plans]
        self.records = {key: self.builder.records.get(key) for key in keys}
        self.clock = Clock(self.records.values())

    def search(self) -> Search:
        clock = self.clock
        plans = (x for key in self.plans for x in clock.attempts(self.records[key]))
        rivals = tuple(sorted(plans, key=lambda x: x.at))
        # A warm start doesn't plan again, so the executable says which records didn't fit.
        unfit = self.engine.executable.substitutes
        stale = sum(self.builder.records.own(key) is not None for key in unfit)
        return Search(clock.seconds, clock.candidates, tuple(clock.resumed), rivals, stale)

    def phase(self, run: _Run) -> Phase:
        case, assembly, regions = run.case, run.assembly, self.regions[run.case.entry]
        sizes = dict(zip(self.functions[case.entry].dims, run.values, strict=True))
        total = sum(x.total for x in run.kernels.values())
        reports: dict[Kernel, KernelReport] = {}
        for kernel, timed in sorted(run.kernels.items(), key=lambda x: -x[1].total):
            places = ((x.region, n) for x in timed.calls if x.region is not None for n in x.nodes)
            nodes = {regions[region].nodes[n] for region, n in places}
            report = self.kernel(f"K{len(reports) + 1}", timed, lines(nodes, sizes), total)
            forms = {self.forms[x.origin] for x in nodes if x.origin in self.forms}
            reports[kernel] = replace(report, rules=(*sorted(forms), *report.rules))
        named = {dim.name: size for dim, size in sizes.items()}
        fusion = structure.regions(regions, assembly, reports, sizes)
        return Phase(
            case.name,
            case.entry,
            named,
            case.summary or ", ".join(f"{name} = {size}" for name, size in named.items()),
            total,
            sum(x.bound * x.calls for x in reports.values() if x.seconds),
            tuple(reports.values()),
            fusion,
            structure.arena(assembly, reports, dict(zip(assembly.dims, run.values, strict=True))),
            self.engine.launches(assembly),
            derivation(list(reports.values()), fusion, self.forms.values()),
        )

    def kernel(
        self, name: str, timed: _Timed, origins: tuple[Line, ...], total: float
    ) -> KernelReport:
        kernel, work = timed.calls[0].kernel, timed.demand
        schedule, bound = self.builder.schedule(kernel), self.roofs.bound(work, self.cold)
        return KernelReport(
            name=name,
            key=kernel.key[:8],
            calls=timed.runs,
            lines=origins,
            buffers=tuple(map(str, kernel.buffers)),
            rules=tuple(sorted({rule for call in timed.calls for rule in call.rules})),
            tuned=schedule.steps != propose(kernel, self.builder.scheduler).schedule.steps,
            steps=tuple(map(str, schedule.steps)),
            loops=str(schedule),
            axes={axis.name: size for axis, size in work.sizes.items()},
            passes={axis.name: count for axis, count in passes(schedule).items()},
            seconds=timed.seconds,
            share=timed.total / total if total else 0,
            instructions=work.instructions,
            nbytes=work.nbytes,
            bound=bound.seconds,
            roof=bound.roof,
            roofline_share=bound.seconds / timed.seconds if timed.seconds else None,
            trials=self.clock.attempts(self.records[kernel.record]),
            source=self.builder.source(schedule),
            library=getattr(schedule, "library", None) or None,
            stale=self.builder.records.is_stale(kernel.record),
        )
