"""What the builders of GPUs have in common."""

from snell.backends.builder import Binary, Builder

# A GPU's scheduler estimates for a whole multiprocessor, which is some 10 times faster than a CPU's
# core, and 35 with matrix instructions. A device in software has only the CPU.
SOFTWARE_SLOWDOWN = 64


class GpuBuilder(Builder[Binary]):
    can_time = can_relink = True
    core = "multiprocessor"
