"""Checks candidates on a GPU, and times them with events, each as a graph of many runs."""

from snell.backends.cuda import blas
from snell.backends.cuda.device import Device
from snell.backends.cuda.job import Binary, Job
from snell.backends.gpu.worker import CACHED_BYTES, GpuWorker, Launches
from snell.compiler.kernel.kernel import Kernel
from snell.schedulers.gpu.heuristics.workload import GpuWorkload
from snell.schedulers.hardware import Hardware
from snell.tuning.fixtures import COLD_BYTES, Fixture
from snell.tuning.roofline import Roofline
from snell.tuning.worker import UNTESTABLE

TF32_SLACK = 2**-9  # each factor loses up to 2^-10 of itself
TRUNCATION = 2**-24  # for each step: tensor cores cut each product off at 24 or 25 bits of the sum
SCHEDULERS = 4  # in a multiprocessor, each of which issues a warp's instruction in a cycle
BANK_BYTES = 128  # that a multiprocessor's own memory gives in a cycle


class CudaWorker(GpuWorker[Binary]):
    def __init__(self, device: Device, tf32: bool, cold: bool) -> None:
        super().__init__(device, cold)
        self.tf32 = tf32

    def slack(self, kernel: Kernel) -> float:
        work = GpuWorkload(kernel, self.device.target.hardware(self.tf32))
        depths = [work.sizes[x.k] for x in work.contractions.values() if x.rows]
        return max(depths, default=0) * TRUNCATION + TF32_SLACK * (self.tf32 and bool(depths))

    def new_job(self, launches: Launches[Binary], slots: int, dims: int) -> Job:
        return Job(self.device, [(x, [own]) for x, own in launches], slots, dims, self.tf32)

    def problem(self, fixture: Fixture, binary: Binary) -> str | None:
        try:
            return super().problem(fixture, binary)
        except blas.UnsupportedError:
            return UNTESTABLE

    def probe(self, binary: None, hardware: Hardware) -> Roofline:
        """Copies give the bandwidths, counting bytes read and written. The rest is by the clock."""
        device = self.device
        with device.current():
            cycles = device.attribute("CLOCK_RATE") * 1e3 * hardware.threads
            far = self.bandwidth(
                min(COLD_BYTES * (1 if device.is_emulated else 4), device.available() // 4), 2
            )
            near = max(self.bandwidth(CACHED_BYTES, 16), far)
        own = hardware.threads * hardware.private_cache
        return Roofline(cycles * SCHEDULERS, far, near, max(cycles * BANK_BYTES, near), own // 32)
