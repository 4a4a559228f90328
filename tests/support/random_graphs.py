"""Random graphs, plans and schedules.

Values are small whole numbers in every dtype, so that sums are exact in any order, and comparisons
and casts can't tip. Inexact functions come only at the end.
"""

import contextlib
import math
from dataclasses import dataclass, field

import numpy as np

import snell
from snell.backends.builder import Builder
from snell.compiler.decisions import IllegalError
from snell.compiler.plan.space import Action
from snell.compiler.search.candidates import propose
from snell.compiler.search.records import Record
from snell.ir.symbolic import as_expr, product
from snell.schedulers import rewrites
from snell.schedulers.cpu import rewrites as cpu_rewrites
from snell.schedulers.cpu.schedule import CpuSchedule
from snell.schedulers.cpu.scheduler import CpuScheduler
from snell.schedulers.gpu.heuristics import registers
from snell.schedulers.schedule import Step
from snell.schedulers.stages import ROOT
from snell.tuning.records import Records
from support import compiling

DTYPES = [snell.f32] * 6 + [snell.f64, snell.f16, snell.bf16, snell.bool, snell.i32, snell.i32]
DTYPES += [snell.i8, snell.i16, snell.i64, snell.u8, snell.u16, snell.u32, snell.u64]
SIZES = [1, 2, 3, 4, 5, 7, 8, 12, 13, 16, 17, 31, 32, 37]
LARGEST = 60_000  # elements


