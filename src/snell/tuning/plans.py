"""The search among a region's plans. Rivals are compared after a little tuning each."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

from snell.compiler.decisions import Choices
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.plan.layouts import LAYOUT
from snell.compiler.plan.planner import plan
from snell.compiler.plan.program import ProgramPlan, Site
from snell.compiler.search.candidates import Candidate
from snell.compiler.search.heuristics import is_worth_searching
from snell.ir.digest import digest
from snell.tuning import heuristics
from snell.tuning.rounds import Field, KernelSubject, Subject, Tuning

Kernels = Callable[[Kernel], KernelSubject]  # gives the one subject that each kernel has


class _PlanCandidate(Candidate[Any]):
    @cached_property
    def label(self) -> str:
        """It is the same plan, however its kernels are tuned."""
        return digest(str([x.kernel.key for x in self.schedules]))[:16]


class PlanSubject(Subject):
    margin = heuristics.PLAN_MARGIN

    def __init__(
        self, program: ProgramPlan, site: Site, kernels: Kernels, tuning: Tuning, share: float
    ) -> None:
        super().__init__(site.plans.key, self.candidate, tuning, share)
        self.program, self.site, self.kernels = program, site, kernels
        self.incumbent = site.plans.chosen

    def candidate(self, choices: Choices) -> Candidate[Any]:
        """Each of its kernels has its best known schedule."""
        rival = self.incumbent
        if choices != self.first_choices:
            rival = plan(self.site.plans.forms, self.tuning.scheduler, choices)
        kernels = (x for x, _ in self.program.kernels(self.site, rival) if not x.is_setup)
        schedules = tuple(self.kernels(x).best.schedule for x in kernels)
        return _PlanCandidate(schedules, rival.choices, rival.space)

    def tuned(self, candidate: Candidate[Any]) -> Candidate[Any]:
        """With the schedules that its kernels have now."""
        schedules = tuple(self.kernels(x.kernel).best.schedule for x in candidate.schedules)
        return _PlanCandidate(schedules, candidate.choices, candidate.space)

    def abandon(self) -> None:
        """For the region as it was written, which no rule of the algebra has touched."""
        self.record = replace(self.record, choices={"form": next(iter(self.site.plans.forms))})
        self.save()

    @property
    def is_finished(self) -> bool:
        return self.done or self.fruitless >= heuristics.PLAN_PATIENCE

    def fits(self, seconds: float) -> bool:
        """Most of its kernels are the same in each rival, and are compiled only once."""
        return super().fits(seconds * heuristics.LEAST_BATCH / 2)

    def batch_size(self, seconds: float) -> int:
        return heuristics.PLAN_BATCH

    def round(self, seconds_left: float) -> None:
        self.limit = time.monotonic() + seconds_left
        super().round(seconds_left)

    def challengers(self, count: int, seconds_left: float) -> list[Candidate[Any]]:
        found = super().challengers(count, 0)  # a plan's price is in kernels that all have
        self.best = self.tuned(self.best)
        samples = [self.proposer.sample(x) for x in (self.best, *found)]
        (held, *others), _ = self.proposer.model.predict(samples)
        pairs = zip(found, others, strict=True)
        return [self.tuned(x) for x, mean in pairs if mean - held < heuristics.PLAN_DOUBT]

    def rematch(self, field: Field, seconds: list[float]) -> None:
        fastest = min(range(1, len(field)), key=seconds.__getitem__)
        if seconds[fastest] >= seconds[0] * self._head_start(field[fastest]):
            return
        ours, theirs = ({x.kernel for x in y.schedules} for y in (self.best, field[fastest]))
        self._tune_a_little(sorted(ours ^ theirs, key=lambda x: x.key))
        self.best = self.tuned(self.best)
        self.contest(self.best, {fastest: self.tuned(field[fastest])}, seconds)

    def _head_start(self, rival: Candidate[Any]) -> float:
        """How much slower a rival may be, and still be worth tuning. One that only has other
        layouts has the same loops, and so no more to gain than the incumbent has."""
        differing = rival.choices.items() - self.best.choices.items()
        is_alike = all(name.startswith(LAYOUT) for name, _ in differing)
        return self.margin if is_alike else heuristics.WORTH_TUNING

    def _tune_a_little(self, kernels: Iterable[Kernel]) -> None:
        """A round for each that has had none, if there is time for all of them."""
        workload, due = self.tuning.scheduler.workload, []
        for kernel in (x for x in kernels if is_worth_searching([x], workload(x).serial)):
            subject = self.kernels(kernel)
            due += [subject] * (not subject.done and not subject.record.trials)
        seconds = (self.limit - time.monotonic()) / (len(due) + 1)  # with the contest
        if all(x.fits(seconds) for x in due):
            for subject in due:
                subject.begin()
                subject.round(seconds)
                subject.end()
