"""Groups launches into waves, whose members don't depend on each other."""

from collections import defaultdict
from collections.abc import Sequence

from snell.compiler.graph.pieces import is_local
from snell.compiler.link.launches import Launch, Value, is_state


def in_waves(launches: Sequence[Launch]) -> list[list[Launch]]:
    """Each launch comes as early as its region and its data allow."""
    # For each value, the first wave after all its reads so far, and after all its writes.
    after_reads, after_writes = defaultdict[Value, int](int), defaultdict[Value, int](int)

    def earliest(launch: Launch) -> int:
        written = max(after_writes[value] for value in launch.values)
        return max(written, *(after_reads[value] for value in launch.writes))

    waves: list[int] = []
    floor = latest = 0
    for number, launch in enumerate(launches):
        if number and launch.region is not launches[number - 1].region:
            floor = latest  # running far ahead would only keep more values alive
        wave = max(floor, earliest(launch))
        for value in launch.reads:
            after_reads[value] = max(after_reads[value], wave + 1)
        for value in launch.writes:
            after_writes[value] = wave + 1
        waves.append(wave)
        latest = max(latest, wave)

    # An update that nothing waits for goes after every check, so that a failed call skips it.
    checking = [wave for wave, x in zip(waves, launches, strict=True) if x.kernel.can_fail]
    after_checks = max(checking, default=-1) + 1
    for number, launch in enumerate(launches):
        is_last_use = earliest(launch) <= waves[number] + 1
        is_lasting = is_state(launch.values[0]) and not is_local(launch.values[0])
        if is_lasting and is_last_use and not launch.kernel.can_fail:
            waves[number] = max(waves[number], after_checks)
    found: list[list[Launch]] = [[] for _ in range(max(waves, default=-1) + 1)]
    for launch, wave in zip(launches, waves, strict=True):
        found[wave].append(launch)
    return found
