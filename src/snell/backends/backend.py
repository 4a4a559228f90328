"""What a back end tells snell about its devices. docs/backends.md says how to add one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snell.backends.builder import Builder
from snell.runtime import limits, memory
from snell.store.cache import Cache

NUMBER = "(0|[1-9][0-9]{0,3})"  # of a device, in its name


@dataclass(frozen=True)
class DeviceSettings:
    device: str  # the back end's name, and then any suffix
    threads: int
    cache: Path
    cache_limit: int  # bytes
    tf32: bool  # whether a GPU may round the factors of an f32 product to 11 bits
    libraries: bool  # whether a vendor's kernels may be candidates

    def open_cache(self) -> Cache:
        return Cache(self.cache, limit=self.cache_limit)


class Backend(ABC):
    """It is made just to check a device's name, so only its methods may need a driver.

    The defaults describe one device that computes in the host's memory.
    """

    suffixes = ""  # a regular expression for what may follow its name, such as ":1"
    usual_suffixes: tuple[str, ...] = ("",)  # as an error message lists them
    usual_batch = 16  # sequences that a language model decodes together before arithmetic limits it

    @abstractmethod
    def builder(self, settings: DeviceSettings) -> Builder[Any]:
        """Raises DeviceError with the reason if the device can't be used."""

    def devices(self, settings: DeviceSettings) -> list[str]:
        """The names of those on this machine. If there are none, it raises the reason."""
        return [settings.device]

    def require_memory(
        self, settings: DeviceSettings, nbytes: int, what: str, advice: str = ""
    ) -> int:
        """Raises ResourceError unless the device has so much free, and else gives what it has."""
        memory.require(nbytes, what, advice)
        return limits.free_memory()

    def cluster_gpus(self, device: str) -> int:
        """How many GPUs a cluster must set aside for a server on this device."""
        return 0
