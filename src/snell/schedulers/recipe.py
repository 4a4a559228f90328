"""A recipe turns decisions into a schedule, by rewrites from the naive loop nest."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from snell.schedulers import rewrites
from snell.schedulers.schedule import Placement, Rewrite, Schedule, Step
from snell.schedulers.stages import Stage

ScheduleT = TypeVar("ScheduleT", bound=Schedule[Any])


def decision(what: str, stage: Stage) -> str:
    """A decision's name. Stages with the same loops, such as two matmuls of one input, share it."""
    return f"{what} of {' '.join(map(str, stage.span))}"


def cheapest(costs: Mapping[Placement, float], slack: float) -> Placement:
    """The innermost place that costs no more than `slack` times the least."""
    least = min(costs.values())
    return [place for place, cost in costs.items() if cost <= least * slack][-1]


class Recipe(Generic[ScheduleT]):
    def __init__(self, naive: ScheduleT) -> None:
        self.schedule = naive

    def do(self, rewrite: Rewrite, stage: str, *arguments: str | int) -> None:
        self.schedule = self.schedule.after(Step(rewrite, stage, arguments))

    def readers_first(self) -> list[str]:
        """The order in which to place stages: where one can go depends on its readers' loops."""
        return [stage.name for stage in reversed(self.schedule.stages)]

    def places(self, stage: Stage) -> list[Placement]:
        return self.schedule.options(stage, self.schedule.placements)

    def move(self, stage: Stage, place: Placement) -> None:
        if place != self.schedule.placements[stage.name]:
            self.do(rewrites.compute_at, stage.name, *self.schedule.spot(place.path[-1]))

    def nest(self, stage: str, loops: list[str]) -> None:
        """Put a stage's loops in this order."""
        if loops != [loop.name for loop in self.schedule[stage].loops]:
            self.do(rewrites.reorder, stage, *loops)
