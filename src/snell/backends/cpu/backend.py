"""The `cpu` device."""

from typing import Any

from snell.backends.backend import Backend, DeviceSettings
from snell.backends.builder import Builder
from snell.backends.cpu.targets import usable_targets


class CpuBackend(Backend):
    def builder(self, settings: DeviceSettings) -> Builder[Any]:
        from snell.backends.cpu.builder import CpuBuilder

        return CpuBuilder(usable_targets()[0], settings.threads, settings.open_cache())
