"""Runs each call of a program as one submission, unless it has loops."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from snell.backends.gpu.engine import GpuEngine, Memory
from snell.backends.webgpu.device import Device
from snell.backends.webgpu.job import Job
from snell.backends.webgpu.shaders import Part
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.link.arena import Transient
from snell.compiler.link.executable import Assembly, Entry, Executable, Named, Preparation
from snell.ir.dtypes import Array
from snell.ir.graph import Data, Op
from snell.ir.symbolic import Var
from snell.runtime import calls, loops


class WebGpuEngine(GpuEngine):
    def __init__(
        self,
        executable: Executable,
        code: Mapping[Kernel, Part],
        weights: Mapping[str, Data],
        device: Device,
    ) -> None:
        super().__init__(executable, device)
        self.code = code
        self._load_weights(weights)

    def _forget_calls(self) -> None:
        self.pools, self.jobs = {}, dict[int, tuple[Job, calls.Arena]]()

    def _prepared(self, step: Preparation, inputs: Mapping[str, Array]) -> dict[str, Memory]:
        results = self._run(step.entry, inputs, ()).items()
        return {name: self._packed(Named(Op.WEIGHT, step.outputs[name]), x) for name, x in results}

    def _set_up(self, entry: Entry) -> None:
        self._run(entry, {}, ())

    def run(self, entry: str, inputs: Mapping[str, Array], dims: Sequence[int]) -> dict[str, Array]:
        with self.device.current():
            return self._run(self.executable.entries[entry], inputs, dims)

    def _run(
        self, entry: Entry, inputs: Mapping[str, Array], dims: Sequence[int]
    ) -> dict[str, Array]:
        assembly, device = calls.assembly_for(entry, dims), self.device
        order = assembly.calls
        if id(assembly) not in self.jobs:
            launches = [(self.code[x.kernel], x.slots) for x in order]
            self.jobs[id(assembly)] = (
                Job(device, launches, len(assembly.slots), len(dims)),
                calls.Arena(assembly),
            )
        (job, arena), sizes = self.jobs[id(assembly)], dict(zip(entry.dims, dims, strict=True))
        shapes = {
            name: [x.evaluate(sizes) for x in shape] for name, (shape, _) in entry.outputs.items()
        }
        nbytes = {
            name: math.prod(shapes[name]) * x.itemsize for name, (_, x) in entry.outputs.items()
        }
        arena.grow(dims)
        # A kernel can't read one part of a buffer and write another, so each offset has its own.
        own, needs = dict(zip(assembly.dims, dims, strict=True)), dict[object, int]()
        keys: list[Any] = [arena.offsets.get(n, slot) for n, slot in enumerate(assembly.slots)]
        for key, slot in zip(keys, assembly.slots, strict=True):
            if isinstance(slot, Transient):
                needs[key] = max(needs.get(key, 0), slot.nbytes.evaluate(own))
            elif slot not in self.buffers:
                needs[key] = inputs[slot.name].nbytes if slot.kind else nbytes[slot.name]
        pooled = {key: self._pool(key, size, "the values of a call") for key, size in needs.items()}
        job.memory, job.dims = [pooled.get(key) or self._held(key) for key in keys], list(dims)
        for name, array in inputs.items():
            if memory := pooled.get(Named(Op.INPUT, name)):
                device.upload(array, memory)
        job.begin(self._pool("scratch", job.scratch_bytes, "the kernels' tiles"))
        self._drive(job, assembly, sizes)
        return {
            name: device.download(self._pool(Named(None, name), nbytes[name], name), nbytes[name])
            .view(dtype.numpy)
            .reshape(shapes[name])
            for name, (_, dtype) in entry.outputs.items()
        }

    def _drive(self, job: Job, assembly: Assembly, sizes: Mapping[Var, int]) -> None:
        device, order, route = self.device, assembly.calls, loops.stretches(assembly)
        spans = loops.launches(route, assembly, [1] * len(order))

        def start(stretches: list[int]) -> None:
            job.submit(n for stretch in stretches for n in spans[stretch])

        def wait() -> None:
            if fault := job.fault():
                raise calls.explained(fault, order, sizes)

        def is_set(slot: int) -> bool:
            wait()
            return bool(device.download(job.memory[slot], 1)[0])

        loops.drive(route, sizes, start, is_set, wait)
        if device.target.is_software or any(x.kernel.can_fail for x in order):
            wait()
