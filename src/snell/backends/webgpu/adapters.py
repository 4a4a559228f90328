"""From a device's name to its adapter, or to why there is none."""

import functools
import os
from typing import TYPE_CHECKING, Any

from snell.errors import DeviceError
from snell.runtime import limits

if TYPE_CHECKING:
    from snell.backends.webgpu.device import Device


def listed() -> list[Any]:
    try:
        from snell.backends.webgpu.device import adapters
    except ModuleNotFoundError as error:
        raise DeviceError(f"webgpu needs {error.name}: install snell's `webgpu` extra") from None
    if not (found := adapters()):
        raise DeviceError(
            "WebGPU has no adapter here, as it found no driver for Metal, Vulkan or Direct3D 12."
            " On Linux, install your GPU's, or mesa-vulkan-drivers, which also runs without one"
        )
    return found


def open_device(name: str) -> "Device":
    """`name` is webgpu or webgpu:N, and may end in :bare."""
    number = name.removesuffix(":bare").partition(":")[2]
    return _opened(int(number or 0), name.endswith(":bare"), os.getpid())


@functools.cache
def _opened(number: int, bare: bool, _process: int) -> "Device":
    if number >= len(found := listed()):
        raise DeviceError(f"there is no webgpu:{number}: the last is webgpu:{len(found) - 1}")
    from snell.backends.webgpu.device import Device

    return Device(found[number], bare, limits.free_memory)
