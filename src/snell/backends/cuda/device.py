"""One GPU, through the driver's API: its context, its stream, its memory and its kernels."""

import contextlib
import ctypes
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from snell.backends.cuda import bindings, nvrtc
from snell.backends.cuda.targets import OLDEST, Target
from snell.errors import DeviceError, ResourceError, memory_size
from snell.ir.dtypes import Array
from snell.store.blob import Blob

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
LEAST_DRIVERS = {12: 525, 13: 580}  # the release that each version of CUDA needs
MOST_SPARE = 256 << 20  # bytes that are kept for the next allocations, which saves a wait
MOST_RETURNED = 64  # arrays that other libraries have had
_OTHERWISE = "Use the device cpu, or cuda:emulated to try the CUDA kernels without a GPU"


class Memory:
    """Bytes on the device, which go back when nothing refers to them."""

    def __init__(self, device: "Device", address: int, nbytes: int) -> None:
        self.address, self.nbytes = address, nbytes
        self._lent: list[bool] = []
        weakref.finalize(self, device._release, address, nbytes, self._lent).atexit = False

    def lend(self) -> None:
        """Another library's streams may have work on it from now on, even once it is dropped."""
        self._lent[:] = [True]


class Module:
    """A kernel on the device. Once nothing refers to it, the next one to be loaded unloads it."""

    def __init__(self, device: "Device", code: Blob) -> None:
        handle = code.read_by(lambda path: device.call("ModuleLoad", bytes(path)))
        weakref.finalize(self, device._unused_modules.append, handle).atexit = False
        self.function = device.call("ModuleGetFunction", handle, b"run")
        limit = device.api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        device.call("FuncSetAttribute", self.function, limit, device.target.shared_bytes)


