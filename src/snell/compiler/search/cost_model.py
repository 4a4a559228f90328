"""The cost model, which ranks candidates before any is compiled.

It counts what a schedule does. This machine's own measurements then say what each kind of work
really costs, and what each decision adds to that.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from snell.compiler.kernel import terms
from snell.compiler.kernel.layout import Role
from snell.compiler.kernel.terms import Axis, Load, Store
from snell.ir.dtypes import Array
from snell.schedulers import stages
from snell.schedulers.cpu.tiling import is_dense
from snell.schedulers.schedule import Schedule, finest_step
from snell.schedulers.stages import ROOT, Kind, Stage
from snell.schedulers.workload import CYCLES_PER_BYTE, LAUNCH, workload

LATENCY = 4  # cycles from one step of an accumulator to the next
KINDS = 9  # of work
DOUBT = 0.02  # the weight of the first guess against the measurements
NOISE, VARIANCE = 0.03, 0.08  # of a logarithm of time: a timing's deviation, and what counts miss
Sample = tuple[Mapping[str, str], Sequence[float]]  # decisions, and counts


def counts(schedule: Schedule) -> list[float]:
    """Cycles, by a first guess at what each costs, for: arithmetic, loads, scattered lanes,
    waiting for accumulators, spills, loops, reading cache, reading memory, and starting tasks."""
    if schedule.hardware.scheduler:
        return schedule.hardware.scheduler.counts(schedule)
    work, root = workload(schedule.kernel, schedule.hardware), schedule[ROOT]
    blocks = {x.axis: x.step for x in root.loops if x.kind is Kind.PARALLEL}
    tasks = math.prod(math.ceil(work.sizes[axis] / step) for axis, step in blocks.items())
    total = np.zeros(7)
    for stage in (x for x in schedule.stages if x.values):
        runs, sizes = schedule.windows(schedule.placements[stage.name], work.sizes)
        sizes |= {axis: work.sizes[axis] for axis in stage.walked}
        total += runs * np.array(_stage_counts(stage, sizes, schedule.hardware.registers))
    memory = 0.0
    for load in terms.loads(schedule.kernel.stores):
        readers = math.prod(work.sizes[a] / n for a, n in blocks.items() if a not in load.free)
        memory += work.traffic(load) * (7 + max(readers, 1)) / 8
    share = math.ceil(tasks / schedule.hardware.threads) / tasks
    return [*(float(x * share) for x in (*total, memory)), LAUNCH + 20 * tasks * share]


def _stage_counts(stage: Stage, sizes: Mapping[Axis, int], registers: int) -> list[float]:
    left, trips, copies = dict(sizes), 1, dict.fromkeys(stage.span, 1)
    for loop in stage.loops:
        count = math.ceil(left[loop.axis] / loop.step)
        left[loop.axis] = min(left[loop.axis], loop.step)
        trips *= count if loop.rolled else 1
        copies[loop.axis] *= 1 if loop.rolled else count
    lane, row = (stage.vector.axis, stage.vector.instruction) if stage.vector else (None, None)
    finest = {axis: finest_step(stage, axis) for axis in (lane, *stage.span) if axis}
    vector = [(axis, count) for axis, count in finest.items() if count > 1]
    steps = math.prod(copies.values()) * bool(stage.reduced)
    held = math.prod(n for axis, n in copies.items() if axis in (*stage.axes, lane))
    arithmetic, loads, scattered, cached = steps * (row.cost - 1 if row else 1), 0.0, 0.0, 0.0
    for term in terms.walk(stage.values):
        times = math.prod(copies.get(axis, 1) for axis in term.free)
        if not isinstance(term, Load | Store):
            arithmetic += stages.cost(term) * times
            continue
        loads += times
        cached += math.prod(sizes[x] for x in term.free) * term.dtype.bits / 8
        if lane in term.free and term.buffer.role is not Role.TILE:
            scattered += times * vector[0][1] * (not is_dense(term, term.buffer.layout, vector))
    loads = max(loads - arithmetic * 0.75, loads / 4)  # most hide behind the arithmetic
    waiting = max(steps / held * LATENCY - arithmetic / 2, 0)
    spills = max(held + math.sqrt(held) + 1 - registers, 0) * steps / held
    each = arithmetic / 2, loads / 2, scattered, waiting, spills, 0.5
    return [*(x * trips for x in each), cached * CYCLES_PER_BYTE / 16]


def _explained(samples: Sequence[Sample], costs: Array) -> tuple[Array, Array]:
    """Each kind of work's share of the time at these costs, and the logarithm of that time."""
    cycles = np.array([x for _, x in samples], np.float64) * np.exp(costs)
    return cycles / cycles.sum(1, keepdims=True), np.log(cycles.sum(1))


def fit_costs(groups: Iterable[tuple[Sequence[Sample], Sequence[float]]]) -> Array:
    """The logarithm of how much dearer each kind of work is than guessed, from many kernels'
    samples and seconds. Only differences within a kernel count, so sizes needn't agree."""
    costs, timed = np.zeros(KINDS), [x for x in groups if len(x[1]) > 1]
    for _ in range(6 if timed else 0):  # Gauss-Newton, held near the guess
        tables = []
        for samples, seconds in timed:
            shares, expected = _explained(samples, costs)
            tables.append(np.column_stack([shares, np.log(seconds) - expected]))
        x, y = np.split(np.vstack([table - table.mean(0) for table in tables]), [-1], axis=1)
        step = np.linalg.solve(x.T @ x + DOUBT * np.eye(KINDS), x.T @ y[:, 0] - DOUBT * costs)
        costs += np.clip(step, -1, 1)
    return costs


class Model:
    """For one kernel: a Gaussian process over what the fitted counts leave unexplained."""

    def __init__(self, samples: Sequence[Sample], seconds: Sequence[float], costs: Array) -> None:
        self.decisions, self.costs = [set(x.items()) for x, _ in samples], costs
        self.shares, expected = _explained(samples, costs)
        self.inverse = np.linalg.inv(self.alike(samples) + NOISE**2 * np.eye(len(samples)))
        self.level = np.median(np.log(seconds) - expected)
        self.weights = self.inverse @ (np.log(seconds) - expected - self.level)

    def alike(self, samples: Sequence[Sample]) -> Array:
        """The covariance with each known sample: high where few decisions and shares differ."""
        differ = np.array([[len(x.items() ^ y) / 2 for y in self.decisions] for x, _ in samples])
        apart = abs(_explained(samples, self.costs)[0][:, None] - self.shares).sum(-1)
        return np.asarray(VARIANCE * (np.exp(-differ / 3) + 3 * np.exp(-apart * 2)) / 4)

    def predict(self, samples: Sequence[Sample]) -> tuple[Array, Array]:
        """The logarithm of each one's seconds, and its standard deviation."""
        alike = self.alike(samples)
        doubt = np.sqrt(np.maximum(VARIANCE - (alike @ self.inverse * alike).sum(1), 0))
        return _explained(samples, self.costs)[1] + self.level + alike @ self.weights, doubt
