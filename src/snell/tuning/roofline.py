"""A machine's measured roofs, and the bounds that they set."""

from dataclasses import astuple, dataclass

from snell.tuning.demand import Demand
from snell.tuning.fixtures import COLD_BYTES, copies

COMPUTE, MEMORY, SHARED_CACHE, CORE_CACHE = "compute", "memory", "shared cache", "core cache"


@dataclass(frozen=True)
class Bound:
    seconds: float
    roof: str  # that sets it


@dataclass(frozen=True)
class Roofline:
    """With all threads at work."""

    peak: float  # vector multiply-adds a second
    memory: float  # bytes read a second
    shared_cache: float
    core_cache: float
    core_bytes: int  # in all the cores' own caches
    issue: float = 0  # vector instructions a second, of the best mix of kinds, if that is more

    def best(self, other: "Roofline") -> "Roofline":
        """Whatever else the machine was doing can only have lowered a roof."""
        return Roofline(*map(max, astuple(self), astuple(other)))

    @property
    def bandwidths(self) -> dict[str, float]:
        return {MEMORY: self.memory, SHARED_CACHE: self.shared_cache, CORE_CACHE: self.core_cache}

    def bound(self, demand: Demand, cold: bool) -> Bound:
        """The least time for a kernel. If `cold`, its weights and state are met as a large model
        meets them, after much else has gone through the caches. Reads and writes may overlap."""
        cycled = demand.resident_bytes * (copies(demand.resident_room) if cold else 1)
        bounds = [
            Bound(demand.products / self.peak, COMPUTE),
            Bound(demand.instructions / max(self.issue, self.peak), COMPUTE),
            self._moving(demand.resident_bytes, cycled),
            self._moving(max(demand.nbytes - demand.written, demand.written), demand.nbytes),
        ]
        return max(bounds, key=lambda bound: bound.seconds)

    def _moving(self, nbytes: int, footprint: int) -> Bound:
        """From the nearest level that may hold much of `footprint`."""
        is_near, is_far = footprint <= 2 * self.core_bytes, footprint >= COLD_BYTES
        level = MEMORY if is_far else CORE_CACHE if is_near else SHARED_CACHE
        return Bound(nbytes / self.bandwidths[level], level)
