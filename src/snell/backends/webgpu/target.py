"""What generated code depends on, of an adapter."""

import re
from dataclasses import dataclass

from snell.ir.dtypes import f32, i8, i32
from snell.schedulers.gpu.hardware import Gpu
from snell.schedulers.instructions import Instruction

FEATURES = "subgroup", "timestamp-query"  # that are used where an adapter has them
# WebGPU's defaults. snell asks for more of these, and of no others.
LIMITS = {
    "max-storage-buffer-binding-size": 128 << 20,
    "max-buffer-size": 256 << 20,
    "max-storage-buffers-per-shader-stage": 8,
    "max-compute-workgroup-storage-size": 16384,
}
THREADS, BLOCKS = 256, 65535  # the most that every adapter allows in a workgroup, and of those
# WebGPU doesn't say how many multiprocessors there are, so these are typical.
_UNITS = {"DiscreteGPU": 64, "CPU": 8}


@dataclass(frozen=True)
class Target:
    model: str
    kind: str  # of adapter
    features: tuple[str, ...]
    shared_bytes: int

    @property
    def is_software(self) -> bool:
        return self.kind == "CPU"

    def hardware(self) -> Gpu:
        """Its `lanes` are the threads that exchange values, whatever a subgroup's size is."""
        lanes = 32 if "subgroup" in self.features and not self.is_software else 8
        card = "-".join(re.findall(r"[a-z0-9]+", self.model.lower()))[:20].rstrip("-")
        dot = "{acc} + dot4I8Packed(u32({a}), u32({b}))"
        fma = Instruction("fma_f32", "fma({a}, {b}, {acc})", (f32, f32), f32, lanes)
        rows = fma, Instruction("dot4", dot, (i8, i8), i32, lanes, 4)
        name = f"webgpu-{card}" + "-bare" * (not self.features)
        shared = self.shared_bytes - 8 * THREADS  # what `exchange` leaves
        sizes = lanes, 128, _UNITS.get(self.kind, 16), shared
        return Gpu(name, *sizes, rows, most_threads=THREADS, most_blocks=BLOCKS)
