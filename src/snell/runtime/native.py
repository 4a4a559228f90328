"""The `cpu` device: loads weights into their layouts, and runs compiled kernels."""

import math
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Self

import numpy as np

from snell.backends.cpu.pool import BAD_INDEX, Binary, Fault, Job, Pool
from snell.compiler.assemble import Assembly, Named
from snell.compiler.kernel import Kernel
from snell.compiler.layout import Buffer, Layout, Role
from snell.compiler.pipeline import Entry, Executable
from snell.errors import DivisionError, OutOfRangeError, SnellError
from snell.ir.dtypes import Array
from snell.ir.graph import Node, Op
from snell.ir.symbolic import Var
from snell.runtime import memory
from snell.runtime.builder import Builder
from snell.runtime.engine import named


class Native:
    def __init__(self, executable: Executable, builder: Builder) -> None:
        self.executable, self.threads = executable, builder.hardware.threads
        functions = {name: entry.function for name, entry in executable.entries.items()}
        weights, states = named(functions, Op.WEIGHT), named(functions, Op.STATE)
        self.buffers = {
            Named(x.op, x.name): self._buffer(x) for x in (*weights.values(), *states.values())
        }
        memory.require(
            sum(self.buffers[Named(Op.WEIGHT, x)].nbytes.hi for x in weights), "the weights"
        )
        self.binaries: Mapping[Kernel, Binary] = builder.kernels(executable.kernels)
        self.pool = builder.pool()
        self.stored: dict[Named, Array] = {}
        self._forget_calls()
        self._load_weights(weights)

    def _buffer(self, node: Node) -> Buffer:
        layout = self.executable.layouts.get(
            (node.op, node.name), Layout.ordered(range(len(node.shape)))
        )
        return Buffer(node.name, node.shape, node.dtype, Role(node.op.name.lower()), layout)

    def _forget_calls(self) -> None:
        self.calls: dict[int, _Call] = {}
        self.arena = self.scratch = np.empty(0, np.uint8)

    def _load_weights(self, weights: Mapping[str, Node]) -> None:
        """One at a time and the largest first, so that the copies in flight don't raise the peak."""

        def keep(name: str, array: Array) -> None:
            buffer = self.buffers[key := Named(Op.WEIGHT, name)]
            self.stored[key] = memory.allocate(buffer.nbytes.hi)
            buffer.layout.pack(array, self.stored[key])

        for fold, entry in sorted(
            self.executable.folds, key=lambda x: -max(w.bits for w in x[0].weights)
        ):
            pairs = zip(entry.function.sources(Op.INPUT), fold.weights, strict=True)
            results = self._run(
                entry,
                {x.name: np.require(np.asarray(w.attrs[1]), None, "CA") for x, w in pairs},
                (),
            )
            for name, output in zip(fold.names, list(results), strict=True):
                keep(name, results.pop(output))
        self._forget_calls()
        for node in sorted(weights.values(), key=lambda node: -node.bits):
            if node.attrs[1] is not None:
                keep(node.name, np.asarray(node.attrs[1]))

    def run(self, entry: str, inputs: Mapping[str, Array], dims: Sequence[int]) -> dict[str, Array]:
        return self._run(self.executable.entries[entry], inputs, dims)

    def _run(
        self, entry: Entry, inputs: Mapping[str, Array], dims: Sequence[int]
    ) -> dict[str, Array]:
        assembly = next(
            x
            for x in entry.assemblies
            if all(d.lo <= n <= d.hi for d, n in zip(x.dims, dims, strict=True))
        )
        if (call := self.calls.get(id(assembly))) is None:
            call = self.calls[id(assembly)] = _Call(assembly, self.binaries, self.stored)
        job = call.job
        if call.grow(dims) > len(self.arena):
            self.arena = memory.reserve(call.arena_bytes)
        if job.scratch_bytes * self.threads > len(self.scratch):
            self.scratch = memory.reserve(job.scratch_bytes * self.threads)
        call.place(self.arena)
        sizes, outputs = dict(zip(entry.function.dims, dims, strict=True)), {}
        for name, node in entry.function.outputs.items():
            shape = [size.evaluate(sizes) for size in node.shape]
            data = memory.allocate(math.prod(shape) * node.dtype.itemsize)
            outputs[name] = data.view(node.dtype.numpy).reshape(shape)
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
        if not is_zero(value):
            buffer.layout.pack(value, data)
        self.stored[key] = data
        self.calls.clear()

    def clone(self) -> Self:
        twin = copy(self)
        twin.stored = {
            k: memory.sparse_copy(x) if k.kind is Op.STATE else x for k, x in self.stored.items()
        }
        twin._forget_calls()
        return twin


def is_zero(array: Array) -> bool:
    """Whether every bit is zero. An array that only repeats an element is answered at once."""
    distinct = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    return not distinct.view(f"u{array.itemsize}").any()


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
        """The arena's size. Dims are allowed for up to a power of two, so that it seldom changes."""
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
    region = [launch for wave in assembly.waves for launch in wave][fault.launch].region
    nodes = region.nodes if region else ()
    if fault.kind == BAD_INDEX:
        suspects = [x for x in nodes if x.op in (Op.GATHER, Op.SCATTER)]
        suspects = [
            x for x in suspects if fault.size in (n.evaluate(sizes) for n in x.args[0].shape)
        ]
        error: type[SnellError] = OutOfRangeError
        message = f"index {fault.index} is out of range for size {fault.size}"
    else:
        suspects = [x for x in nodes if x.op in (Op.DIV, Op.MOD) and x.dtype.is_integer]
        error, message = DivisionError, "integer division by zero"
    return error(message + "\n  " + "\n  or ".join(dict.fromkeys(node.origin for node in suspects)))
