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
_OTHER_UNITS = 16
_EXCHANGE_BYTES = 8 * THREADS  # of workgroup memory, that `exchange` in kernel.wgsl takes
VECTOR_BYTES = 16  # of a vec4u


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
        # WebGPU tells nothing of registers, banks or issue width, so these are typical too.
        return Gpu(
            name=f"webgpu-{card}" + ("" if self.features else "-bare"),
            lanes=lanes,
            registers=128,
            threads=_UNITS.get(self.kind, _OTHER_UNITS),
            private_cache=self.shared_bytes - _EXCHANGE_BYTES,
            instructions=rows,
            register_file=64 << 10,
            resident_threads=2048,
            issue_width=128,
            vector_bytes=VECTOR_BYTES,
            sector_bytes=32,
            bank_bytes=128,
            most_threads=THREADS,
            most_blocks=BLOCKS,
        )
