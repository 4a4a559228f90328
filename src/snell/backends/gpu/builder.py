"""What the builders of GPUs have in common."""

from snell.backends.builder import Binary, Builder

# A GPU's scheduler counts on a whole multiprocessor, with matrix instructions, whose estimate is up
# to about 10 times below a CPU core's. A device in software has only the CPU.
SOFTWARE_SLOWDOWN = 16


class GpuBuilder(Builder[Binary]):
    can_time = True
    core = "multiprocessor"
