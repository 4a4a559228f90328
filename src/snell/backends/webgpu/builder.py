"""Prints kernels for an adapter, whose driver compiles each when it first runs; and tries them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from snell.backends.gpu.builder import SOFTWARE_SLOWDOWN, GpuBuilder
from snell.backends.gpu.engine import require_room
from snell.backends.gpu.worker import CACHED_BYTES, GpuWorker, Launches
from snell.backends.webgpu import printer
from snell.backends.webgpu.adapters import open_device
from snell.backends.webgpu.engine import WebGpuEngine
from snell.backends.webgpu.job import Job
from snell.backends.webgpu.shaders import SOURCES, Part, shader
from snell.backends.webgpu.target import THREADS
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.link.executable import Executable
from snell.errors import memory_size
from snell.ir.graph import Data
from snell.ir.symbolic import as_expr
from snell.schedulers.gpu.schedule import GpuSchedule
from snell.schedulers.gpu.scheduler import GpuScheduler
from snell.schedulers.hardware import Hardware
from snell.schedulers.schedule import Schedule
from snell.store.cache import Cache
from snell.store.weight_cache import Origin
from snell.tuning.fixtures import COLD_BYTES
from snell.tuning.roofline import Roofline

PROBE_STEPS = 16 * 2048  # multiply-adds in each thread of peak.wgsl


class WebGpuBuilder(GpuBuilder[Part]):
    can_loop = True

    def __init__(self, name: str, cache: Cache) -> None:
        self.name, self.device = name, open_device(name)
        super().__init__(GpuScheduler(self.device.target.hardware()), cache, "wgsl")
        if self.device.target.is_software:
            self.slowdown = SOFTWARE_SLOWDOWN

    def source(self, schedule: Schedule[Any]) -> str:
        part = _part(schedule)
        return shader(part, [({name: 0}, 1) for name in part.names], 0, self.device.target)[0]

    def description(self) -> dict[str, Any]:
        device, target = self.device, self.device.target
        room = f"{device.bindings} bindings of {memory_size(device.piece)}"
        features = [
            *target.features,
            "dot4I8Packed",
            f"{target.shared_bytes >> 10} KiB shared",
            room,
        ]
        return {"model": device.name + ", in software" * target.is_software, "features": features}

    def kernels(self, kernels: Sequence[Kernel]) -> dict[Kernel, Part]:
        return self.printed(kernels, _part)

    def candidates(self, schedules: Sequence[Schedule[Any]], cache: Cache) -> list[Part]:
        return [_part(x) for x in schedules]

    def load(
        self, executable: Executable, weights: Mapping[str, Data], origin: Origin | None
    ) -> WebGpuEngine:
        require_room(executable, self.device)
        return WebGpuEngine(executable, self.kernels(executable.kernels), weights, self.device)

    def relink(self, engine: WebGpuEngine, executable: Executable) -> WebGpuEngine:
        return engine.running(executable, self.kernels(executable.kernels))

    def worker(self, cold: bool) -> Callable[[], "WebGpuWorker"]:
        return functools.partial(WebGpuWorker, self.name, cold)

    def probe(self) -> Part:
        blocks = self.hardware.threads * (4 if self.device.target.is_software else 64)
        return Part(SOURCES["peak"], Kernel((), ()), THREADS, blocks, as_expr(blocks))


def _part(schedule: Schedule[Any]) -> Part:
    assert isinstance(schedule, GpuSchedule)
    return printer.part(schedule)


class WebGpuWorker(GpuWorker[Part]):
    def __init__(self, name: str, cold: bool) -> None:
        super().__init__(open_device(name), cold)

    def new_job(self, launches: Launches[Part], slots: int, dims: int) -> Job:
        return Job(self.device, launches, slots, dims)

    def probe(self, binary: Part, hardware: Hardware) -> Roofline:
        with (device := self.device).current():
            job, unused = self.new_job([(binary, ())], 0, 0), device.allocate(0)
            seconds = min(device.seconds(lambda: job.run(unused)) for _ in range(4))
            far = self.bandwidth(COLD_BYTES, 4)
            near = max(self.bandwidth(CACHED_BYTES, 32), far)
        steps = binary.blocks * binary.threads * PROBE_STEPS / hardware.lanes
        return Roofline(steps / seconds, far, near, near, 0)
