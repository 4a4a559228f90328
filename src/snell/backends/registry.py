"""From a device's name to its builder, and its memory."""

from typing import Any

from snell.backends.builder import Builder
from snell.backends.cpu.targets import usable_targets
from snell.backends.webgpu import adapters
from snell.driver.settings import Settings, resolve
from snell.runtime import limits, memory
from snell.store.cache import Cache

KINDS = "cpu", "cuda", "webgpu"
UNKNOWN_SPARE = 1 << 30  # bytes that a GPU which doesn't say is supposed to have left


def names(kind: str) -> list[str]:
    """The devices of a kind. If it has none, this raises the reason."""
    if kind == "cuda":
        from snell.backends.cuda.builder import open_device

        first = open_device("cuda", Cache(resolve().cache))
        return [f"cuda:{n}" for n in range(first.call("DeviceGetCount"))]
    return [f"webgpu:{n}" for n in range(len(adapters.listed()))] if kind == "webgpu" else [kind]


def builder(settings: Settings) -> Builder[Any]:
    """A back end is imported when it is first asked for."""
    cache = Cache(settings.cache, limit=settings.cache_limit)
    if settings.device.startswith("cuda"):
        from snell.backends.cuda.builder import CudaBuilder

        return CudaBuilder(settings.device, cache, settings.tf32, settings.libraries)
    if settings.device.startswith("webgpu"):
        adapters.open_device(settings.device)  # which says so if wgpu can't be imported
        from snell.backends.webgpu.builder import WebGpuBuilder

        return WebGpuBuilder(settings.device, cache)
    from snell.backends.cpu.builder import CpuBuilder

    return CpuBuilder(usable_targets()[0], settings.threads, cache)


def require_memory(device: str | None, nbytes: int, what: str, advice: str = "") -> int:
    """Raises unless a device has so much free, and else gives what it has."""
    if (chosen := resolve(device)).device.startswith("cuda"):
        from snell.backends.cuda.builder import open_device

        with (gpu := open_device(chosen.device, Cache(chosen.cache))).current():
            gpu.require(nbytes, what, advice)
            return gpu.available()
    if chosen.device.startswith("webgpu"):
        (adapter := adapters.open_device(chosen.device)).require(nbytes, what, advice)
        return adapter.available() if adapter.available else nbytes + UNKNOWN_SPARE
    memory.require(nbytes, what, advice)
    return limits.free_memory()
