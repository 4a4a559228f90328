"""Times rival graphs against each other, and records the winners for the compiler to follow.

Kernels that are timed alone say little of a loop, whose cost is in its barriers and in what stays
in the cache. So the whole program is built with each rival, and called on made-up inputs. A rival
may only win if it gives the results of the graph as it was written.
"""

import contextlib
import math
import time
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from snell.backends.builder import Builder
from snell.compiler.estimates import typical
from snell.compiler.pipeline import compile_functions
from snell.compiler.search import heuristics
from snell.compiler.search.records import Record, Trial
from snell.compiler.search.rounds import Tuning
from snell.errors import MiscompileWarning, SnellError
from snell.ir.dtypes import Array, from_numpy
from snell.ir.graph import Function, Op
from snell.ir.rivals import Decision, decisions
from snell.runtime import cancellation
from snell.runtime.engine import named
from snell.runtime.program import LoadedProgram

# Of the inputs. They are small, so that a recurrence stays finite, and may have to have one sign.
RANGES = (-0.1, 0.1), (0, 0.1), (-0.1, 0)
TOLERANCE, NARROW_TOLERANCE = 1e-3, 2e-2  # of the norm of all results, and if any has 16 bits
FEWEST_TURNS, MOST_TURNS, ENOUGH_SECONDS = 2, 20, 1.0
OVERTIME = 5.0  # seconds past the deadline at which a call is ended: a loop may not end by itself
DIFFERS = "the form {!r} was thrown away: on made-up inputs it differs from the form as written"

Calls = Mapping[str, Mapping[str, Any]]  # the arguments of each entry point


def race(functions: Mapping[str, Function], builder: Builder[Any], tuning: Tuning) -> None:
    deadline = time.monotonic() + tuning.budget * heuristics.RIVAL_SHARE
    for decision in decisions(functions.values()):
        record = tuning.records.get(decision.key)
        is_known = record.choices.get(decision.name) in decision.labels
        is_done = record.settled or (is_known and record.trials.keys() >= set(decision.labels))
        if is_done or time.monotonic() >= deadline:
            continue
        # A program that refuses made-up inputs, or finds no memory, leaves it to the estimate.
        with (
            contextlib.suppress(SnellError, MemoryError, cancellation.CancelledError),
            cancellation.when(lambda: time.monotonic() > deadline + OVERTIME),
        ):
            _Race(functions, builder, tuning, decision).run(record, deadline)


class _Race:
    def __init__(
        self,
        functions: Mapping[str, Function],
        builder: Builder[Any],
        tuning: Tuning,
        decision: Decision,
    ) -> None:
        self.functions, self.builder = functions, builder
        self.tuning, self.decision = tuning, decision

    def run(self, record: Record, deadline: float) -> None:
        name, (winner, *others), key = self.decision
        best = self._program(winner)
        for calls in _made_up(self.functions):
            expected = _results(best, calls)
            if all(np.isfinite(x).all() for x in expected):
                break
        else:
            return
        trials = dict(record.trials)
        earlier = [x for x in others if x == record.choices.get(name)]
        for label in dict.fromkeys([*earlier, *(x for x in others if x not in trials)]):
            if time.monotonic() >= deadline:
                break
            challenger = self._program(label)
            if _agree(_results(challenger, calls), expected):
                held, taken = _seconds([best, challenger], calls)
                trials[winner] = Trial({name: winner}, held, time.time())
                trials[label] = Trial({name: label}, taken, time.time())
                if taken < held * heuristics.SCHEDULE_MARGIN:
                    winner, best = label, challenger
            else:
                warnings.warn(DIFFERS.format(label), MiscompileWarning, stacklevel=2)
                trials[label] = Trial({name: label}, None, time.time())
            self.tuning.records.put(key, Record({name: winner}, trials))
            self.tuning.report(1)

    def _program(self, label: str) -> LoadedProgram:
        tuning = replace(self.tuning, budget=0, rivals={self.decision.name: label})
        executable = compile_functions(self.functions, self.builder.scheduler, tuning)
        weights = {name: x.attrs[1] for name, x in named(self.functions, Op.WEIGHT).items()}
        return LoadedProgram(self.functions, self.builder.load(executable, weights, None), "")


def _agree(got: list[Array], expected: list[Array]) -> bool:
    tolerance = NARROW_TOLERANCE if any(x.dtype.itemsize < 4 for x in expected) else TOLERANCE
    errors = (
        a.astype(np.float64) - b.astype(np.float64) for a, b in zip(got, expected, strict=True)
    )
    return math.hypot(*map(_norm, errors)) <= tolerance * math.hypot(*map(_norm, expected))


def _norm(x: Array) -> float:
    return float(np.linalg.norm(x.astype(np.float64).ravel()))


def _made_up(functions: Mapping[str, Function]) -> Iterator[Calls]:
    """Each dim has its typical size, and each integer is zero, which is in range as an index."""
    rng = np.random.default_rng(0)
    for low, high in RANGES:
        calls: dict[str, dict[str, Any]] = {}
        for entry, function in functions.items():
            sizes = {dim: typical(dim) for dim in function.dims}
            calls[entry] = {dim.name: size for dim, size in sizes.items()}
            for node in function.sources(Op.INPUT):
                shape = [size.evaluate(sizes) for size in node.shape]
                values = rng.uniform(low, high, shape) if node.dtype.is_float else np.zeros(shape)
                calls[entry][node.name] = values.astype(node.dtype.numpy)
        yield calls


def _results(program: LoadedProgram, calls: Calls) -> list[Array]:
    """The floats among its outputs and its state, after one call of each entry point."""
    program.reset()
    found = [x for entry, given in calls.items() for x in program[entry](**given).values()]
    return [x for x in (*found, *program.state.values()) if from_numpy(x.dtype).is_float]


def _seconds(programs: list[LoadedProgram], calls: Calls) -> list[float]:
    """The least for each, as they take turns."""
    least, start = [math.inf] * len(programs), time.monotonic()
    for turn in range(MOST_TURNS):
        if turn >= FEWEST_TURNS and time.monotonic() - start > ENOUGH_SECONDS:
            break
        for place, program in enumerate(programs):
            before = time.perf_counter()
            for entry, given in calls.items():
                program[entry](**given)
            least[place] = min(least[place], time.perf_counter() - before)
    return least
