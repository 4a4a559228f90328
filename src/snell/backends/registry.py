"""From a device's name to its back end, which is imported when it is first asked for."""

import importlib
import re
from typing import TYPE_CHECKING, Any

from snell.backends.backend import Backend, DeviceSettings
from snell.backends.builder import Builder
from snell.errors import ArgumentError, DeviceError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoints

BUILT_IN = {
    "cpu": "snell.backends.cpu.backend:CpuBackend",
    "cuda": "snell.backends.cuda.backend:CudaBackend",
    "webgpu": "snell.backends.webgpu.backend:WebGpuBackend",
}
ENTRY_POINTS = "snell.backends"  # the group in which other packages add rows
REFERENCE = "reference"  # the graph's interpreter, which is a device but compiles nothing
_NAME = re.compile(r"[a-z][a-z0-9]{0,15}")
_loaded: dict[str, Backend] = {}


def register(name: str, backend: Backend) -> None:
    """Add a back end to this process. It comes before an installed one of the same name."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ArgumentError(
            f"a back end's name is a lower-case letter and up to 15 more or digits, not {name!r}"
        )
    if name in BUILT_IN or name == REFERENCE:
        raise ArgumentError(f"{name} is one of snell's own devices, so choose another name")
    if not isinstance(backend, Backend):
        raise ArgumentError(f"a back end is an instance of a subclass of Backend, not {backend!r}")
    _loaded[name] = backend


def names() -> list[str]:
    """Of every back end, snell's own first."""
    others = {*_loaded, *_installed().names}.difference(BUILT_IN, [REFERENCE])
    return [*BUILT_IN, *sorted(others)]


def backend(device: str) -> Backend:
    """The reference device runs on the host, so the CPU's back end answers for it."""
    if device == REFERENCE:
        return backend("cpu")
    if isinstance(device, str):
        name = device.partition(":")[0]
        found = _loaded.get(name) or _load(name)
        if found and re.fullmatch(found.suffixes, device.removeprefix(name)):
            return found
    raise DeviceError(f"there is no device {device!r}; snell has {_listing()}")


def builder(settings: DeviceSettings) -> Builder[Any]:
    return backend(settings.device).builder(settings)


def require_memory(settings: DeviceSettings, nbytes: int, what: str, advice: str = "") -> int:
    return backend(settings.device).require_memory(settings, nbytes, what, advice)


def _load(name: str) -> Backend | None:
    if name in BUILT_IN:
        module, _, attribute = BUILT_IN[name].partition(":")
        made = getattr(importlib.import_module(module), attribute)()
        return _loaded.setdefault(name, made)
    installed = _installed()
    if name not in installed.names:
        return None
    entry = installed[name]
    failure = f"the back end {name!r} can't be loaded from {entry.value}"
    try:
        made = entry.load()()
    except Exception as error:
        raise DeviceError(f"{failure}: {type(error).__name__}: {error}") from error
    if not isinstance(made, Backend):
        raise DeviceError(f"{failure}: that isn't a subclass of Backend")
    return _loaded.setdefault(name, made)


def _installed() -> "EntryPoints":
    from importlib.metadata import entry_points  # slow, so snell's own devices never come here

    return entry_points(group=ENTRY_POINTS)


def _listing() -> str:
    """Other packages' back ends are only named, since to import one may fail."""
    shown = []
    for name in names():
        suffixes = backend(name).usual_suffixes if name in BUILT_IN else ("",)
        shown += [name + suffix for suffix in suffixes]
    return f"{', '.join(shown)} and {REFERENCE}"
