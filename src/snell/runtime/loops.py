"""The way through an assembly's loops, as a table that native code or the host can follow."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from snell.compiler.graph.pieces import Loop
from snell.compiler.link.executable import Assembly
from snell.ir.symbolic import Var
from snell.runtime import cancellation

ENDLESS = (1 << 63) - 1  # trips
MOST_QUEUED = 256  # stretches that a GPU is given at once, so that a call can still be ended soon


class Stretch(NamedTuple):
    """Waves that run one after another. Each but the last then comes to a loop's test."""

    waves: range
    loop: Loop | None = None
    enters: bool = False  # or else it ends a trip
    again: int = 0  # the stretch that begins a trip,
    done: int = 0  # and the one that follows the loop


def stretches(assembly: Assembly) -> list[Stretch]:
    tests = {at: loop for loop in assembly.loops for at in (loop.span.start, loop.span.stop)}
    edges = [0, *sorted(tests), len(assembly.waves)]
    found = []
    for start, stop in itertools.pairwise(edges):
        if loop := tests.get(stop):
            again, done = edges.index(loop.span.start), edges.index(loop.span.stop)
            found.append(Stretch(range(start, stop), loop, stop == loop.span.start, again, done))
        else:
            found.append(Stretch(range(start, stop)))
    return found


def launches(route: Sequence[Stretch], assembly: Assembly, sizes: Sequence[int]) -> list[range]:
    """Those of each stretch, if launches take the assembly's calls so many at a time."""
    calls = [0, *itertools.accumulate(map(len, assembly.waves))]
    first = {call: n for n, call in enumerate([0, *itertools.accumulate(sizes)])}
    return [range(first[calls[x.waves.start]], first[calls[x.waves.stop]]) for x in route]


def without_swaps(assembly: Assembly) -> Assembly:
    """What is left to run for an engine that swaps a carry's memory, and so needn't copy it."""
    waves = (tuple(call for call in wave if not call.can_swap) for wave in assembly.waves)
    return replace(assembly, waves=tuple(waves))


def most_trips(loop: Loop, sizes: Mapping[Var, int]) -> int:
    return ENDLESS if loop.count is None else loop.count.evaluate(sizes)


def drive(
    route: Sequence[Stretch],
    sizes: Mapping[Var, int],
    start: Callable[[list[int]], None],
    is_set: Callable[[int], bool],
    wait: Callable[[], None],
) -> None:
    """Runs the loops from the host. `start` queues some stretches, given their numbers. The device
    is waited for only by `is_set`, which reads a slot's flag, and after a long queue.

    `sizes` are those of the entry's dims. If this raises, only the states that are updated before
    the last stretch have changed, and the program puts those back.
    """
    at, queue, left = 0, [0], dict[int, int]()
    while loop := route[at].loop:
        _, _, enters, again, done = route[at]
        if enters:
            left[again] = most_trips(loop, sizes)
        repeats = left[again] > 0
        has_test = repeats and loop.flag is not None
        if has_test or len(queue) == MOST_QUEUED:
            start(queue)
            queue = []
            if has_test:
                repeats = is_set(loop.flag) == loop.wanted
            else:
                wait()
            cancellation.check()
        left[again] -= 1
        at = again if repeats else done
        queue.append(at)
    start(queue)
