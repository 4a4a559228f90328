"""A whole device from outside the package, which interprets each kernel one element at a time.

It knows sums, maxima and element-wise operations, in plain layouts. `ToyBackend` is the least that
runs programs, and `TimedToyBackend` adds what a search needs.
"""

import copy
import functools
import itertools
import math
import time
from dataclasses import dataclass

import numpy as np

from snell.backends.backend import Backend
from snell.backends.builder import Builder
from snell.compiler.estimates import typical_size
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.terms import Apply, Const, Index, Load, Reduce
from snell.compiler.link.executable import Named
from snell.ir import reference
from snell.ir.graph import Op
from snell.runtime import calls
from snell.runtime.engine import CompiledEngine
from snell.schedulers.hardware import Hardware
from snell.tuning.fixtures import Fixture
from snell.tuning.roofline import Roofline
from snell.tuning.worker import Worker

CYCLES_PER_TERM = 10_000  # of Python


@dataclass(frozen=True)
class Loops:
    """A schedule, and also what runs: a kernel with its loops in some order."""

    kernel: Kernel
    order: tuple

    @property
    def label(self):
        return f"{self.kernel.key} {self.order}"

    def __str__(self):
        return f"loops over {', '.join(x.name for x in self.order)}"

    def run(self, arrays, dims):
        for at in steps(self.order, dims):
            for store in self.kernel.stores:
                target, index = arrays[store.buffer], place(store, at)
                value = evaluate(store.value, arrays, at)
                if store.combiner:
                    value = reference.UFUNCS[store.combiner](target[index], value)
                target[index] = value


def steps(axes, at):
    for values in itertools.product(*(range(x.extent.evaluate(at)) for x in axes)):
        yield at | dict(zip(axes, values, strict=True))


def place(access, at):
    return tuple(x.evaluate(at) for x in access.index)


def evaluate(term, arrays, at):
    match term:
        case Const():
            value = term.value
        case Index():
            value = term.expr.evaluate(at)
        case Load():
            value = arrays[term.buffer][place(term, at)]
        case Apply():
            args = [evaluate(x, arrays, at) for x in term.args]
            value = reference.elementwise(term.op, term.dtype, args, term.attrs)
        case Reduce():
            values = [evaluate(term.body, arrays, x) for x in steps(term.axes, at)]
            value = reference.UFUNCS[term.combiner].reduce(values)
    return np.asarray(value, term.dtype.numpy)


class ToyWorkload:
    parts = (1,)

    def __init__(self, kernel):
        self.serial = self.volume(kernel.all_axes) * len(kernel.terms) * CYCLES_PER_TERM
        self.cycles = self.serial

    def volume(self, axes):
        return math.prod(typical_size(x.extent) for x in axes)


class ToyScheduler:
    hardware = Hardware("toy", lanes=1, registers=1, threads=1, private_cache=0)
    wave_cycles = 0

    def workload(self, kernel):
        return ToyWorkload(kernel)

    def mask_summaries(self, kernel, earlier):
        return {"computed": [kernel]}

    def operand_copies(self, kernel):
        return {"none": [kernel]}

    def arrange(self, kernels, given):
        return list(kernels), {}

    def weight_layout(self, weight):
        return weight.layout

    def follow_layouts(self, kernel):
        return kernel

    def schedule(self, kernel, decisions):
        orders = {"as written": kernel.axes}
        if len(kernel.axes) > 1 and not kernel.ordered:
            orders["reversed"] = kernel.axes[::-1]
        return Loops(kernel, orders[decisions.choose("order", orders)])

    def counts(self, schedule):
        return [self.workload(schedule.kernel).serial]


class ToyEngine(CompiledEngine):
    def __init__(self, executable, code, weights):
        self.executable, self.code, self.held = executable, code, {}
        for name in calls.plain_weights(executable, weights):
            self.held[Named(Op.WEIGHT, name)] = np.array(weights[name], order="C")
        for step, inputs in calls.preparations(executable, weights):
            for output, array in self._run(step.entry, inputs, ()).items():
                self.held[Named(Op.WEIGHT, step.outputs[output])] = array
        if executable.setup:
            for key, x in executable.buffers.items():
                self.held.setdefault(key, np.zeros([n.lo for n in x.shape], x.dtype.numpy))
            self._run(executable.setup, {}, ())

    def run(self, entry, inputs, dims):
        return self._run(self.executable.entries[entry], inputs, dims)

    def _run(self, entry, inputs, dims):
        sizes = dict(zip(entry.dims, dims, strict=True))
        outputs = {
            name: np.empty([x.evaluate(sizes) for x in shape], dtype.numpy)
            for name, (shape, dtype) in entry.outputs.items()
        }
        assembly = calls.assembly_for(entry, dims)
        own = dict(zip(assembly.dims, dims, strict=True))
        named = self.held | {Named(Op.INPUT, name): x for name, x in inputs.items()}
        named |= {Named(None, name): x for name, x in outputs.items()}
        memory = [
            named[slot]
            if isinstance(slot, Named)
            else np.empty(slot.nbytes.evaluate(own), np.uint8)
            for slot in assembly.slots
        ]
        for call in assembly.calls:
            arrays = {
                buffer: np.ndarray(
                    [x.evaluate(own) for x in buffer.shape], buffer.dtype.numpy, memory[slot]
                )
                for buffer, slot in zip(call.kernel.buffers, call.slots, strict=True)
            }
            self.code[call.kernel].run(arrays, own)
        return outputs

    def read(self, state):
        return self.held[Named(Op.STATE, state)].copy()

    def write(self, state, value):
        self.held[Named(Op.STATE, state)] = np.array(value, order="C")

    def weight(self, name):
        return self.held[Named(Op.WEIGHT, name)]

    def clone(self):
        twin = copy.copy(self)
        twin.held = {key: x.copy() if key.kind is Op.STATE else x for key, x in self.held.items()}
        return twin


class ToyBuilder(Builder):
    def __init__(self, cache):
        super().__init__(ToyScheduler(), cache, toolchain="toy 1")

    def source(self, schedule):
        return f"{schedule}\n{schedule.kernel}"

    def kernels(self, kernels):
        return {kernel: self.schedule(kernel) for kernel in kernels}

    def load(self, executable, weights, origin):
        return ToyEngine(executable, self.kernels(executable.kernels), weights)


class ToyBackend(Backend):
    def builder(self, settings):
        return ToyBuilder(settings.open_cache())


class ToyWorker(Worker):
    def problem(self, fixture, binary):
        arrays = {buffer: x.copy() for buffer, x in fixture.arrays.items()}
        binary.run(arrays, dict(fixture.dims))
        return fixture.outlier(arrays)

    def stage(self, kernel, scene):
        arrays = Fixture(kernel, scene.dims, "timing", given=scene.given).arrays
        arrays = {buffer: x.copy() for buffer, x in arrays.items()}

        def sample(binary, repeats):
            start = time.perf_counter()
            for _ in range(repeats):
                binary.run(arrays, dict(scene.dims))
            return (time.perf_counter() - start) / repeats

        return lambda binary, repeats: functools.partial(sample, binary, repeats)

    def probe(self, binary, hardware):
        return Roofline(peak=1e6, memory=1e7, shared_cache=1e7, core_cache=1e7, core_bytes=0)


class TimedToyBuilder(ToyBuilder):
    can_time = True

    def candidates(self, schedules, cache):
        return schedules

    def worker(self, cold):
        return functools.partial(ToyWorker, cold)


class TimedToyBackend(Backend):
    def builder(self, settings):
        return TimedToyBuilder(settings.open_cache())
