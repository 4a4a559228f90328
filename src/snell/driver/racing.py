"""Times rival graphs against each other, and records the winners for the compiler to follow.

Kernels that are timed alone say little of a loop, whose cost is in its barriers and in what stays
in the cache. So the whole program is built with each rival, and called on made-up inputs. A rival
may only win if it gives the results of the graph as it was written. Another cut of the regions is
tried in the same way.
"""

import contextlib
import math
import time
import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from snell.compiler.buckets import typical_dims
from snell.compiler.graph.heuristics import REGION_CUTS
from snell.compiler.pipeline import Compilation
from snell.compiler.search.records import Record, Trial
from snell.driver import turns
from snell.driver.job import Job
from snell.errors import MiscompileWarning, SnellError
from snell.ir.dtypes import Array, from_numpy
from snell.ir.rivals import Decision
from snell.runtime import cancellation
from snell.runtime.engine import CompiledEngine
from snell.runtime.program import LoadedProgram
from snell.tuning import heuristics
from snell.tuning.rounds import Tuning

TOLERANCE, NARROW_TOLERANCE = 1e-3, 2e-2  # of the norm of all results, and if any has 16 bits
ENOUGH_SECONDS = 0.5  # of turns
BUILDING = 3  # times what planning takes, for a program's kernels to be compiled too
DIFFERS = "the form {!r} was thrown away: on made-up inputs it differs from the form as written"


class Version(NamedTuple):
    compilation: Compilation
    engine: CompiledEngine


class Races:
    def __init__(self, job: Job, leader: Version, tuning: Tuning, limit: float) -> None:
        """Whatever is going on at the `limit` is given up."""
        self.job, self.leader, self.tuning, self.limit = job, leader, tuning, limit
        self.planning = leader.engine.executable.seconds
        self.seconds_left = limit - time.monotonic()
        self.deadline = time.monotonic() + self.seconds_left * heuristics.RIVAL_SHARE

    def run(self) -> Version:
        # The cuts come last, and are those of whichever rivals have won by then.
        for name in [x.name for x in self.leader.compilation.decisions]:
            decision = next((x for x in self.leader.compilation.decisions if x.name == name), None)
            if not decision or not self._is_open(decision):
                continue
            # A program that refuses made-up inputs, or finds no memory, leaves it to the estimate.
            with (
                contextlib.suppress(SnellError, MemoryError, cancellation.CancelledError),
                cancellation.when(lambda: time.monotonic() > self.limit),
            ):
                self._race(decision)
        return self.leader

    def _is_open(self, decision: Decision) -> bool:
        record = self.tuning.records.get(decision.key)
        is_known = record.choices.get(decision.name) in decision.labels
        if record.settled or (is_known and record.trials.keys() >= set(decision.labels)):
            return False
        building = max(BUILDING * self.planning, self.job.load_seconds) + ENOUGH_SECONDS
        if decision.name == REGION_CUTS and building > self.seconds_left * heuristics.CUTS_SHARE:
            return False
        return self._has_time()

    def _has_time(self) -> bool:
        now = time.monotonic()
        return now < self.deadline and now + self.planning < self.limit

    def _race(self, decision: Decision) -> None:
        name, (written, *others), key = decision
        functions = self.job.outlines
        winner = self.leader.compilation.labels.get(name, written)
        reference = self.leader if winner == written else self._version(name, written)
        for bounds in turns.RANGES:
            calls = {
                entry: turns.made_up(x, typical_dims(x), bounds) for entry, x in functions.items()
            }
            expected = _results(self.job.program(reference.engine), calls)
            if all(np.isfinite(x).all() for x in expected):
                break
        else:
            return
        trials = dict(self.tuning.records.get(key).trials)
        # The incumbent has to earn its place too, if only an estimate gave it that.
        entrants = {winner: self.leader} if winner != written else {}
        winner, best = written, reference
        for label in dict.fromkeys([*entrants, *(x for x in others if x not in trials)]):
            if label not in entrants and not self._has_time():
                break
            challenger = entrants.get(label) or self._version(name, label)
            programs = [self.job.program(x.engine) for x in (best, challenger)]
            if _agree(_results(programs[1], calls), expected):
                held, taken = turns.in_turns(programs, calls, time.monotonic() + ENOUGH_SECONDS)
                trials[winner] = Trial({name: winner}, held, time.time())
                trials[label] = Trial({name: label}, taken, time.time())
                is_faster = taken < held * heuristics.SCHEDULE_MARGIN
                if is_faster and self.job.admits(challenger.engine.executable):
                    winner, best = label, challenger
            else:
                if name != REGION_CUTS:  # whose other roundings a sort or a quantiser may magnify
                    warnings.warn(DIFFERS.format(label), MiscompileWarning, stacklevel=2)
                trials[label] = Trial({name: label}, None, time.time())
            self.tuning.records.put(key, Record({name: winner}, trials))
            self.leader = best
            self.tuning.report(1)

    def _version(self, name: str, label: str) -> Version:
        leader, forced = self.leader.compilation, {**self.leader.compilation.labels, name: label}
        own = Compilation(self.job.whole(), leader.scheduler, leader.records, forced, leader.known)
        # A rival's weights mustn't take the place of the program's own in the cache.
        return Version(
            own, replace(self.job, origin=None).load(own.executable(), self.leader.engine)
        )


def _agree(got: list[Array], expected: list[Array]) -> bool:
    tolerance = NARROW_TOLERANCE if any(x.dtype.itemsize < 4 for x in expected) else TOLERANCE
    errors = (
        a.astype(np.float64) - b.astype(np.float64) for a, b in zip(got, expected, strict=True)
    )
    return math.hypot(*map(_norm, errors)) <= tolerance * math.hypot(*map(_norm, expected))


def _norm(x: Array) -> float:
    return float(np.linalg.norm(x.astype(np.float64).ravel()))


def _results(program: LoadedProgram, calls: turns.Calls) -> list[Array]:
    """The floats among its outputs and its state, after one call of each entry point."""
    program.reset()
    found = [x for entry, given in calls.items() for x in program[entry](**given).values()]
    return [x for x in (*found, *program.state.values()) if from_numpy(x.dtype).is_float]
