"""From a device's name to a GPU or an emulator, which is opened once in a process."""

import os

from snell.backends.cuda import emulator
from snell.backends.cuda.device import Device
from snell.backends.cuda.targets import EXAMPLES
from snell.runtime import limits
from snell.store.cache import Cache
from snell.store.versions import compiler_version

_devices: dict[tuple[int, str], Device] = {}


def open_device(name: str, cache: Cache) -> Device:
    """`name` is cuda, cuda:N, cuda:emulated, or that and an architecture."""
    which, _, architecture = name.removeprefix("cuda").removeprefix(":").partition(":")
    is_emulated = which == "emulated"
    model = (architecture or "sm_90a") if is_emulated else (which or "0")
    key = os.getpid(), model
    if key not in _devices:
        device = _emulated(model, cache) if is_emulated else Device.real(int(model))
        _devices.setdefault(key, device)
    return _devices[key]


def _emulated(architecture: str, cache: Cache) -> Device:
    entry = f"kernels/emulator-{compiler_version()}-{emulator.host()}"
    blob = cache.get_blob(cache.get(entry))
    if not blob:
        blob = cache.put_blob(emulator.compile_driver())
        cache.put(entry, blob.checksum)
    driver = emulator.Driver(blob, EXAMPLES[architecture], limits.free_memory())
    return Device(driver, 0, is_emulated=True)
