"""Keeps a program's weights and state on a GPU, and runs each call as CUDA graphs."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from snell.backends.cuda.arrays import GpuArray
from snell.backends.cuda.device import Device, Memory
from snell.backends.cuda.job import Binary, Job
from snell.backends.cuda.printer import Part
from snell.backends.cuda.targets import VECTOR_BYTES
from snell.backends.gpu.engine import GpuEngine, is_plain
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.link.executable import Assembly, Call, Entry, Executable, Named, Preparation
from snell.errors import ArgumentError
from snell.ir.dtypes import Array
from snell.ir.graph import Data, Op
from snell.ir.symbolic import Var
from snell.runtime import arrays, calls, dlpack, loops
from snell.runtime.dlpack import Borrowed

MOST_PARTS = 8  # in one launch
SMALL_INPUT = 16 << 10  # bytes. Up to here, starting a copy takes longer than the copy


def launches(assembly: Assembly, parts: Mapping[Kernel, Part]) -> list[list[Call]]:
    """A wave's kernels share a launch if their blocks are alike."""
    found: list[list[Call]] = []
    for wave in assembly.waves:
        groups: dict[object, list[Call]] = {}
        for call in wave:
            part = parts[call.kernel]
            kind = (
                object() if part.gemm or part.scratch_bytes else (part.threads, part.uses_matrices)
            )
            if kind not in groups or len(groups[kind]) == MOST_PARTS:
                found.append([])
                groups[kind] = found[-1]
            groups[kind].append(call)
    return found


def all_launches(executable: Executable, parts: Mapping[Kernel, Part]) -> list[tuple[Part, ...]]:
    """Each is compiled as one binary."""
    assemblies = (x for entry in executable.all_entries for x in entry.assemblies)
    groups = (group for assembly in assemblies for group in launches(assembly, parts))
    return [tuple(parts[call.kernel] for call in group) for group in groups]


class CudaEngine(GpuEngine):
    def __init__(
        self,
        executable: Executable,
        parts: Mapping[Kernel, Part],
        binaries: Mapping[tuple[Part, ...], Binary],
        weights: Mapping[str, Data],
        device: Device,
        tf32: bool,
    ) -> None:
        super().__init__(executable, device)
        self.code, self.binaries, self.tf32 = parts, binaries, tf32
        self._load_weights(weights)

    def launches(self, assembly: Assembly) -> int:
        return len(launches(assembly, self.code))

    def _forget_calls(self) -> None:
        self.calls: dict[int, _Call] = {}
        self.pools = {}
        self.borrowed: deque[tuple[Any, object]] = deque()  # inputs, each kept until its event
        weakref.finalize(self, _give_back, self.device, self.borrowed, wait=True).atexit = False

    def _prepared(self, step: Preparation, inputs: Mapping[str, Array]) -> dict[str, Memory]:
        found = {}
        for output, result in self._run(step.entry, inputs, (), resident=True).items():
            key = Named(Op.WEIGHT, step.outputs[output])
            as_it_is = is_plain(self.buffers[key])
            found[output] = result._memory if as_it_is else self._packed(key, np.asarray(result))
        return found

    def _set_up(self, entry: Entry) -> None:
        self._run(entry, {}, (), resident=True)

    def adopt(self, value: Any, what: str) -> Borrowed | None:
        if not dlpack.is_on_gpu(value):
            return None
        found = arrays.borrow(value, int(self.device.stream), what)
        if found.ordinal != self.device.ordinal:
            raise ArgumentError(
                f"{what} is on cuda:{found.ordinal}, and the program on cuda:{self.device.ordinal}"
            )
        if not found.is_contiguous:
            raise ArgumentError(f"{what} is a strided view on the GPU; make it contiguous first")
        return found

    def run(self, entry: str, inputs: Mapping[str, Any], dims: Sequence[int]) -> dict[str, Any]:
        """If any input is on the GPU, the results stay there."""
        resident = any(isinstance(x, Borrowed) for x in inputs.values())
        with self.device.current():
            return self._run(self.executable.entries[entry], inputs, dims, resident)

    def _address(self, slot: Named, value: Array | Borrowed) -> int:
        """Kernels load vectors, so an input that isn't aligned for them is copied."""
        if isinstance(value, Borrowed) and value.address % VECTOR_BYTES == 0 and value.nbytes:
            return value.address
        address: int = self._pool(slot, value.nbytes, str(slot)).address
        if isinstance(value, Borrowed):
            self.device.copy(value.address, address, value.nbytes)
        else:
            self.device.upload(value, address)
        return address

    def _sent_together(self, inputs: Mapping[str, Any]) -> dict[str, int]:
        """The addresses of the small inputs that are on the host, which go in one copy."""
        starts, data = {}, bytearray()
        for name, value in inputs.items():
            if isinstance(value, np.ndarray) and value.nbytes <= SMALL_INPUT:
                starts[name] = len(data)
                data += value.tobytes() + bytes(VECTOR_BYTES - value.nbytes % VECTOR_BYTES)
        address = self._pool("inputs", len(data), "the small inputs").address
        self.device.upload(np.frombuffer(data, np.uint8), address)
        return {name: address + start for name, start in starts.items()}

    def _run(
        self, entry: Entry, inputs: Mapping[str, Any], dims: Sequence[int], resident: bool
    ) -> dict[str, Any]:
        assembly, device = calls.assembly_for(entry, dims), self.device
        if (call := self.calls.get(id(assembly))) is None:
            call = self.calls[id(assembly)] = self._prepare(assembly)
        job, sizes, outputs = call.job, dict(zip(entry.dims, dims, strict=True)), {}
        arena = self._pool("arena", call.arena.grow(dims), "the values within a call")
        for number, address in call.arena.moved(arena.address).items():
            job.memory[number] = address
        for name, (symbolic, dtype) in entry.outputs.items():
            shape, slot = tuple(size.evaluate(sizes) for size in symbolic), Named(None, name)
            nbytes = math.prod(shape) * dtype.itemsize
            memory = (
                device.allocate(nbytes, str(slot))
                if resident
                else self._pool(slot, nbytes, str(slot))
            )
            outputs[name] = GpuArray(device, memory, shape, dtype)
        sent = self._sent_together(inputs)
        for number, slot in call.passed:
            if slot.kind:
                job.memory[number] = sent.get(slot.name) or self._address(slot, inputs[slot.name])
            else:
                job.memory[number] = outputs[slot.name]._memory.address
        job.dims[:] = dims
        call.run(self._pool("scratch", job.scratch_bytes, "the kernels' tiles").address, sizes)
        lent = [x for x in inputs.values() if isinstance(x, Borrowed)]
        call.check(sizes)
        if lent and outputs and len(lent) == len(inputs):
            self.borrowed.append((device.mark(), lent))
        else:  # nothing else would tell the caller when its inputs are free
            device.synchronise()
        _give_back(device, self.borrowed, wait=False)
        return outputs if resident else {name: np.asarray(x) for name, x in outputs.items()}

    def _prepare(self, assembly: Assembly) -> _Call:
        groups = launches(assembly, self.code)
        binaries = [self.binaries[tuple(self.code[x.kernel] for x in group)] for group in groups]
        call = _Call(assembly, groups, binaries, self.device, self.tf32)
        for number, slot in enumerate(assembly.slots):
            if isinstance(slot, Named) and slot.kind in (Op.WEIGHT, Op.STATE):
                call.job.memory[number] = self._held(slot).address
            elif isinstance(slot, Named):
                call.passed.append((number, slot))
        return call


