"""Chooses among rival graphs: as a record says, or else by the scheduler's estimate.

Planning a rival takes time, so only the one as written and the likeliest other are estimated. A
search times more of them, and writes the record, before the compiler begins.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from snell.compiler.decisions import Choices
from snell.compiler.graph.pieces import trips
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.link.executable import Entry
from snell.compiler.scheduler import Scheduler
from snell.compiler.search import heuristics
from snell.compiler.search.records import Records
from snell.ir.rivals import Decision

Cycles = Counter[Kernel | None]  # None is the waiting between waves


def choose(
    decisions: Iterable[Decision],
    estimate: Callable[[Choices], Cycles],
    records: Records,
    forced: Choices,
) -> Choices:
    chosen, undecided = {}, []
    for decision in decisions:
        recorded = {**records.get(decision.key).choices, **forced}
        if recorded.get(decision.name) in decision.labels:
            chosen[decision.name] = recorded[decision.name]
            continue
        if decision.name in recorded:
            records.report_unfit(decision.key)
        undecided.append(decision)
    for name, labels, _ in undecided:
        written, other = (estimate({**chosen, name: label}) for label in labels[:2])
        saved, added = (written - other).total(), (other - written).total()
        chosen[name] = labels[added < saved * heuristics.ESTIMATE_MARGIN]
    return chosen


def cycles_of(entries: Iterable[Entry], scheduler: Scheduler[Any]) -> Cycles:
    """For one call of each entry in each bucket."""
    found = Cycles()
    for assembly in (x for entry in entries for x in entry.assemblies):
        for number, wave in enumerate(assembly.waves):
            count = trips(assembly.loops, number)
            found[None] += count * scheduler.wave_cycles
            for call in (x for x in wave if not x.can_swap):
                work = scheduler.workload(call.kernel)
                cycles = work.trip_cycles if count > 1 else work.cycles
                found[call.kernel] += count * int(min(cycles, sys.maxsize))
    return found
