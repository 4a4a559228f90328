"""cuBLASLt, where it is installed: one more candidate for the kernels that are plain products."""

import ctypes
import functools
import importlib
from collections.abc import Callable, Sequence
from ctypes import byref, c_float, c_int32, c_int64, c_uint64, c_void_p
from typing import Any

from snell.backends.cuda.device import Device
from snell.backends.cuda.targets import VECTOR_BYTES
from snell.errors import DeviceError
from snell.ir import dtypes
from snell.schedulers.gpu.library import Gemm, Operand

NAME = "cublaslt"
WORKSPACE = 32 << 20  # bytes, as its manual advises for Hopper
# From cublasLt.h, cublas_api.h and library_types.h.
_TYPES = {dtypes.f32: 0, dtypes.f16: 2, dtypes.bf16: 14}
_COMPUTE_32F, _COMPUTE_32F_FAST_TF32 = 68, 77
_TRANSA, _TRANSB, _BATCH_COUNT, _BATCH_OFFSET = 3, 4, 5, 6
_MAX_WORKSPACE, _REDUCTION_SCHEMES, _IN_COMPUTE_TYPE = 1, 3, 2
_ALIGNMENTS, _NOT_SUPPORTED = (5, 6, 7, 8), 15
_HEURISTIC_WORDS = 12

Call = Callable[[Sequence[int], int, int], None]  # takes the buffers, the workspace and the stream


def _finder() -> Any:
    return importlib.import_module("cuda.pathfinder")


@functools.cache
def _installed() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(_finder().load_nvidia_dynamic_lib("cublasLt").abs_path)
    except (RuntimeError, OSError):
        return None


def libraries(device: Device) -> tuple[str, ...]:
    return (NAME,) if device.is_emulated or _installed() else ()


def _call(device: Device, name: str, *arguments: object) -> None:
    name = f"cublasLt{name}"
    function = device.api.native(name) if device.is_emulated else getattr(_installed(), name)
    if status := function(*arguments):
        error = UnsupportedError if status == _NOT_SUPPORTED else DeviceError
        raise error(f"{name} failed with status {status}")


def _create(device: Device, what: str, *arguments: object) -> c_void_p:
    _call(device, f"{what}Create", byref(made := c_void_p()), *arguments)
    return made


def _set(device: Device, what: str, owner: c_void_p, attribute: int, value: Any) -> None:
    _call(
        device,
        f"{what}SetAttribute",
        owner,
        attribute,
        byref(value),
        c_uint64(ctypes.sizeof(value)),
    )


@functools.cache
def _handle(device: Device) -> c_void_p:
    return _create(device, "")


@functools.cache
def plan(device: Device, gemm: Gemm, tf32: bool) -> Call:
    """The library's own first choice. Sums of parts stay in f32."""

    def layout(operand: Operand, rows: int, columns: int) -> c_void_p:
        sizes = (columns, rows) if operand.is_transposed else (rows, columns)
        made = _create(
            device, "MatrixLayout", _TYPES[operand.dtype], *map(c_uint64, (*sizes, operand.leading))
        )
        _set(device, "MatrixLayout", made, _BATCH_COUNT, c_int32(gemm.batch))
        _set(device, "MatrixLayout", made, _BATCH_OFFSET, c_int64(operand.batch_stride))
        return made

    lossy = tf32 and gemm.a.dtype == dtypes.f32
    product = _create(
        device, "MatmulDesc", _COMPUTE_32F_FAST_TF32 if lossy else _COMPUTE_32F, _TYPES[dtypes.f32]
    )
    for attribute, operand in ((_TRANSA, gemm.a), (_TRANSB, gemm.b)):
        _set(device, "MatmulDesc", product, attribute, c_int32(operand.is_transposed))
    a, b, c = (
        layout(gemm.a, gemm.m, gemm.k),
        layout(gemm.b, gemm.k, gemm.n),
        layout(gemm.c, gemm.m, gemm.n),
    )
    preference = _create(device, "MatmulPreference")
    _set(device, "MatmulPreference", preference, _MAX_WORKSPACE, c_uint64(WORKSPACE))
    _set(device, "MatmulPreference", preference, _REDUCTION_SCHEMES, c_int32(_IN_COMPUTE_TYPE))
    for attribute in _ALIGNMENTS:
        _set(device, "MatmulPreference", preference, attribute, c_int32(VECTOR_BYTES))
    choice, count, handle = (c_uint64 * _HEURISTIC_WORDS)(), c_int32(), _handle(device)
    _call(
        device,
        "MatmulAlgoGetHeuristic",
        handle,
        product,
        a,
        b,
        c,
        c,
        preference,
        1,
        choice,
        byref(count),
    )
    if not count.value:
        raise UnsupportedError("cuBLASLt has no algorithm for this product")

    def run(buffers: Sequence[int], workspace: int, stream: int) -> None:
        x, y, z = (c_void_p(buffers[operand.buffer]) for operand in (gemm.a, gemm.b, gemm.c))
        operands = byref(c_float(1)), x, a, y, b, byref(c_float(0)), z, c, z, c
        rest = c_void_p(workspace), c_uint64(WORKSPACE), c_void_p(stream)
        _call(device, "Matmul", handle, product, *operands, choice, *rest)

    return run


class UnsupportedError(DeviceError):
    """The library declines a product, which is no fault."""
