"""Calls whole programs on made-up inputs, and times them in turns."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from snell.ir.graph import Function, Op
from snell.ir.symbolic import Var
from snell.runtime import cancellation
from snell.runtime.program import LoadedProgram
from snell.tuning.fixtures import DISTINCT

# Of the inputs. They are small, so that a recurrence stays finite, and may have to have one sign.
RANGES = (-0.1, 0.1), (0, 0.1), (-0.1, 0)
FEWEST_TURNS, MOST_TURNS = 3, 200
SETTLING_CALLS, SHORT_CALL = 3, 0.004  # seconds

Calls = Mapping[str, Mapping[str, Any]]  # the arguments of each entry point


def made_up(
    function: Function, sizes: Mapping[Var, int], bounds: tuple[float, float] = RANGES[0]
) -> dict[str, Any]:
    """A call's arguments. Each integer is zero, which is in range as an index."""
    rng = np.random.default_rng(0)
    arguments: dict[str, Any] = {dim.name: size for dim, size in sizes.items()}
    for node in function.sources(Op.INPUT):
        shape = [size.evaluate(sizes) for size in node.shape]
        count = min(math.prod(shape), DISTINCT)
        values = rng.uniform(*bounds, count) if node.dtype.is_float else np.zeros(count)
        arguments[node.name] = np.resize(values.astype(node.dtype.numpy), shape)
    return arguments


def in_turns(programs: Sequence[LoadedProgram], calls: Calls, until: float) -> list[float]:
    """The seconds of each, such that their ratios are the median ones of a turn. The turns go on
    `until` that moment, and who is first changes at each."""
    turns = [[_seconds(x, calls) for x in programs]]  # the first also pays for its memory
    while len(turns) <= MOST_TURNS:
        if len(turns) > FEWEST_TURNS and time.monotonic() + sum(turns[-1]) > until:
            break
        cancellation.check()
        step = -1 if len(turns) % 2 else 1
        turns.append([_seconds(x, calls) for x in programs[::step]][::step])
    seconds = np.array(turns[1:])
    ratios = np.median(seconds / seconds[:, :1], 0)
    return list(map(float, ratios * seconds[:, 0].min()))


def _seconds(program: LoadedProgram, calls: Calls) -> float:
    """A short call is made again, since the first finds the other program's data in the caches."""
    for _ in range(SETTLING_CALLS):
        start = time.perf_counter()
        for entry, given in calls.items():
            program[entry](**given)
        if (seconds := time.perf_counter() - start) > SHORT_CALL:
            break
    return seconds
