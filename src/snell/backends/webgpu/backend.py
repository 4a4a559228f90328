"""The `webgpu` devices: one for each adapter."""

from typing import Any

from snell.backends.backend import NUMBER, Backend, DeviceSettings
from snell.backends.builder import Builder
from snell.backends.webgpu import adapters

UNKNOWN_SPARE = 1 << 30  # bytes that a GPU which doesn't say is supposed to have left


class WebGpuBackend(Backend):
    suffixes = f"(:{NUMBER})?(:bare)?"
    usual_suffixes = "", ":N"
    usual_batch = 64

    def builder(self, settings: DeviceSettings) -> Builder[Any]:
        adapters.open_device(settings.device)  # which says so if wgpu can't be imported
        from snell.backends.webgpu.builder import WebGpuBuilder

        return WebGpuBuilder(settings.device, settings.open_cache())

    def devices(self, settings: DeviceSettings) -> list[str]:
        return [f"webgpu:{n}" for n in range(len(adapters.listed()))]

    def require_memory(
        self, settings: DeviceSettings, nbytes: int, what: str, advice: str = ""
    ) -> int:
        device = adapters.open_device(settings.device)
        device.require(nbytes, what, advice)
        return device.available() if device.available else nbytes + UNKNOWN_SPARE
