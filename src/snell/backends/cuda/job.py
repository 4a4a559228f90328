"""Launches strung into one CUDA graph.

Nothing in the graph changes from call to call. Each kernel finds its addresses, its sizes and its
tensor maps in a frame of words in device memory, which is copied there whenever it has changed.
"""

import ctypes
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from snell.backends.cuda import blas
from snell.backends.cuda.device import Device, Module
from snell.backends.cuda.printer import Part
from snell.ir.symbolic import Expr
from snell.runtime.fault import Fault
from snell.schedulers.gpu.boxes import Box
from snell.store.blob import Blob

FAULT_WORDS, SCRATCH, DIMS = 4, 4, 5  # as in kernel.cuh
BOX_WORDS = 16
_UNSIGNED = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}


@dataclass(frozen=True)
class Binary:
    """One launch, compiled. It has no code if a library does its work."""

    code: Blob | None
    parts: tuple[Part, ...]
    spilled_bytes: int = 0


class Job:
    """Each launch comes with the slots of its parts. Set `memory` and `dims`, and run it.

    If there are loops, `stretches` has the launches between their tests, and each is a graph.
    """

    def __init__(
        self,
        device: Device,
        launches: Sequence[tuple[Binary, Sequence[Sequence[int]]]],
        slots: int,
        dims: int,
        tf32: bool = False,
        stretches: Sequence[range] = (),
        makes_weights: bool = False,
    ) -> None:
        self.device, self.tf32 = device, tf32
        # A kernel that starts early reads weights before the one ahead of it has ended.
        self.overlaps = device.target.overlaps_launches and not makes_weights
        self.stretches = stretches or [range(len(launches))]
        self.memory, self.dims = np.zeros(slots, np.int64), [0] * dims
        self.launches: list[tuple[Binary, int, Sequence[int]]] = []
        self.culprits: dict[int, int] = {}  # the number of the part whose arguments begin at a word
        words, sources, boxes, at = (
            list[int](),
            list[int](),
            list[tuple[int, int, Box]](),
            DIMS + dims,
        )
        for binary, own in launches:
            self.launches.append((binary, at, own[0]))
            for part, taken in zip(binary.parts, own, strict=True):
                self.culprits[at] = len(self.culprits)
                words += range(at, at + part.buffers)
                sources += taken
                boxes += [
                    (at + part.buffers + n, taken[x], box) for n, (x, box) in enumerate(part.boxes)
                ]
                at += part.arguments
        self.words, self.sources, self.boxes = np.array(words, int), np.array(sources, int), boxes
        self.first_box = -(-at // BOX_WORDS) * BOX_WORDS
        self.host = np.zeros(self.first_box + BOX_WORDS * len(boxes), np.int64)
        self.frame = device.allocate(self.host.nbytes)
        parts = [part for binary, _ in launches for part in binary.parts]
        self.scratch_bytes = max(
            (blas.WORKSPACE if x.gemm else x.scratch_bytes for x in parts), default=0
        )
        self.library_slots = [x for binary, _, own in self.launches if not binary.code for x in own]
        self._modules: dict[Binary, Module] = {}  # which its graph launches
        self._sent: object = None
        self._encoded: dict[int, object] = {}
        self._graphs: dict[object, list[Any]] = {}  # for the addresses that library calls have
        weakref.finalize(self, _destroy, device, self._graphs).atexit = False

    def prepare(self, scratch: int) -> list[Any]:
        """Brings the frame up to date, and gives each stretch's graph, or None if it is empty."""
        if (state := (self.memory.tobytes(), scratch, *self.dims)) != self._sent:
            self.host[SCRATCH], self.host[DIMS : DIMS + len(self.dims)] = scratch, self.dims
            self.host[self.words] = self.memory[self.sources]
            for number, (word, slot, box) in enumerate(self.boxes):
                self.encode(self.first_box + BOX_WORDS * number, word, box, int(self.memory[slot]))
            self.device.upload(self.host, self.frame.address)
            self._sent = state
        fixed = (scratch, *self.memory[self.library_slots]) if self.library_slots else ()
        if fixed not in self._graphs:
            _destroy(self.device, self._graphs)
            self._graphs[fixed] = self.capture(scratch)
        return self._graphs[fixed]

    def run(self, scratch: int) -> None:
        """Only starts it."""
        self.start(self.prepare(scratch))

    def start(self, graphs: Iterable[Any]) -> None:
        for graph in (x for x in graphs if x is not None):
            self.device.call("GraphLaunch", graph, self.device.stream)

    def fault(self) -> Fault | None:
        """Waits for the run, and says which check failed in it. The next run starts afresh."""
        found = self.device.download(self.frame.address, 8 * FAULT_WORDS).view(np.int64)
        kind, culprit, index, size = map(int, found)
        self._sent = None if kind else self._sent
        return Fault(kind, self.culprits[culprit], index, size) if kind else None

    def encode(self, at: int, word: int, box: Box, address: int) -> None:
        def value(size: Expr) -> int:
            return size.evaluate({dim: self.dims[int(dim.name[1:])] for dim in size.leaves})

        api, item = self.device.api, box.source.dtype.itemsize
        start, extents = address + value(box.start) * item, [max(value(x), 1) for x in box.extents]
        strides = [max(value(x) * item, 16) for x in box.strides[1:]]
        if self._encoded.get(at) != (key := (start, extents, strides)):
            encoded = self.device.call(
                "TensorMapEncodeTiled",
                getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_UNSIGNED[item]}"),
                *(len(extents), start),
                *([api.cuuint64_t(n) for n in x] for x in (extents, strides)),
                *([api.cuuint32_t(n) for n in x] for x in (box.sizes, [1] * len(extents))),
                api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{box.swizzle}B"),
                api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
            ctypes.memmove(self.host[at:].ctypes.data, encoded.getPtr(), 8 * BOX_WORDS)
            self.host[word], self._encoded[at] = self.frame.address + 8 * at, key

    def capture(self, scratch: int) -> list[Any]:
        device = self.device
        shared = {x: max(part.shared_bytes for part in x.parts) for x, _, _ in self.launches}
        self._modules = {x: device.module(x.code) for x in shared if x.code}
        calls = {
            x: blas.plan(device, x.parts[0].gemm, self.tf32) for x in shared if x.parts[0].gemm
        }
        return [self.graph(x, shared, calls, scratch) if x else None for x in self.stretches]

    def graph(
        self, stretch: range, shared: dict[Binary, int], calls: dict[Binary, Any], scratch: int
    ) -> Any:
        device, api = self.device, self.device.api
        stream, follows_ours = device.new_stream(), False
        device.call(
            "StreamBeginCapture", stream, api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        )
        try:
            for binary, first, slots in self.launches[stretch.start : stretch.stop]:
                if binary in calls:
                    calls[binary]([int(self.memory[x]) for x in slots], scratch, int(stream))
                else:
                    early = follows_ours and self.overlaps
                    function = self._modules[binary].function
                    self.launch(binary, function, shared[binary], first, stream, early)
                follows_ours = binary not in calls
        finally:
            graph = device.call("StreamEndCapture", stream)
            device.call("StreamDestroy", stream)
        executable = device.call("GraphInstantiate", graph, 0)
        device.call("GraphDestroy", graph)
        return executable

    def launch(
        self, binary: Binary, function: Any, shared: int, first: int, stream: Any, early: bool
    ) -> None:
        """An `early` kernel may start while the one ahead of it runs."""
        api = self.device.api
        config = api.CUlaunchConfig()
        config.gridDimX, config.blockDimX = (
            sum(x.blocks for x in binary.parts),
            binary.parts[0].threads,
        )
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.sharedMemBytes, config.hStream = shared, stream
        if early:
            attribute = api.CUlaunchAttribute()
            attribute.id = (
                api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            )
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        values = ctypes.c_int64(self.frame.address), ctypes.c_int(first)
        parameters = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        self.device.call("LaunchKernelEx", config, function, ctypes.addressof(parameters), 0)


def _destroy(device: Device, graphs: dict[object, list[Any]]) -> None:
    """The driver lets a graph that is running finish first."""
    with device.current():
        while graphs:
            for graph in (x for x in graphs.popitem()[1] if x is not None):
                device.api.cuGraphExecDestroy(graph)
