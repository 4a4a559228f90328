"""The cost model, which ranks candidates before any is compiled.

It counts what a schedule does. This machine's own measurements then say what each kind of work
really costs, and what each decision adds to that.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from snell.compiler import stages, terms
from snell.compiler.estimate import CYCLES_PER_BYTE, LAUNCH, workload
from snell.compiler.layout import Role
from snell.compiler.schedule import Schedule
from snell.compiler.stages import ROOT, Kind, Stage
from snell.compiler.terms import Axis, Load, Store
from snell.compiler.tiling import is_dense
from snell.ir.dtypes import Array

LATENCY = 4  # cycles from one step of an accumulator to the next
Sample = tuple[Mapping[str, str], Sequence[float]]  # decisions, and counts


def counts(schedule: Schedule) -> list[float]:
    """Cycles, by a first guess at what each costs, for: arithmetic, loads, scattered lanes,
    waiting for accumulators, spills, loops, reading cache, reading memory, and starting tasks."""
    work, root = workload(schedule.kernel, schedule.hardware), schedule[ROOT]
    blocks = {x.axis: x.step for x in root.loops if x.kind is Kind.PARALLEL}
    tasks = math.prod(math.ceil(work.sizes[axis] / step) for axis, step in blocks.items())
    total = np.zeros(7)
    for stage in (x for x in schedule.stages if x.values):
        runs, sizes = schedule.windows(schedule.placements[stage.name], work.sizes)
        sizes |= {axis: work.sizes[axis] for axis in stage.walked}
        total += runs * np.array(_stage_counts(stage, sizes, schedule.hardware.registers))
    shared = (
        math.prod(work.sizes[a] / n for a, n in blocks.items() if a not in x.free)
        for x in terms.loads(schedule.kernel.stores)
    )
    memory = sum(
        work.traffic(x) * (7 + max(n, 1)) / 8
        for x, n in zip(terms.loads(schedule.kernel.stores), shared, strict=True)
    )
    share = math.ceil(tasks / schedule.hardware.threads) / tasks
    return [*(float(x * share) for x in (*total, memory)), LAUNCH + 20 * tasks * share]


def _stage_counts(stage: Stage, sizes: Mapping[Axis, int], registers: int) -> list[float]:
    left, trips, copies = dict(sizes), 1.0, dict.fromkeys(stage.span, 1.0)
    for loop in stage.loops:
        steps, left[loop.axis] = (
            math.ceil(left[loop.axis] / loop.step),
            min(left[loop.axis], loop.step),
        )
        trips, copies[loop.axis] = (
            (trips * steps, copies[loop.axis])
            if loop.rolled
            else (trips, copies[loop.axis] * steps)
        )
    vector, row = stage.vector, stage.vector and stage.vector.instruction
    arithmetic = loads = scattered = cached = 0.0
    for term in terms.walk(stage.values):
        times = math.prod(copies.get(axis, 1) for axis in term.free)
        if not isinstance(term, Load | Store):
            arithmetic += stages.cost(term) * times
            continue
        loads += times
        cached += math.prod(sizes[x] for x in term.free) * term.dtype.bits / 8
        if vector and vector.axis in term.free and term.buffer.role is not Role.TILE:
            steps_of = [
                (vector.axis, vector.lanes),
                *[(x, row.depth) for x in [vector.depth] if x and row],
            ]
            scattered += times * vector.lanes * (not is_dense(term, term.buffer.layout, steps_of))
    held = math.prod(
        n for axis, n in copies.items() if axis in stage.axes or (vector and axis == vector.axis)
    )
    steps = math.prod(copies.values()) * bool(stage.reduced)
    arithmetic += steps * (row.cost - 1 if row else 1)
    waiting = max(steps / held * LATENCY - arithmetic / 2, 0)
    spills = max(held + math.sqrt(held) + 1 - registers, 0) * steps / held
    each = (
        arithmetic / 2,
        max(loads - arithmetic * 0.75, loads / 4) / 2,
        scattered,
        waiting,
        spills,
        0.5,
    )
    return [*(x * trips for x in each), cached * CYCLES_PER_BYTE / 16]


def _features(samples: Sequence[Sample]) -> tuple[Array, Array]:
    """Each kind of work's share of the guess, and the guess's logarithm."""
    cycles = np.array([x for _, x in samples], np.float64)
    return cycles / cycles.sum(1, keepdims=True), np.log(cycles.sum(1))


def fit_costs(groups: Iterable[tuple[Sequence[Sample], Sequence[float]]]) -> Array | float:
    """How much dearer each kind of work is than guessed, from many kernels' samples and seconds."""
    rows = []
    for samples, seconds in (x for x in groups if len(x[1]) > 1):
        shares, guess = _features(samples)
        table = np.column_stack([shares, np.log(seconds) - guess])
        rows.append(table - table.mean(0))
    if not rows:
        return 0.0
    x, y = np.split(np.vstack(rows), [-1], axis=1)
    return np.linalg.solve(x.T @ x + 0.1 * np.eye(x.shape[1]), x.T @ y)[:, 0]


class Model:
    """For one kernel: a Gaussian process over what the fitted counts leave unexplained."""

    def __init__(
        self, samples: Sequence[Sample], seconds: Sequence[float], costs: Array | float
    ) -> None:
        self.samples, self.costs = samples, costs
        self.inverse = np.linalg.inv(self.alike(samples) + 0.03**2 * np.eye(len(samples)))
        residuals = np.log(seconds) - self.expected(samples)
        self.level = np.median(residuals)
        self.weights = self.inverse @ (residuals - self.level)

    def expected(self, samples: Sequence[Sample]) -> Array:
        shares, guess = _features(samples)
        return np.asarray(guess + (shares * self.costs).sum(1))

    def alike(self, samples: Sequence[Sample]) -> Array:
        """The covariance with each known sample: high where few decisions and shares differ."""
        sets = [[set(choices.items()) for choices, _ in x] for x in (samples, self.samples)]
        differ = np.array([[len(a ^ b) / 2 for b in sets[1]] for a in sets[0]])
        apart = abs(_features(samples)[0][:, None] - _features(self.samples)[0]).sum(-1)
        return np.asarray(0.02 * np.exp(-differ / 3) + 0.06 * np.exp(-apart * 2))

    def predict(self, samples: Sequence[Sample]) -> tuple[Array, Array]:
        """The logarithm of each one's seconds, and its standard deviation."""
        alike = self.alike(samples)
        doubt = np.sqrt(np.maximum(0.08 - (alike @ self.inverse * alike).sum(1), 0))
        return self.expected(samples) + self.level + alike @ self.weights, doubt
