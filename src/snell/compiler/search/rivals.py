"""Chooses among rival graphs: as a record says, or else by the scheduler's estimate.

Planning a rival takes time, so only the one as written and the likeliest other are estimated. A
search times more of them, and writes the record, before the compiler begins.
"""

from collections.abc import Callable, Iterable
from typing import Any

from snell.compiler.decisions import Choices
from snell.compiler.graph.pieces import trips
from snell.compiler.link.executable import Entry
from snell.compiler.scheduler import Scheduler
from snell.compiler.search import heuristics
from snell.compiler.search.rounds import Tuning
from snell.ir.rivals import Decision


def choose(
    decisions: Iterable[Decision], estimate: Callable[[Choices], float], tuning: Tuning
) -> Choices:
    chosen, undecided = {}, []
    for decision in decisions:
        recorded = {**tuning.records.get(decision.key).choices, **(tuning.rivals or {})}
        if recorded.get(decision.name) in decision.labels:
            chosen[decision.name] = recorded[decision.name]
            continue
        if decision.name in recorded:
            tuning.records.report_unfit(decision.key)
        undecided.append(decision)
    for name, labels, _ in undecided:
        cycles = [estimate({**chosen, name: label}) for label in labels[:2]]
        chosen[name] = labels[cycles[-1] < cycles[0] * heuristics.ESTIMATE_MARGIN]
    return chosen


def entry_cycles(entry: Entry, scheduler: Scheduler[Any]) -> float:
    """Of one call in each bucket."""
    total = 0.0
    for assembly in entry.assemblies:
        for number, wave in enumerate(assembly.waves):
            count = trips(assembly.loops, number)
            workloads = (scheduler.workload(x.kernel) for x in wave if not x.can_swap)
            work = sum(x.trip_cycles if count > 1 else x.cycles for x in workloads)
            total += count * (work + scheduler.wave_cycles)
    return total
