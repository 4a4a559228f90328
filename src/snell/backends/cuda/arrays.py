"""A result that stays on the GPU."""

import math
from typing import Any

from snell.backends.cuda.device import Device, Memory
from snell.ir.dtypes import Array, DType
from snell.runtime import dlpack

LEGACY_STREAM = 1  # what a consumer that names no stream works on, in DLPack and in the driver


class GpuArray:
    """Hand it to another library by DLPack, as in `torch.from_dlpack`, which copies nothing; or to
    another program. `numpy.asarray` copies it to the host."""

    def __init__(
        self, device: Device, memory: Memory, shape: tuple[int, ...], dtype: DType
    ) -> None:
        self._device, self._memory, self._dtype = device, memory, dtype
        self.shape, self.dtype = shape, dtype.numpy

    def __repr__(self) -> str:
        return f"GpuArray({self._dtype}{list(self.shape)}, on {self._device.name})"

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._device.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: object = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        device, stream = self._device, stream or LEGACY_STREAM
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a GpuArray is lent as it is, on its own device")
        if stream != int(device.stream):
            self._memory.lend()
        if stream not in (dlpack.NO_STREAM, int(device.stream)):
            with device.current():
                device.order(device.stream, stream)
        return dlpack.lend(
            self._memory, self._memory.address, self.shape, self._dtype, device.ordinal
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a GpuArray has to be copied to reach the host")
        with self._device.current():
            data = self._device.download(
                self._memory.address, math.prod(self.shape) * self.dtype.itemsize
            )
        return data.view(self.dtype).reshape(self.shape).astype(dtype or self.dtype, copy=False)
