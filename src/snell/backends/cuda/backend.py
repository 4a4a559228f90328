"""The `cuda` devices: NVIDIA's GPUs, and an emulator of them."""

from typing import TYPE_CHECKING, Any

from snell.backends.backend import NUMBER, Backend, DeviceSettings
from snell.backends.builder import Builder

if TYPE_CHECKING:
    from snell.backends.cuda.device import Device


class CudaBackend(Backend):
    suffixes = f"(:{NUMBER}|:emulated(:sm_(80|89|90a|120))?)?"
    usual_suffixes = "", ":N", ":emulated"
    usual_batch = 64

    def builder(self, settings: DeviceSettings) -> Builder[Any]:
        from snell.backends.cuda.builder import CudaBuilder

        cache = settings.open_cache()
        return CudaBuilder(settings.device, cache, settings.tf32, settings.libraries)

    def devices(self, settings: DeviceSettings) -> list[str]:
        return [f"cuda:{n}" for n in range(_open(settings).call("DeviceGetCount"))]

    def require_memory(
        self, settings: DeviceSettings, nbytes: int, what: str, advice: str = ""
    ) -> int:
        device = _open(settings)
        with device.current():
            device.require(nbytes, what, advice)
            return device.available()

    def cluster_gpus(self, device: str) -> int:
        return 0 if "emulated" in device else 1


def _open(settings: DeviceSettings) -> "Device":
    from snell.backends.cuda.opening import open_device

    return open_device(settings.device, settings.open_cache())
