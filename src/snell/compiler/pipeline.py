"""The driver. It takes functions through each stage, and gives an executable."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import Any

from snell.compiler.buckets import buckets
from snell.compiler.decisions import Choices
from snell.compiler.graph.fold import Fold, fold
from snell.compiler.graph.pieces import Pieces, cut, trips
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.link.assemble import assemble
from snell.compiler.link.executable import Entry, Executable, Named, Preparation
from snell.compiler.link.launches import Launch, sharing_summaries
from snell.compiler.link.setup import Setup
from snell.compiler.plan.planner import plan
from snell.compiler.plan.program import ProgramPlan, RegionPlans, Site
from snell.compiler.scheduler import Scheduler
from snell.compiler.search import heuristics
from snell.compiler.search.candidates import Candidate, propose, recorded_or_first
from snell.compiler.search.rivals import Cycles, choose, cycles_of
from snell.compiler.search.rounds import Subject, Tuning, search
from snell.ir.graph import Function, Op
from snell.ir.rivals import decisions, resolved


def compile_functions(
    functions: Mapping[str, Function], scheduler: Scheduler[Any], tuning: Tuning
) -> Executable:
    folded = {name: fold(function) for name, function in functions.items()}
    nodes = [node for x in folded.values() for node in x.function.nodes]
    resident = [node for node in nodes if node.op in (Op.WEIGHT, Op.STATE)]
    taken = [node.name for node in resident]
    region_plans: dict[str, RegionPlans] = {}  # which rivals share

    def planned(rivals: Choices) -> tuple[dict[str, Pieces], ProgramPlan]:
        pieces = {
            name: cut(resolved(x.function, rivals), f"{name} {taken}") for name, x in folded.items()
        }
        parts = [x for own in pieces.values() for x in own.parts]
        return pieces, ProgramPlan(parts, scheduler, tuning.records, region_plans)

    def estimate(rivals: Choices) -> Cycles:
        pieces, program = planned(rivals)
        return cycles_of((_link(program, x, Setup()) for x in pieces.values()), scheduler)

    open_choices = decisions(functions.values())
    rivals = choose(open_choices, estimate, tuning)
    pieces, program = planned(rivals)

    start = time.monotonic()
    if tuning.budget:
        subjects = _plan_subjects(program, pieces.values(), tuning)
        search(subjects, start + tuning.budget * heuristics.PLAN_SHARE)
        program.follow_records()
    setup = Setup()
    entries = {name: _link(program, x, setup) for name, x in pieces.items()}
    shares = _shares(entries.values(), scheduler)
    if tuning.budget:
        subjects = [
            Subject.of(kernel, scheduler, share, tuning) for kernel, share in shares.items()
        ]
        search(subjects, start + tuning.budget)

    preparations = _prepare(program, [each for x in folded.values() for each in x.folds])
    keys = [*program.region_plans, *(x.key for x in open_choices)]
    unfit = [x for x in program.region_plans.values() if not x.follows_record]
    return Executable(
        entries,
        preparations,
        setup.entry(),
        buffers={Named(x.op, x.name): program.buffer(x) for x in resident} | setup.buffers,
        plans={key: tuning.records.get(key).choices for key in keys},
        substitutes={x.key: x.chosen.choices for x in unfit},
        tunable=tuple(shares),
        rivals=rivals,
    )


def _link(program: ProgramPlan, pieces: Pieces, setup: Setup) -> Entry:
    dims, assemblies = pieces.whole.dims, []
    for bucket in buckets(dims):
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


def _plan_subjects(
    program: ProgramPlan, entries: Iterable[Pieces], tuning: Tuning
) -> list[Subject]:
    """One for each distinct region whose plans are worth timing."""
    scheduler = program.scheduler

    @cache
    def best_known(kernel: Kernel) -> Any:
        choices = tuning.records.get(kernel.record).choices
        return recorded_or_first(partial(propose, kernel, scheduler), choices).schedule

    def candidate(site: Site, choices: Choices) -> Candidate[Any]:
        rival = plan(site.plans.forms, scheduler, choices)
        schedules = tuple(best_known(x) for x, _ in program.kernels(site, rival) if not x.is_setup)
        return Candidate(schedules, rival.choices, rival.space)

    sites, subjects = program.all_sites(), []
    repeats = {
        id(region): trips(x.loops, place)
        for x in entries
        for place, parts in enumerate(x.parts)
        for region in parts.regions
    }
    calls = Counter[RegionPlans]()
    for site in sites:
        calls[site.plans] += repeats[id(site.region)]
    for plans, site in {x.plans: x for x in sites}.items():
        kernels = [x for x in plans.chosen.kernels if not x.is_setup]
        cycles = sum(scheduler.workload(x).serial for x in kernels)
        if plans.chosen.space and heuristics.is_worth_searching(kernels, cycles):
            share = calls[plans] * cycles / plans.elements  # so that all buckets count alike
            build = partial(candidate, site)
            subjects.append(
                Subject(plans.key, build, scheduler, share, tuning, heuristics.PLAN_MARGIN)
            )
    return subjects


def _shares(entries: Iterable[Entry], scheduler: Scheduler[Any]) -> dict[Kernel, float]:
    """Each tunable kernel's share of the time. Every bucket of every entry counts the same."""
    shares: dict[Kernel, float] = {}
    for entry in entries:
        for assembly in entry.assemblies:
            calls = assembly.runs()
            cycles = {kernel: scheduler.workload(kernel).serial for kernel in calls}
            total = sum(calls[kernel] * cycles[kernel] for kernel in calls)
            for kernel in calls:
                if heuristics.is_worth_searching([kernel], cycles[kernel]):
                    shares[kernel] = shares.get(kernel, 0) + calls[kernel] * cycles[kernel] / total
    return shares
