"""What a CPU's back end says about it."""

from dataclasses import dataclass

from snell.schedulers.hardware import Hardware

CACHE_LINE = 64  # bytes
SET_STRIDE = 1024  # bytes. Rows that lie a multiple of this apart crowd into a few cache sets


@dataclass(frozen=True)
class Cpu(Hardware):
    """`registers` are vector registers, and `private_cache` is a core's own largest cache."""

    loads_first: bool = False  # all of a trip's operands hold registers before any is used

    @property
    def panel(self) -> int:
        """Columns that a packed operand keeps side by side: two vectors, or a cache line of f32."""
        return max(2 * self.lanes, CACHE_LINE // 4)
