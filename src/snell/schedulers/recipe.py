"""A recipe turns decisions into a schedule, by rewrites from the naive loop nest.

The decisions that every device has are here: the order of a level's loops, and a stage's place.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Generic, TypeVar

from snell.compiler.decisions import Decisions
from snell.compiler.kernel.terms import Axis
from snell.schedulers import rewrites
from snell.schedulers.heuristics import LIKELY_PLACES
from snell.schedulers.schedule import Placement, Rewrite, Schedule, Step
from snell.schedulers.stages import ROOT, Stage

ScheduleT = TypeVar("ScheduleT", bound=Schedule[Any])


def decision(what: str, stage: Stage) -> str:
    """A decision's name. Stages with the same loops, such as two matmuls of one input, share it."""
    return f"{what} of {' '.join([axis.name for axis in stage.span])}"


def in_order(
    decisions: Decisions, level: str, likely: Sequence[Axis], movable: Collection[Axis]
) -> list[Axis]:
    """The axes of one level of tiles, outermost first. Only the `movable` ones trade places."""
    left, order = [axis for axis in likely if axis in movable], list[Axis]()
    for axis in likely:
        if axis not in movable:
            order.append(axis)
            continue
        rank = 1 + sum(x in movable for x in order)
        order.append(decisions.choose(f"loop {rank} of {level}", left) if left[1:] else left[0])
        left.remove(order[-1])
    return order


def cheapest(costs: Mapping[Placement, float], slack: float) -> Placement:
    """The innermost place that costs no more than `slack` times the least."""
    least = min(costs.values())
    return [place for place, cost in costs.items() if cost <= least * slack][-1]


def ranked_places(first: Placement, costs: Mapping[Placement, float]) -> list[Placement]:
    """The cheapest others follow it. Those that cost infinity can't hold their tiles."""
    others = [place for place, cost in costs.items() if place != first and cost < math.inf]
    return [first, *sorted(others, key=lambda x: (costs[x], -len(x.path)))]


class Recipe(Generic[ScheduleT]):
    def __init__(self, naive: ScheduleT, decisions: Decisions) -> None:
        self.schedule, self.decisions = naive, decisions

    def do(self, rewrite: Rewrite, stage: str, *arguments: str | int) -> None:
        self.schedule = self.schedule.after(Step(rewrite, stage, arguments))

    def readers_first(self) -> list[str]:
        """The order in which to place stages: where one can go depends on its readers' loops."""
        return [stage.name for stage in reversed(self.schedule.stages)]

    def choose_place(self, stage: Stage, ranked: Sequence[Placement]) -> Placement:
        """Further in, its tile is smaller, and more of it is computed again."""
        named = {self._place_name(place): place for place in ranked}
        likely = list(named)[:LIKELY_PLACES]
        return named[self.decisions.choose(f"place of {stage.name}", named, likely)]

    def _place_name(self, place: Placement) -> str:
        """It names no step, so it means the same whatever the tiles' sizes are. The loops over an
        axis are numbered from the innermost."""
        owner, depth = place.path[-1]
        if depth == 0:
            return f"before {owner}"
        if owner == ROOT and depth == len(self.schedule.task_loops):
            return "in each task"
        loop, *inner = self.schedule[owner].loops[depth - 1 :]
        number = 1 + sum(x.axis == loop.axis and x.rolled for x in inner)
        return f"in loop {number} over {loop.axis.name} of {owner}"

    def move(self, stage: Stage, place: Placement, options: Sequence[Placement]) -> None:
        if place != self.schedule.among(stage, options):
            self.do(rewrites.compute_at, stage.name, *self.schedule.spot(place.path[-1]))

    def nest(self, stage: str, loops: list[str]) -> None:
        """Put a stage's loops in this order."""
        if loops != [loop.name for loop in self.schedule[stage].loops]:
            self.do(rewrites.reorder, stage, *loops)