class _Call:
    """An assembly, ready to run."""

    def __init__(
        self,
        assembly: Assembly,
        groups: Sequence[Sequence[Call]],
        binaries: Sequence[Binary],
        device: Device,
        tf32: bool,
    ) -> None:
        slots = [
            (binary, [call.slots for call in group])
            for binary, group in zip(binaries, groups, strict=True)
        ]
        self.route = loops.stretches(assembly)
        spans = loops.launches(self.route, assembly, list(map(len, groups)))
        self.order = [call for group in groups for call in group]
        is_setup = any(call.kernel.is_setup for call in self.order)
        counts = len(assembly.slots), len(assembly.dims)
        self.job = Job(device, slots, *counts, tf32, spans, is_setup)
        self.arena, self.passed = calls.Arena(assembly), list[tuple[int, Named]]()
        self.can_fail = any(call.kernel.can_fail for call in self.order)

    def run(self, scratch: int, sizes: Mapping[Var, int]) -> None:
        """It waits for the device only as `loops.drive` does."""
        job, device, graphs = self.job, self.job.device, self.job.prepare(scratch)

        def start(stretches: list[int]) -> None:
            job.start(graphs[n] for n in stretches)

        def wait() -> None:
            device.synchronise()
            self.check(sizes)

        def is_set(slot: int) -> bool:
            self.check(sizes)
            return bool(device.download(int(job.memory[slot]), 1)[0])

        try:
            loops.drive(self.route, sizes, start, is_set, wait)
        except BaseException:
            job.fault()  # the caller's arrays are then free, and the next call starts afresh
            raise

    def check(self, sizes: Mapping[Var, int]) -> None:
        if self.can_fail and (fault := self.job.fault()):
            raise calls.explained(fault, self.order, sizes)


def _give_back(device: Device, borrowed: deque[tuple[Any, object]], wait: bool) -> None:
    while borrowed:
        with device.current():
            event, api = borrowed[0][0], device.api
            if not wait and api.cuEventQuery(event)[0]:
                return
            api.cuEventSynchronize(event)
            api.cuEventDestroy(borrowed.popleft()[0])
