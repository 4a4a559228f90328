"""Spends a budget on a program that already runs: on rival graphs, on plans, and on schedules.

Kernels are timed alone, where their neighbours don't disturb the caches. So at the end the whole
program takes turns with the incumbent, and whatever made it slower is given up. Time is set aside
for that, and all else is cut short at the deadline.
"""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from snell.compiler.estimates import typical
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.link.executable import Assembly, Entry, Executable
from snell.compiler.pipeline import Compilation, shares
from snell.compiler.search.candidates import Candidate
from snell.compiler.search.records import Record
from snell.compiler.search.rivals import cycles_of
from snell.driver import turns
from snell.driver.job import Job
from snell.driver.racing import Races, Version
from snell.errors import ResourceError, SnellError
from snell.runtime import cancellation
from snell.runtime.engine import CompiledEngine
from snell.tuning import heuristics, progress
from snell.tuning.bench import Bench, is_cold
from snell.tuning.experience import Experience
from snell.tuning.plans import PlanSubject
from snell.tuning.rounds import KernelSubject, Tuning, search

GRACE = 0.05  # of the budget, after which the last turns are given up too


def improved(
    job: Job, engine: CompiledEngine, compilation: Compilation | None, budget: float
) -> CompiledEngine:
    """`compilation` is the engine's, unless that came from the cache."""
    builder, deadline = job.builder, time.monotonic() + budget
    experience = Experience(builder.records)
    with Bench(builder, is_cold(job.outlines)) as bench, progress.searching(budget) as report:
        tuning = Tuning(builder.scheduler, builder.records, bench, experience, report)
        try:
            engine = _Search(job, engine, tuning, bench, budget, deadline).run(compilation)
        finally:
            experience.save()
    tunable = engine.executable.tunable
    if imported := sum(builder.records.get(x.record).settled for x in tunable):
        progress.left_alone(imported, len(tunable))
    return engine


