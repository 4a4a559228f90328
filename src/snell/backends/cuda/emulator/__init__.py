"""Runs CUDA text on the CPU, behind a stand-in for the driver, and checks all that it does.

Kernels are compiled as C++, with this folder's `ptx.cuh` in the place of the real one.
"""

import ctypes
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable
from ctypes import c_char_p, c_float, c_int, c_int64, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from snell.backends.cpu import toolchain
from snell.backends.cpu.targets import usable_targets
from snell.backends.cuda import bindings, printer
from snell.backends.cuda.targets import HOPPER, Target
from snell.errors import DeviceError
from snell.store.blob import Blob

SOURCES = Path(__file__).parent
VERSION = 13000  # of the driver that it stands in for
_FLAGS = "-x", "c++", "-std=c++20", "-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics"
# What each call gives back, through its first parameters.
_RESULTS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        ["DriverGetVersion", "DeviceGetCount", "DeviceGet", "DeviceGetAttribute"], (c_int,)
    ),
    **dict.fromkeys(
        ["DevicePrimaryCtxRetain", "CtxPopCurrent", "MemAlloc", "StreamCreate"], (c_uint64,)
    ),
    **dict.fromkeys(
        ["EventCreate", "ModuleLoad", "ModuleGetFunction", "GraphInstantiate"], (c_uint64,)
    ),
    "MemGetInfo": (c_uint64, c_uint64),
    "EventElapsedTime": (c_float,),
}
_LAST_RESULTS = {"StreamEndCapture": c_uint64, "GetErrorString": c_char_p}  # through the last


def _compile(source: str, flags: list[str]) -> bytes:
    host = usable_targets()[0]
    if sys.platform != "linux" or host.architecture not in ("x86_64", "aarch64"):
        raise DeviceError("the CUDA emulator runs on Linux, on x86-64 and 64-bit Arm")
    with tempfile.TemporaryDirectory(prefix="snell-") as folder:
        for name in ("kernel.cuh", "types.cuh"):  # beside the real ptx.cuh, they would include it
            shutil.copy(printer.SOURCES / name, folder)
        paths = ["-I", folder, "-I", str(SOURCES)]
        return toolchain.compile_library(source, host, [*_FLAGS, *flags, *paths], closed=False)


def host() -> str:
    """What a compiled library depends on."""
    return f"{usable_targets()[0].isa.name}-zig-{toolchain.version()}"


def compile_kernel(source: str, target: Target) -> bytes:
    return _compile(
        source, ["-O1", *["-D__CUDA_ARCH_FEAT_SM90_ALL"] * (target.capability == HOPPER)]
    )


def compile_driver() -> bytes:
    return _compile('#include "driver.cpp"', [])


class Driver:
    """The stand-in library, called as `cuda.bindings.driver` is. Several may share one library."""

    _lock = threading.RLock()

    def __init__(self, code: Blob, target: Target, memory: int) -> None:
        self.library, self.types = code.load(), bindings.module("driver")
        sizes = target.capability, target.multiprocessors, target.shared_bytes, memory, VERSION
        self.card = (c_int64 * len(sizes))(*sizes)

    def __getattr__(self, name: str) -> Any:
        is_call = name.startswith("cu") and name[2].isupper()
        return self._function(name) if is_call else getattr(self.types, name)

    def native(self, name: str) -> Callable[..., int]:
        def call(*arguments: object) -> int:
            with self._lock:
                self.library.emulator_configure(self.card)
                return int(getattr(self.library, name)(*arguments))

        return call

    def _function(self, name: str) -> Callable[..., tuple[Any, ...]]:
        def call(*arguments: Any) -> tuple[Any, ...]:
            first = [kind() for kind in _RESULTS.get(name[2:], ())]
            last = [_LAST_RESULTS[name[2:]]()] if name[2:] in _LAST_RESULTS else []
            given, results = [_converted(x) for x in arguments], None
            if name == "cuDeviceGetName":
                first = [ctypes.create_string_buffer(arguments[0])]
            elif name == "cuTensorMapEncodeTiled":
                results = [self.types.CUtensorMap()]
                given.insert(0, c_void_p(results[0].getPtr()))
            status = self.native(name)(*map(ctypes.byref, first), *given, *map(ctypes.byref, last))
            return self.types.CUresult(status), *(results or (x.value for x in first + last))

        return call

    def bank_conflicts(self) -> tuple[int, int]:
        """The requests to shared memory so far, and the further turns that they took."""
        counts = c_uint64(), c_uint64()
        self.native("emulator_banks")(*map(ctypes.byref, counts))
        return counts[0].value, counts[1].value


def _converted(value: Any) -> object:
    if isinstance(value, list):
        kind = c_uint64 if "64" in type(value[0]).__name__ else ctypes.c_uint32
        return (kind * len(value))(*map(int, value)) if value else None
    if isinstance(value, bytes):
        return value
    return c_uint64(int(value) if hasattr(value, "__int__") else value.getPtr())
