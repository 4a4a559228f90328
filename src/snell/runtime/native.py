"""The `cpu` device: loads weights into their layouts, and runs compiled kernels."""

import math
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from typing import Self

import numpy as np

from snell.backends.cpu.pool import BAD_INDEX, Binary, Fault, Job, Pool
from snell.compiler.assemble import Assembly, Named
from snell.compiler.executable import Entry, Executable
from snell.compiler.kernel import Kernel
from snell.errors import DivisionError, OutOfRangeError, SnellError
from snell.ir.dtypes import Array
from snell.ir.graph import Data, Op
from snell.ir.symbolic import Var
from snell.runtime import memory
from snell.runtime.arrays import is_zero
from snell.runtime.builder import Builder


class Native:
    def __init__(
        self, executable: Executable, weights: Mapping[str, Data], builder: Builder
    ) -> None:
        self.executable, self.buffers, self.builder = executable, executable.buffers, builder
        held = (x.nbytes.hi for key, x in self.buffers.items() if key.kind is Op.WEIGHT)
        memory.require(sum(held), "the weights")
        self.binaries: Mapping[Kernel, Binary] = builder.kernels(executable.kernels)
        self.pool, self.threads = builder.pool(), builder.hardware.threads
        self.stored: dict[Named, Array] = {}
        self.blank: set[Named] = set()  # states that are known to be all zeros
        self._forget_calls()
        self._load_weights(weights)

    def _forget_calls(self) -> None:
        self.calls: dict[int, _Call] = {}
        self.arena = self.scratch = np.empty(0, np.uint8)

    def _load_weights(self, weights: Mapping[str, Data]) -> None:
        """One at a time and the largest first, so that copies in flight don't raise the peak."""

        def keep(name: str, array: Array) -> None:
            buffer = self.buffers[key := Named(Op.WEIGHT, name)]
            self.stored[key] = memory.allocate(buffer.nbytes.hi)
            buffer.layout.pack(array, self.stored[key])

        def size(names: Iterable[str]) -> int:
            return sum(math.prod(weights[name].shape) for name in names)

        for step in sorted(self.executable.preparations, key=lambda x: -size(x.inputs.values())):
            inputs = {
                x: np.require(weights[name], None, ["C", "A", "E"])
                for x, name in step.inputs.items()
            }
            results = self._run(step.entry, inputs, ())
            inputs.clear()
            for output, name in step.outputs.items():
                keep(name, results.pop(output))
        self._forget_calls()
        for name in sorted(weights, key=lambda name: -size([name])):
            if Named(Op.WEIGHT, name) in self.buffers:
                keep(name, np.asarray(weights[name]))

    def run(self, entry: str, inputs: Mapping[str, Array], dims: Sequence[int]) -> dict[str, Array]:
        self.blank.clear()
        return self._run(self.executable.entries[entry], inputs, dims)

    def _run(
        self, entry: Entry, inputs: Mapping[str, Array], dims: Sequence[int]
    ) -> dict[str, Array]:
        assembly = assembly_for(entry, dims)
        if (call := self.calls.get(id(assembly))) is None:
            call = self.calls[id(assembly)] = _Call(assembly, self.binaries, self.stored)
        job = call.job
        if call.grow(dims) > len(self.arena):
            self.arena = memory.reserve(call.arena_bytes)
        if job.scratch_bytes * self.threads > len(self.scratch):
            self.scratch = memory.reserve(job.scratch_bytes * self.threads)
        call.place(self.arena)
        sizes, outputs = dict(zip(entry.dims, dims, strict=True)), {}
        for name, (symbolic, dtype) in entry.outputs.items():
            shape = [size.evaluate(sizes) for size in symbolic]
            data = memory.allocate(math.prod(shape) * dtype.itemsize)
            outputs[name] = data.view(dtype.numpy).reshape(shape)
        for number, slot in call.passed:
            job.memory[number] = memory.address((inputs if slot.kind else outputs)[slot.name])
        job.dims[:] = list(dims)
        if fault := Pool.shared(self.pool, self.threads).run(job, memory.address(self.scratch)):
            raise _explain(fault, assembly, sizes)
        return outputs

    def read(self, state: str) -> Array:
        buffer = self.buffers[key := Named(Op.STATE, state)]
        return buffer.layout.unpack(
            self.stored[key], [size.lo for size in buffer.shape], buffer.dtype
        )

    def write(self, state: str, value: Array) -> None:
        buffer = self.buffers[key := Named(Op.STATE, state)]
        data = memory.reserve(buffer.nbytes.hi)
        if is_zero(value):
            self.blank.add(key)
        else:
            self.blank.discard(key)
            buffer.layout.pack(value, data)
        self.stored[key] = data
        self.calls.clear()

    def clone(self) -> Self:
        twin = copy(self)
        twin.stored = {
            key: self._copy(key) if key.kind is Op.STATE else x for key, x in self.stored.items()
        }
        twin.blank = set(self.blank)
        twin._forget_calls()
        return twin

    def _copy(self, key: Named) -> Array:
        data = self.stored[key]
        return memory.reserve(len(data)) if key in self.blank else memory.sparse_copy(data)


def assembly_for(entry: Entry, dims: Sequence[int]) -> Assembly:
    return next(
        x
        for x in entry.assemblies
        if all(d.lo <= n <= d.hi for d, n in zip(x.dims, dims, strict=True))
    )


class _Call:
    """An assembly, ready to run."""

    def __init__(
        self, assembly: Assembly, binaries: Mapping[Kernel, Binary], stored: Mapping[Named, Array]
    ) -> None:
        waves = [[(binaries[x.kernel], x.slots) for x in wave] for wave in assembly.waves]
        self.assembly, self.job = assembly, Job(waves, len(assembly.slots), len(assembly.dims))
        self.passed: list[tuple[int, Named]] = []
        self.room: list[int] | None = None  # the largest dims that the offsets allow for
        self.arena_bytes, self.base = 0, 0
        for number, slot in enumerate(assembly.slots):
            if isinstance(slot, Named) and slot in stored:
                self.job.memory[number] = memory.address(stored[slot])
            elif isinstance(slot, Named):
                self.passed.append((number, slot))

    def grow(self, dims: Sequence[int]) -> int:
        """The arena's size. Dims are rounded up to a power of two, so that it seldom changes."""
        if self.room is None or any(n > room for n, room in zip(dims, self.room, strict=True)):
            self.room = [
                min(1 << (n - 1).bit_length(), x.hi)
                for n, x in zip(dims, self.assembly.dims, strict=True)
            ]
            (self.offsets, self.arena_bytes), self.base = self.assembly.arena(self.room), 0
        return self.arena_bytes

    def place(self, arena: Array) -> None:
        if self.arena_bytes and self.base != (base := memory.address(arena)):
            for number, offset in self.offsets.items():
                self.job.memory[number] = base + offset
            self.base = base


def _explain(fault: Fault, assembly: Assembly, sizes: Mapping[Var, int]) -> SnellError:
    suspects = [call for wave in assembly.waves for call in wave][fault.launch].suspects
    if fault.kind == BAD_INDEX:
        lines = [x for x, shape in suspects if fault.size in (n.evaluate(sizes) for n in shape)]
        error: type[SnellError] = OutOfRangeError
        message = f"index {fault.index} is out of range for size {fault.size}"
    else:
        lines = [line for line, shape in suspects if not shape]
        error, message = DivisionError, "integer division by zero"
    return error(message + "\n  " + "\n  or ".join(dict.fromkeys(lines)))
