"""What a step of a few tokens costs, on this machine and with these kernels.

It is measured once and kept in the cache. So what is drafted follows from the text alone, and a
command takes the same steps, with the same rounding, each time that it is run.
"""

import bisect
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from snell import Program
from snell.llm import graphs
from snell.llm.graphs import Row
from snell.llm.sampling import GREEDY

COUNTS = 1, 2, 3, 4, 6, 8, 12, 16  # of tokens in a step. One in between costs as the next does
DEPTH = 2048  # tokens of context, at which the cost of attention is measured
ROUNDS = 5  # of which the fastest counts,
PATIENCE = 2.0  # unless this many seconds have passed
STEADY = 1.2  # times the fastest rounds. Where the usual ones are slower, the machine was busy
_FIRST_PAGE = dict.fromkeys(graphs.TABLES, (0,))  # for every position, so no memory is taken


@dataclass(frozen=True)
class StepCosts:
    counts: tuple[int, ...]
    seconds: tuple[float, ...]  # for each count, with no context
    per_key: float  # seconds for one token to attend to one more

    def step(self, count: int, keys: int) -> float:
        """`keys` are those that the tokens attend to, in all."""
        return self.seconds[bisect.bisect_left(self.counts, count)] + keys * self.per_key


def step_costs(program: Program, most: int, context: int, vocabulary: int) -> StepCosts:
    """Of steps of up to `most` tokens. The KV cache must not be in use yet."""
    counts = tuple(n for n in COUNTS if n <= min(most, context))
    depth = min(DEPTH, context - counts[-1])
    measure = partial(_measured, program, counts, depth, vocabulary)
    return program._remembered(f"steps of {counts} at {depth}", measure)


def _measured(
    program: Program, counts: tuple[int, ...], depth: int, vocabulary: int
) -> tuple[StepCosts, bool]:
    """And whether the machine was steady enough for them to be kept."""
    deep = counts[len(counts) // 2]
    cases = [*((count, 0) for count in counts), (deep, depth)]
    times = _timed([partial(_step, program, vocabulary, *case) for case in cases])
    program.reset()
    *seconds, at_depth = least = times.min(0).tolist()
    attention = max(at_depth - seconds[counts.index(deep)], 0)
    is_steady = np.median(times, 0).sum() < STEADY * sum(least)
    return StepCosts(counts, tuple(seconds), attention / max(deep * depth, 1)), bool(is_steady)


def _step(program: Program, vocabulary: int, count: int, depth: int) -> None:
    """The tokens differ, so that they go to different experts."""
    tokens = [n * vocabulary // count for n in range(count)]
    if count == 1:
        graphs.feed(program, tokens, depth, GREEDY, _FIRST_PAGE)
    else:
        rows = [Row(token, depth + n, GREEDY, _FIRST_PAGE) for n, token in enumerate(tokens)]
        graphs.feed_each(program, rows)


def _timed(steps: list[Callable[[], None]]) -> NDArray[np.float64]:
    """Seconds, for each round and step. In turns, a slow spell of the machine's hits them alike."""
    for warm_up in steps[:2]:
        warm_up()
    rounds: list[list[float]] = []
    while len(rounds) < ROUNDS and sum(map(sum, rounds)) < PATIENCE:
        rounds.append([timeit.timeit(step, number=1) for step in steps])
    return np.array(rounds)
