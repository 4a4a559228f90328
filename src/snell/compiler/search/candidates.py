"""A candidate: what one set of decisions gives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic

from snell.compiler.decisions import Choices, Decisions, IllegalError, Options
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.scheduler import S, Scheduler
from snell.ir.digest import digest


@dataclass(frozen=True)
class Candidate(Generic[S]):
    schedules: tuple[S, ...]  # of one kernel, or of each kernel in a plan
    choices: Choices
    space: Mapping[str, Options]  # all that was open at each of those decisions
    forced: Choices = field(default_factory=dict)  # at the decisions that had one option

    @property
    def schedule(self) -> S:
        return self.schedules[0]

    @cached_property
    def label(self) -> str:
        return digest(str([x.label for x in self.schedules]))[:16]

    @property
    def departures(self) -> dict[str, str]:
        """Its choices that aren't the first options."""
        return {name: x for name, x in self.choices.items() if x != self.space[name].ranked[0]}

    def follows(self, recorded: Choices) -> bool:
        """If not, the record is stale: it names a decision or an option that is gone."""
        return recorded.items() <= {**self.forced, **self.choices}.items()


Build = Callable[[Choices], Candidate[Any]]


def propose(
    kernel: Kernel, scheduler: Scheduler[S], recorded: Choices = {}, shuffled: float | None = None
) -> Candidate[S]:
    """The schedule that takes each recorded option where it is open, and else the first."""
    decisions = Decisions(recorded, shuffled)
    schedule = scheduler.schedule(kernel, decisions)
    return Candidate((schedule,), decisions.choices, decisions.space, decisions.forced)


def recorded_or_first(build: Callable[[Choices], Candidate[S]], recorded: Choices) -> Candidate[S]:
    """Choices from another machine, or a stale record's, may not go together here."""
    try:
        return build(recorded)
    except IllegalError:
        return build({})