@dataclass
class Sample:
    rng: object  # a random.Random
    graph: snell.Graph = field(default_factory=snell.Graph)
    inputs: dict = field(default_factory=dict)
    dims: dict = field(default_factory=dict)
    names: int = 0

    def size(self):
        if self.dims and self.rng.random() < 0.3:
            dim = self.rng.choice(list(self.dims.values()))
            return self.rng.choice([dim, dim, dim, dim + 2, 2 * dim])
        return self.rng.choice(SIZES)

    def array(self, shape, dtype, low=-3, high=3):
        low = low if dtype.kind in ("int", "float") else 0
        values = np.random.default_rng(self.rng.getrandbits(32)).integers(low, high + 1, shape)
        return np.asarray(values).astype(dtype.numpy)

    def source(self, shape, dtype, low=-3, high=3):
        self.names += 1
        name, is_static = f"x{self.names}", all(as_expr(size).is_constant for size in shape)
        if is_static and self.rng.random() < 0.4:
            return self.graph.weight(name, self.array(shape, dtype, low, high))
        self.inputs[name] = shape, dtype, low, high
        return self.graph.input(name, shape, dtype)

    def like(self, x, dtype=None):
        shape = [size if self.rng.random() < 0.7 else 1 for size in x.shape]
        return self.source(shape[self.rng.randint(0, x.ndim) // 2 :], dtype or x.dtype)

    def index(self, shape, size):
        return self.source(shape, self.rng.choice([snell.i32, snell.i64]), 0, as_expr(size).lo - 1)

    def arguments(self):
        sizes = {
            x.atom: self.rng.choice([x.lo, x.hi, self.rng.randint(x.lo, x.hi)])
            for x in self.dims.values()
        }
        arrays = {
            name: self.array([as_expr(size).evaluate(sizes) for size in shape], *rest)
            for name, (shape, *rest) in self.inputs.items()
        }
        return arrays | {dim.name: sizes[dim] for dim in self.graph._function().dims}


def small(x):
    return x if x.dtype == snell.bool else x.fmod(7)


def _view(s, x, dim):
    rng, size = s.rng, x.shape[dim]
    factors = [n for n in (2, 3, 4) if size % n == 0] or [1]
    return rng.choice([
        lambda: x.permute(rng.sample(range(x.ndim), x.ndim)),
        lambda: x.flatten(dim, min(dim + 1, x.ndim - 1)),
        lambda: x.unflatten(dim, (-1, rng.choice(factors))),
        lambda: x.reshape(x.shape[::-1]),
        lambda: x.unsqueeze(dim).expand(*x.shape[:dim], s.size(), *x.shape[dim:]),
        lambda: x.flip(dim),
        lambda: x[(slice(None),) * dim + (slice(rng.choice([0, 1, -3]), None, rng.randint(1, 3)),)],
        lambda: x.select(dim, rng.choice([0, -1])) if as_expr(size).lo else x,
        lambda: x.movedim(dim, -1).pad([rng.randint(0, 3), rng.randint(0, 9)], value=1),
        lambda: x.unfold(dim, min(3, as_expr(size).lo), rng.randint(1, 2)),
        lambda: snell.cat([x, x.flip(dim)[(slice(None),) * dim + (slice(1, None),)]], dim),
    ])()  # fmt: skip


def _elementwise(s, x, pool):
    fitting = [y for y in pool if y.shape == x.shape and y.dtype == x.dtype]
    y = s.rng.choice([s.rng.choice(fitting), None]) if fitting else None
    y = s.like(x) if y is None else y
    return s.rng.choice([
        lambda: small(x + y),
        lambda: small(x * y),
        lambda: x.maximum(y),
        lambda: x < y,
        lambda: snell.where(s.like(x, snell.bool), x, y),
        lambda: x.to(snell.i32).abs().to(s.rng.choice(DTYPES)),
        lambda: small(x // (abs(y) + 1)),
        lambda: small(x.int() ^ y.int()),
    ])()  # fmt: skip


def _reduction(s, x, dim):
    rng, size = s.rng, x.shape[dim]
    steps = snell.arange(size).reshape(size, *[1] * (x.ndim - dim - 1))
    return rng.choice([
        lambda: small(x.sum(dim, rng.random() < 0.5)),
        lambda: small(x.sum(rng.sample(range(x.ndim), min(2, x.ndim)))),
        lambda: x.amax(dim, rng.random() < 0.5) if as_expr(size).lo else x,
        lambda: small(x + x.amax(dim, True)) if as_expr(size).lo else x,
        lambda: small(x.cumsum(dim)),
        lambda: small(x @ s.source((x.shape[-1], s.size()), x.dtype)),
        lambda: small(x @ s.source((s.size(), x.shape[-1]), x.dtype).T),
        lambda: small(x.int() @ s.source((s.size(), x.shape[-1]), snell.i8).int().T),
        lambda: small(x @ x.mT),
        lambda: small(_masked(s, x, steps, dim).sum(dim)),
        lambda: small(_twice(_masked(s, x, steps, dim).movedim(dim, -1), s.size(), s)),
    ])()  # fmt: skip


def _masked(s, x, steps, dim):
    return small(x * x).where(steps < s.like(x.sum(dim, True), snell.i32) * 4, 0)


def _twice(x, columns, s):
    """Reads x in two reductions, one inside the other, as attention does."""
    scaled = x * small(x.sum(-1, True)).to(x.dtype)
    return (scaled * (scaled + 1)).float() @ s.source((x.shape[-1], columns), snell.f32)


def _indexing(s, x, dim):
    if not as_expr(x.shape[dim]).lo:
        return x
    count = s.size()
    index, shape = s.index([count], x.shape[dim]), (*x.shape[:dim], count, *x.shape[dim + 1 :])
    return s.rng.choice([
        lambda: x.index_select(dim, index),
        lambda: x.gather(dim, s.index(shape, x.shape[dim])),
        lambda: x.index_copy(dim, index, s.source(shape, x.dtype)),
        lambda: small(x.scatter_add(dim, s.index(shape, x.shape[dim]), s.source(shape, x.dtype))),
    ])()  # fmt: skip


def random_graph(rng):
    s = Sample(rng)
    for name in "st"[: rng.choice([0, 0, 1, 1, 1, 2])]:
        low = rng.choice([1, 2, 17]) if name == "s" else 17
        s.dims[name] = s.graph.dim(name, min=low, max=rng.choice([16, 41]) if low < 17 else 41)
    pool = [s.source([s.size() for _ in range(rng.randint(1, 3))], rng.choice(DTYPES))]
    state = s.graph.state("state", s.array([rng.choice(SIZES)] * 2, snell.f32))
    pool += [state] * (rng.random() < 0.3)
    for _ in range(rng.randint(2, 9)):
        x = pool[-1] if rng.random() < 0.7 else rng.choice(pool)
        step = rng.choice([_view, _view, _elementwise, _reduction, _reduction, _indexing])
        with contextlib.suppress(snell.GraphError):  # such as a transpose of one dim
            y = step(s, x, pool if step is _elementwise else rng.randrange(x.ndim))
            pool += [y] * (product(y.shape).hi <= LARGEST and 0 < y.ndim <= 5)
    updates = [x for x in pool if x.shape == state.shape and x.dtype == state.dtype]
    s.graph.update(state, rng.choice([*updates, state.T, small(state + 1)]))
    last = pool[-1].float()
    s.graph.output(
        "last", rng.choice([pool[-1], pool[-1], last.softmax(-1), last.sin() * last.tanh()])
    )
    s.graph.output("other", rng.choice(pool))
    return s


def random_step(schedule, rng):
    stage = rng.choice(schedule.stages)
    axes, loops = (
        [axis.name for axis in stage.span] or ["none"],
        [loop.name for loop in stage.loops],
    )
    owner = rng.choice(schedule.stages)
    row = rng.choice(schedule.hardware.instructions).name
    shuffled = sorted(stage.loops, key=lambda loop: (not loop.rolled, rng.random()))
    rolled = [loop.name for loop in stage.loops if loop.rolled]
    places = ["", *(loop.name for loop in owner.loops)]
    widths = [2, 4, 16, *[schedule.hardware.lanes] * 3]
    rewrite, name, *arguments = rng.choice([
        (rewrites.split, stage.name, rng.choice(axes), rng.choice([2, 3, 4, 6, 8, 16, 24, 32])),
        (rewrites.split, stage.name, rng.choice(axes), rng.choice([2, 4, 8, 16])),
        (rewrites.reorder, stage.name, *(loop.name for loop in shuffled)),
        (cpu_rewrites.unroll, stage.name, *rolled[-1:]),
        (cpu_rewrites.split_reduction, stage.name, *(rolled[-1:] or ["none"])),
        (cpu_rewrites.vectorise, stage.name, rng.choice(axes), rng.choice(widths)),
        (rewrites.parallelise, ROOT, *loops[: rng.randint(1, 2)]),
        (cpu_rewrites.use, stage.name, row, axes[-1], rng.randint(0, 1), rng.choice(axes)),
        (cpu_rewrites.vectorise_as_read, stage.name),
        (cpu_rewrites.offset, stage.name, rng.randint(0, 1), rng.choice([3, 128])),
        (cpu_rewrites.stage_tile, stage.name, rng.randint(0, 2)),
        (rewrites.compute_at, stage.name, owner.name, rng.choice(places)),
        (cpu_rewrites.store_vectors, stage.name),
        (cpu_rewrites.stream, stage.name),
        (cpu_rewrites.chunk, stage.name, axes[-1], rng.choice([2, 3, 8, 16, 32])),
        (cpu_rewrites.prefetch, stage.name, rng.choice(schedule.kernel.buffers).name, 256),
        (cpu_rewrites.prefetch_panel, stage.name, rng.randint(0, 1), rng.choice(axes), 3),
    ])  # fmt: skip
    return Step(rewrite, name, tuple(arguments))


def copies(schedule):
    return sum(
        math.prod(_steps(stage, loop) for loop in stage.loops if not loop.rolled)
        * 2 ** sum(loop.rolled and loop.step > 1 for loop in stage.loops)
        for stage in schedule.stages
    )


def _steps(stage, loop):
    outer = [x.step for x in stage.loops if x.axis == loop.axis and x.step > loop.step]
    return math.ceil(min(outer, default=loop.axis.extent.hi) / loop.step)


def work(schedule):
    """Steps in all, counting those that a careless placement repeats."""
    total = 0
    for stage in schedule.stages:
        path = schedule.placement(stage.name).path
        repeats = (
            _steps(schedule[name], loop)
            for name, depth in path
            for loop in schedule[name].loops[depth - 1 : depth] * (depth > 0)
            if loop.axis not in set(stage.axes) - schedule.placement(stage.name).whole
        )
        total += math.prod(repeats) * math.prod(axis.extent.hi for axis in stage.span)
    return total


def random_schedule(kernel, scheduler, rng):
    """For a CPU: a point of the search's own space, or any legal rewrites of the naive nest."""
    if rng.random() < 0.3:
        return random_candidate(kernel, scheduler, rng).schedule
    schedule = CpuSchedule.naive(kernel, scheduler.hardware)
    for _ in range(15 * len(schedule.stages)):
        with contextlib.suppress(IllegalError):
            changed = schedule.replayed([random_step(schedule, rng)])
            quick = copies(changed) < 100 and work(changed) <= max(work(schedule), 3e7)
            schedule = changed if quick else schedule
    return schedule


def is_sane(schedule, scheduler):
    """A stage in a careless place may be computed thousands of times, and take minutes to test."""
    first = propose(schedule.kernel, scheduler).schedule
    return sum(scheduler.counts(schedule)) < 30 * sum(scheduler.counts(first))


def random_candidate(kernel, scheduler, rng):
    """A legal one. As in a search, most of its options are likely ones, and any may be taken."""

    def draw(options):
        is_any = rng.random() < 0.2 or not options.likely
        return rng.choice(options.ranked if is_any else options.ranked[: options.likely])

    first = propose(kernel, scheduler)
    for _ in range(20):
        with contextlib.suppress(IllegalError):
            choices = {name: draw(options) for name, options in first.space.items()}
            found = propose(kernel, scheduler, choices)
            opened = {name: draw(x) for name, x in found.space.items() if name not in choices}
            found = propose(kernel, scheduler, choices | opened) if opened else found
            if is_sane(found.schedule, scheduler) and compiles_soon(found.schedule):
                return found
    return first


def compiles_soon(schedule):
    """Lavapipe takes minutes over a shader whose threads hold far more than their registers."""
    if not schedule.hardware.name.startswith("webgpu"):
        return True
    return registers.needed(schedule) <= schedule.hardware.registers


def force(patch, schedules):
    """Have these kernels built with these schedules, which no decisions need give."""
    honest = Builder.schedule
    patch.setattr(Builder, "schedule", lambda own, x: schedules.get(x) or honest(own, x))


def scramble(patch, graph, target, rng, form, share):
    """Give a graph random plans and schedules, as if a search had found them.

    `share` is of the values whose place in the plan is forced.
    """
    builder = compiling.builder(target)
    patch.setattr(Records, "report_unfit", lambda *_: None)  # most of these names are unused
    names = [f"v{n}{x}" for n in range(300) for x in ("", *(f".{m}" for m in range(6)))]
    for key in compiling.executable(graph, target).plans:
        forced = {name: rng.choice(list(Action)) for name in names if rng.random() < share}
        builder.records.put(key, Record(forced | {"form": form}))
    kernels, scheduler = compiling.executable(graph, target).kernels, builder.scheduler
    if isinstance(scheduler, CpuScheduler):
        force(patch, {kernel: random_schedule(kernel, scheduler, rng) for kernel in kernels})
    else:
        force(patch, {x: random_candidate(x, scheduler, rng).schedule for x in kernels})