class Device:
    """All its work goes to one stream, in order. Every call must be made while it is `current`."""

    def __init__(self, api: Any, ordinal: int, is_emulated: bool = False) -> None:
        self.api, self.ordinal, self.is_emulated = api, ordinal, is_emulated
        self.handle = self.call("DeviceGet", ordinal)
        self.name = (
            self.call("DeviceGetName", 256, self.handle).partition(b"\0")[0].decode().strip()
        )
        self.target = Target(
            10 * self.attribute("COMPUTE_CAPABILITY_MAJOR")
            + self.attribute("COMPUTE_CAPABILITY_MINOR"),
            self.attribute("MULTIPROCESSOR_COUNT"),
            self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            "" if is_emulated else self.name,
        )
        if (capability := self.target.capability) < OLDEST:
            raise DeviceError(
                f"{self.name} has compute capability {capability / 10}, and snell needs"
                f" {OLDEST / 10} or later (Ampere: an A100, an RTX 30 or newer). {_OTHERWISE}"
            )
        self.context = self.call("DevicePrimaryCtxRetain", self.handle)
        self._spare, self._spare_bytes = defaultdict[int, list[int]](list), 0
        self._returned: list[tuple[int, int]] = []
        self._modules = weakref.WeakKeyDictionary[Blob, Module]()
        self._unused_modules: list[Any] = []
        self._lock = threading.RLock()
        with self.current():
            self.stream = self.new_stream()

    @staticmethod
    def real(ordinal: int) -> "Device":
        try:
            ctypes.CDLL(LIBRARY)
        except OSError:
            raise DeviceError(
                f"the device cuda needs NVIDIA's driver, and {LIBRARY} isn't on this machine."
                f" Install the driver (in a container, pass the GPU through). {_OTHERWISE}"
            ) from None
        api, (needed, _) = bindings.module("driver"), nvrtc.version()
        if (version := api.cuDriverGetVersion()[1] or 0) // 1000 < needed:
            release = (
                f" to release {LEAST_DRIVERS[needed]} or later" if needed in LEAST_DRIVERS else ""
            )
            raise DeviceError(
                f"NVIDIA's driver is for CUDA {version // 1000}.{version % 1000 // 10}, which is"
                f" too old for the code that NVRTC {needed} makes. Update the driver{release}"
            )
        if status := api.cuInit(0)[0]:
            raise DeviceError(
                f"NVIDIA's driver has no GPU to use ({status.name}). Check nvidia-smi and"
                f" CUDA_VISIBLE_DEVICES. {_OTHERWISE}"
            )
        if ordinal >= (count := api.cuDeviceGetCount()[1]):
            raise DeviceError(f"there is no cuda:{ordinal}: the last GPU is cuda:{count - 1}")
        device = Device(api, ordinal)
        if device.target.capability not in nvrtc.capabilities():
            raise DeviceError(
                f"NVRTC {needed} can't compile for {device.name} ({device.target.architecture})."
                " Update it: pip install -U nvidia-cuda-nvrtc"
            )
        return device

    def call(self, name: str, *arguments: object) -> Any:
        status, *results = getattr(self.api, f"cu{name}")(*arguments)
        if status:
            cause = (self.api.cuGetErrorString(status)[1] or b"").decode(errors="replace")
            error = ResourceError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else DeviceError
            raise error(f"cu{name} failed with {status.name}: {cause}")
        return results[0] if len(results) == 1 else results

    def attribute(self, name: str) -> int:
        which = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call("DeviceGetAttribute", which, self.handle))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """The caller's own context is left as it was."""
        self.call("CtxPushCurrent", self.context)
        try:
            yield
        finally:
            self.api.cuCtxPopCurrent()

    # Streams

    def new_stream(self) -> Any:
        return self.call("StreamCreate", int(self.api.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def synchronise(self) -> None:
        self.call("StreamSynchronize", self.stream)

    def mark(self, stream: Any = None, timed: bool = False) -> Any:
        """An event at this point of a stream, by default ours. The caller destroys it."""
        event = self.call(
            "EventCreate", 0 if timed else int(self.api.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        )
        self.call("EventRecord", event, self.stream if stream is None else stream)
        return event

    def order(self, before: Any, after: Any) -> None:
        """What one stream is given from now on waits for what the other has been given."""
        event = self.mark(before)
        self.call("StreamWaitEvent", after, event, 0)
        self.call("EventDestroy", event)

    def seconds(self, work: Callable[[], object]) -> float:
        start = self.mark(timed=True)
        work()
        self.call("EventSynchronize", stop := self.mark(timed=True))
        elapsed = self.call("EventElapsedTime", start, stop)
        for event in (start, stop):
            self.call("EventDestroy", event)
        return float(elapsed) / 1000

    # Memory

    def available(self) -> int:
        return int(self.call("MemGetInfo")[0]) + self._spare_bytes

    def require(self, nbytes: int, what: str, advice: str = "") -> None:
        advice = advice or "; use a smaller model or batch, or stop other work on the GPU"
        if nbytes > (free := self.available()):
            raise ResourceError(
                f"{what} would take {memory_size(nbytes)} of the GPU's memory, and"
                f" {memory_size(free)} is free on {self.name}{advice}"
            )

    def allocate(self, nbytes: int, what: str = "a buffer") -> Memory:
        nbytes = max(nbytes, 1)
        with self._lock:
            if self._spare.get(nbytes):
                self._spare_bytes -= nbytes
                return Memory(self, self._spare[nbytes].pop(), nbytes)
            with contextlib.suppress(ResourceError, OverflowError):
                return Memory(self, int(self.call("MemAlloc", nbytes)), nbytes)
            self._free_spare()
            self.require(nbytes, what)
            return Memory(self, int(self.call("MemAlloc", nbytes)), nbytes)

    def _release(self, address: int, nbytes: int, was_lent: list[bool]) -> None:
        """What was lent isn't reused before the whole GPU has been idle: its borrower's stream may
        be gone by now, so nothing can be recorded there."""
        with contextlib.suppress(DeviceError), self.current(), self._lock:
            self._spare_bytes += nbytes
            if was_lent:
                self._returned.append((address, nbytes))
            else:
                self._spare[nbytes].append(address)
            if self._spare_bytes > MOST_SPARE:
                self._free_spare()
            elif len(self._returned) == MOST_RETURNED:
                self._settle()

    def _settle(self) -> None:
        returned, self._returned = self._returned, []
        self.call("CtxSynchronize")
        for address, nbytes in returned:
            self._spare[nbytes].append(address)

    def _free_spare(self) -> None:
        self._settle()
        spare, self._spare = self._spare, defaultdict(list)
        for nbytes, addresses in spare.items():
            self._spare_bytes -= nbytes * len(addresses)
            for address in addresses:
                self.call("MemFree", address)

    def upload(self, array: Array, address: int) -> None:
        """The array is contiguous. If it is pinned, it is read only when the stream gets there."""
        if array.nbytes:
            self.call("MemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, self.stream)

    def download(self, address: int, nbytes: int) -> Array:
        data = np.empty(nbytes, np.uint8)
        if nbytes:
            self.call("MemcpyDtoHAsync", data.ctypes.data, address, nbytes, self.stream)
        self.synchronise()
        return data

    def copy(self, source: int, target: int, nbytes: int) -> None:
        if nbytes:
            self.call("MemcpyDtoDAsync", target, source, nbytes, self.stream)

    def holding(self, array: Array, what: str = "a buffer") -> Memory:
        self.upload(array, (memory := self.allocate(array.nbytes, what)).address)
        return memory

    def zeros(self, nbytes: int, what: str) -> Memory:
        self.clear(memory := self.allocate(nbytes, what))
        return memory

    def clear(self, memory: Memory) -> None:
        self.call("MemsetD8Async", memory.address, 0, memory.nbytes, self.stream)

    # Kernels

    def module(self, code: Blob) -> Module:
        with self._lock:
            if unused := len(self._unused_modules):
                self.synchronise()  # their last launches may still be running
            for _ in range(unused):
                self.call("ModuleUnload", self._unused_modules.pop(0))
            if (module := self._modules.get(code)) is None:
                module = self._modules[code] = Module(self, code)
            return module