class _Search:
    def __init__(
        self,
        job: Job,
        incumbent: CompiledEngine,
        tuning: Tuning,
        bench: Bench,
        budget: float,
        deadline: float,
    ) -> None:
        self.job, self.incumbent, self.tuning, self.bench = job, incumbent, tuning, bench
        self.budget, self.deadline = budget, deadline
        self.planning = incumbent.executable.seconds
        self.kernels: dict[Kernel, KernelSubject] = {}
        self.plans: list[PlanSubject] = []

    def subject(self, kernel: Kernel) -> KernelSubject:
        if kernel not in self.kernels:
            self.kernels[kernel] = KernelSubject(kernel, self.tuning)
        return self.kernels[kernel]

    def run(self, compilation: Compilation | None) -> CompiledEngine:
        executable = self.incumbent.executable
        if not compilation and self.planning < self.budget * heuristics.REPLANNING_SHARE:
            compilation = self.replanned()
        if compilation:
            races = Races(self.job, Version(compilation, self.incumbent), self.tuning, self.limit())
            compilation, self.incumbent = races.run()
            executable = self.search_plans(compilation)
        self.search_schedules(executable)
        if self.began_wrong(self.incumbent.executable) or self.still_wrong(executable):
            engine = self.job.load(self.mended(compilation, executable), self.incumbent)
        else:
            engine = self.confirmed(executable)
        engine.executable = self.concluded(engine.executable)
        return engine

    def replanned(self) -> Compilation:
        return Compilation(self.job.whole(), self.job.builder.scheduler, self.job.builder.records)

    def limit(self, executable: Executable | None = None) -> float:
        """The moment by which the search has to end, if this is to be loaded and confirmed."""
        first = self.incumbent.executable
        loading = self.job.seconds_to_load(executable or first, first, self.budget)
        cycles = cycles_of(first.entries.values(), self.tuning.scheduler).total()
        call = cycles * heuristics.SECONDS_PER_CYCLE * heuristics.USUAL_SLOWNESS
        fewest = 2 * (turns.FEWEST_TURNS + 1) * call
        confirming = min(fewest, self.budget * heuristics.MOST_CONFIRM_SHARE)
        return self.deadline - loading - max(confirming, self.budget * heuristics.CONFIRM_SHARE)

    def search_plans(self, compilation: Compilation) -> Executable:
        self.plans = [
            PlanSubject(compilation.program, site, self.subject, self.tuning, share)
            for site, share in compilation.open_regions()
        ]
        now, self.bench.deadline = time.monotonic(), self.limit()
        seconds = (self.bench.deadline - now) * heuristics.PLAN_SHARE
        # A round may go on for as long again, and planning what it has found takes time too.
        self.bench.deadline = min(now + 2 * seconds, self.bench.deadline - self.planning)
        search(self.plans, now + seconds, self.bench.deadline)
        if all(x.record.choices == x.first_choices for x in self.plans):
            return self.incumbent.executable
        compilation.program.follow_records()
        executable = compilation.executable()
        if self.job.admits(executable) and time.monotonic() < self.limit(executable):
            return executable
        self.revert_plans()
        return self.incumbent.executable

    def revert_plans(self) -> None:
        for subject in self.plans:
            subject.revert()

    def search_schedules(self, executable: Executable) -> None:
        subjects, entries = [], map(self.in_focus, executable.entries.values())
        for kernel, share in shares(entries, self.tuning.scheduler).items():
            subjects.append(self.subject(kernel))
            subjects[-1].share = share
        self.job.builder.kernels(executable.kernels)  # a new plan's, while there is time
        self.bench.deadline = self.limit(executable)
        search(subjects, self.bench.deadline)

    def in_focus(self, entry: Entry) -> Entry:
        def holds(assembly: Assembly) -> bool:
            pairs = zip(entry.dims, assembly.dims, strict=True)
            return all(own.lo <= self.job.focus.get(x.name, own.lo) <= own.hi for x, own in pairs)

        return replace(entry, assemblies=tuple(filter(holds, entry.assemblies)))

    def is_wrong(self, candidate: Candidate[Any]) -> bool:
        return any(x.label in self.bench.wrong for x in candidate.schedules)

    def searched(self, executable: Executable) -> list[KernelSubject]:
        """Only a kernel that has been searched can have been found wrong."""
        kernels = executable.kernels if self.bench.wrong else ()
        return [self.kernels[x] for x in kernels if x in self.kernels]

    def began_wrong(self, executable: Executable) -> bool:
        return any(self.is_wrong(x.first) for x in self.searched(executable))

    def still_wrong(self, executable: Executable) -> set[Kernel]:
        """Its kernels that no schedule has got right."""
        return {x.kernel for x in self.searched(executable) if self.is_wrong(x.best)}

    def mended(self, compilation: Compilation | None, executable: Executable) -> Executable:
        """In place of an incumbent that is wrong, however slow it is or long this takes. A region
        gives its form up if no schedule has got one of its kernels right."""
        if not (wrong := self.still_wrong(executable)):
            return executable
        compilation = compilation or self.replanned()
        program = compilation.program
        program.follow_records()
        for site in program.all_sites():
            if any(x.kernel in wrong for x in program.kernels(site, site.plans.chosen)):
                PlanSubject(program, site, self.subject, self.tuning, 0).abandon()
        program.follow_records()
        return compilation.executable()

    def confirmed(self, executable: Executable) -> CompiledEngine:
        """Each bucket of each entry point keeps its new schedules unless it has become slower.
        Buckets have plans in common, so those stay or go together."""
        incumbent, is_replanned = self.incumbent, executable is not self.incumbent.executable
        if not is_replanned and not any(map(self.is_changed, executable.kernels)):
            return incumbent
        try:
            challenger = self.job.load(executable, incumbent)
        except ResourceError:  # for a second copy of the weights
            if not is_replanned:
                return incumbent  # its winners are recorded, and the next start takes them
            self.revert_plans()
            return self.confirmed(incumbent.executable)
        slower = list(self.slower(challenger))
        if not slower:
            return challenger
        for old, new in slower:
            for call in (*old.calls, *new.calls):
                if call.kernel in self.kernels:
                    self.kernels[call.kernel].revert()
        if any(_kernels(old) != _kernels(new) for old, new in slower):
            executable = incumbent.executable
            self.revert_plans()
        if executable is incumbent.executable and not any(map(self.is_changed, executable.kernels)):
            return incumbent
        like = incumbent if executable is incumbent.executable else challenger
        return self.job.load(executable, like)

    def is_changed(self, kernel: Kernel) -> bool:
        subject = self.kernels.get(kernel)
        return subject is not None and subject.record.choices != subject.first_choices

    def slower(self, challenger: CompiledEngine) -> Iterator[tuple[Assembly, Assembly]]:
        """The assemblies that have lost, each after the incumbent's. A program that refuses made-up
        inputs, or has no time or memory for its turns, has only its kernels' times to go by."""
        changed = []
        for name, entry in challenger.executable.entries.items():
            olds = self.incumbent.executable.entries[name].assemblies
            for old, new in zip(olds, entry.assemblies, strict=True):
                if _kernels(old) != _kernels(new) or any(map(self.is_changed, _kernels(new))):
                    changed.append((name, old, new))
        end = self.deadline + self.budget * GRACE
        with (
            contextlib.suppress(SnellError, MemoryError, cancellation.CancelledError),
            cancellation.when(lambda: time.monotonic() > end),
            cancellation.without_rollback(),
        ):
            programs = [self.job.program(x) for x in (self.incumbent, challenger)]
            until = min(self.deadline, time.monotonic() + heuristics.LONGEST_CONFIRMING)
            for place, (name, old, new) in enumerate(changed):
                now = time.monotonic()
                own = now + (until - now) / (len(changed) - place)
                held, taken = turns.in_turns(programs, self.call(name, new), own)
                if taken > held * heuristics.SLOWER:
                    yield old, new

    def call(self, entry: str, assembly: Assembly) -> Mapping[str, Mapping[str, Any]]:
        function = self.job.outlines[entry]
        sizes = dict(zip(function.dims, map(typical, assembly.dims), strict=True))
        return {entry: turns.made_up(function, sizes)}

    def concluded(self, executable: Executable) -> Executable:
        """A plan that no rival beat is a result too: unrecorded, it would be searched on import."""
        records, substitutes = self.tuning.records, dict(executable.substitutes)
        for key in executable.plans:
            own = records.own(key)
            if key in substitutes and own and own.choices == executable.plans[key]:
                records.report_unfit(key)
            if own is None or (key in substitutes and not own.settled):
                records.put(key, Record(substitutes.pop(key, executable.plans[key])))
        plans = {key: records.get(key).choices for key in executable.plans}
        return replace(executable, plans=plans, substitutes=substitutes, seconds=self.planning)


def _kernels(assembly: Assembly) -> list[Kernel]:
    return [call.kernel for call in assembly.calls]
