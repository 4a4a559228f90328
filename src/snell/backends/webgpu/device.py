"""An adapter, its memory and its queue. What wgpu raises becomes one of snell's errors."""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import wgpu
from wgpu.backends.wgpu_native._ffi import lib

from snell.backends.webgpu.target import FEATURES, LIMITS, Target
from snell.errors import DeviceError, ResourceError, SnellError, memory_size
from snell.ir.dtypes import Array

LARGEST_PIECE = 1 << 30  # bytes
USES = "STORAGE|UNIFORM|COPY_SRC|COPY_DST|QUERY_RESOLVE"
_RANKS = {"DiscreteGPU": 0, "IntegratedGPU": 1, "CPU": 3}


def adapters() -> list[Any]:
    """The best first, and software last. OpenGL lacks too much."""
    found = (x for x in wgpu.gpu.enumerate_adapters_sync() if x.info["backend_type"] != "OpenGL")
    return sorted(found, key=lambda x: _RANKS.get(x.info["adapter_type"], 2))


class Memory:
    """So many bytes, in pieces that each fit a binding."""

    def __init__(self, pieces: list[Any], nbytes: int) -> None:
        self.pieces, self.nbytes = pieces, nbytes

    address = property(lambda self: self)


class Device:
    """If it is `bare`, it has only WebGPU's default limits, and no optional feature."""

    def __init__(self, adapter: Any, bare: bool, free_memory: Callable[[], int]) -> None:
        info, self.lock = adapter.info, threading.RLock()
        self.pipelines = weakref.WeakKeyDictionary[object, dict[str, Any]]()  # of each kernel
        self.name = f"{info['device']} on {info['backend_type']}"
        features = tuple(x for x in FEATURES if x in adapter.features and not bare)
        limits = LIMITS if bare else {name: adapter.limits[name] for name in LIMITS}
        binding, buffer, self.bindings, shared_bytes = map(int, limits.values())
        self.piece: int = 1 << min(binding, buffer, LARGEST_PIECE).bit_length() - 1
        self.target = Target(info["device"], info["adapter_type"], features, shared_bytes)
        # WebGPU doesn't say what is free, so that is known only where the memory is the host's.
        self.available = None if self.target.kind == "DiscreteGPU" else free_memory
        self.clock, self.passes = None, 0  # the timestamps, while a job is timed
        with self.current():
            wanted = {"required_features": features, "required_limits": limits}
            self.own = adapter.request_device_sync(**wanted)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        try:
            with self.lock:
                yield
        except (wgpu.GPUError, wgpu.GPUPipelineError, RuntimeError) as error:
            if isinstance(error, SnellError):
                raise
            cause = " ".join(str(error).split())[-500:]
            if isinstance(error, MemoryError) or "memory left" in cause:
                raise ResourceError(f"{self.name} has too little memory: {cause}") from None
            what = "was lost, with all that it held" if "lost" in cause else "failed"
            raise DeviceError(f"{self.name} {what}: {cause}") from None

    def require(self, nbytes: int, what: str, advice: str = "") -> None:
        if nbytes > 1 << 20 and self.available and (free := self.available()) < nbytes:
            sizes = f"{memory_size(nbytes)} of memory, and {self.name} has {memory_size(free)}"
            raise ResourceError(f"{what} would take {sizes}{advice}")

    def allocate(self, nbytes: int, what: str = "a buffer") -> Memory:
        """It starts as zeros."""
        self.require(whole := max(nbytes + 15, 16) & -16, what)
        sizes = (min(whole - at, self.piece) for at in range(0, whole, self.piece))
        return Memory([self.own.create_buffer(size=x, usage=USES) for x in sizes], nbytes)

    zeros = allocate

    def upload(self, array: Array, address: Memory) -> None:
        data = np.ravel(array).view(np.uint8)
        data = np.pad(data, (0, -len(data) % 4)) if len(data) % 4 else data
        for piece, at in zip(address.pieces, range(0, len(data), self.piece), strict=False):
            self.own.queue.write_buffer(piece, 0, data[at : at + self.piece])

    def holding(self, array: Array) -> Memory:
        self.upload(array, memory := self.allocate(array.nbytes))
        return memory

    def download(self, address: Memory, nbytes: int) -> Array:
        pairs = zip(address.pieces, range(max(nbytes + 3, 4) & -4, 0, -self.piece), strict=False)
        parts = (self.own.queue.read_buffer(x, 0, min(left, x.size)) for x, left in pairs)
        return np.concatenate([np.frombuffer(x, np.uint8) for x in parts])[:nbytes]

    @contextlib.contextmanager
    def commands(self) -> Iterator[Any]:
        yield (encoder := self.own.create_command_encoder())
        self.own.queue.submit([encoder.finish()])

    def copy(self, source: Memory, target: Memory, nbytes: int) -> None:
        with self.commands() as encoder:
            for a, b in zip(source.pieces, target.pieces, strict=True):
                encoder.copy_buffer_to_buffer(a, 0, b, 0, a.size)

    def clear(self, memory: Memory) -> None:
        self.copy(self.allocate(memory.nbytes), memory, memory.nbytes)

    def synchronise(self) -> None:
        self.download(self.allocate(4), 4)

    def pipeline(self, code: str, kinds: list[str]) -> tuple[Any, Any]:
        """After the layout of its bindings."""
        visible = {"visibility": "COMPUTE"}
        entries = [{"binding": n, "buffer": {"type": x}, **visible} for n, x in enumerate(kinds)]
        layout = self.own.create_bind_group_layout(entries=entries)
        whole = self.own.create_pipeline_layout(bind_group_layouts=[layout])
        stage = {"module": self.own.create_shader_module(code=code), "entry_point": "main"}
        return layout, self.own.create_compute_pipeline(layout=whole, compute=stage)

    def begin_pass(self, encoder: Any) -> Any:
        stamps = {"query_set": self.clock, "end_of_pass_write_index": 1}
        stamps |= {} if self.passes else {"beginning_of_pass_write_index": 0}
        self.passes += 1
        return encoder.begin_compute_pass(timestamp_writes=self.clock and stamps)

    def seconds(self, work: Callable[[], object]) -> float:
        """By the adapter's own timestamps, where it has them and `work` runs a job."""
        has_clock, ticks = "timestamp-query" in self.target.features, self.allocate(16)
        clock = self.own.create_query_set(type="timestamp", count=2) if has_clock else None
        self.synchronise()
        self.clock, self.passes, start = clock, 0, time.perf_counter()
        work()
        with self.commands() as encoder:
            if clock and self.passes:
                encoder.resolve_query_set(clock, 0, 2, ticks.pieces[0], 0)
        first, last = self.download(ticks, 16).view(np.int64).tolist()
        wall, self.clock = time.perf_counter() - start, None
        found = (last - first) * lib.wgpuQueueGetTimestampPeriod(self.own.queue._internal) / 1e9
        return float(found if 0 < found <= wall else wall)
