"""Checkpoints that were saved quantised: in fp8, mxfp4, AWQ, GPTQ or compressed-tensors' forms.

The several tensors that stand for a matrix become one, under the name that the matrix would have.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snell import ModelError
from snell.models.config import Config
from snell.models.packings import Grouped, Groups, kind_of
from snell.models.stored import StoredTensor

Tensors = dict[str, StoredTensor]
_F32 = np.dtype(np.float32)
_CODES = {"float8_e4m3fn": "E4M3", "float8_e5m2": "E5M2", "int8": "U8"}
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of eight neighbouring outputs
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
# These are for rounding activations and the KV cache, which snell does its own way.
_FOR_ACTIVATIONS = re.compile(r"[._](input|activation|k|v|q)_(scale|zero_point|scale_ub)$")


def _fields(words: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Along the last dim, from the lowest bits of each word up."""
    octets = np.ascontiguousarray(words).view(np.uint8)[..., None]
    fields = octets >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return fields.reshape(*words.shape[:-1], -1).astype(np.uint8, copy=False)


def _in_groups(codes: NDArray[Any], size: int) -> NDArray[Any]:
    padding = [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % size)]
    return np.pad(codes, padding).reshape(*codes.shape[:-1], -1, size)


@dataclass(frozen=True)
class _Scaled(Grouped):
    """Bytes, with a scale for each tile of so many rows and columns."""

    codes: StoredTensor
    scales: StoredTensor
    tile: tuple[int, int]

    def groups(self) -> Groups:
        codes, scales = _in_groups(self.codes.read(), self.tile[1]), self.scales.read()
        if scales.dtype == np.uint8:  # the exponents alone
            scales = np.exp2(scales.astype(np.float32) - 127)
        scales = scales.repeat(self.tile[0], -2)[..., : self.shape[-2], :]
        if codes.dtype == np.int8:
            return Groups(codes.view(np.uint8) ^ 128, scales, 128)
        return Groups(codes, scales)


@dataclass(frozen=True)
class _Integers(Grouped):
    """`unpack` takes the arrays of its `parts`, and gives codes, scales and zeros, for each row."""

    parts: tuple[StoredTensor, ...]
    unpack: Callable[..., Groups]
    bits: int

    def groups(self) -> Groups:
        codes, scales, zeros = self.unpack(self.bits, *(x.read() for x in self.parts))
        rows, columns = self.shape
        zeros = np.broadcast_to(zeros, scales.shape) if isinstance(zeros, int) else zeros[:rows]
        size = -(-columns // scales.shape[-1])
        return Groups(_in_groups(codes[:, :columns], size), scales, zeros)


@dataclass(frozen=True)
class _Reordered(_Integers):
    """Each column says which group it is in, so that the groups don't lie side by side."""

    order: StoredTensor

    def read(self) -> NDArray[Any]:
        codes, scales, zeros = self.groups()
        order, codes = self.order.read(), codes.reshape(self.shape[0], -1)[:, : self.shape[1]]
        return (codes.astype(np.float32) - np.take(zeros, order, 1)) * scales[:, order]


@dataclass(frozen=True)
class _Mxfp4(StoredTensor):
    blocks: StoredTensor  # (..., blocks in a row, 16): neighbours share a byte
    exponents: StoredTensor

    def read(self) -> NDArray[Any]:
        codes, exponents = _fields(self.blocks.read(), 4), self.exponents.read()[..., None]
        if self.kind:
            return np.ldexp(_E2M1[codes], exponents.astype(np.int32) - 127).reshape(self.shape)
        halves = codes[..., :16] | codes[..., 16:] << 4
        return np.concatenate([exponents, halves], -1).reshape(self.shape)

    def packed(self) -> StoredTensor:
        """As GGML's blocks."""
        shape = *self.shape[:-1], self.shape[-1] // 32 * 17
        return replace(self, shape=shape, dtype=np.dtype(np.uint8), kind=None)


def _awq(bits: int, codes: NDArray[Any], zeros: NDArray[Any], scales: NDArray[Any]) -> Groups:
    def outputs(words: NDArray[Any]) -> NDArray[Any]:
        return (
            _fields(words, bits).reshape(len(words), -1, 8)[..., _AWQ_ORDER].reshape(len(words), -1)
        )

    return Groups(outputs(codes).T, scales.T, outputs(zeros).T)


def _gptq_v2(bits: int, codes: NDArray[Any], zeros: NDArray[Any], scales: NDArray[Any]) -> Groups:
    return Groups(_fields(codes.T, bits), scales.T, _fields(zeros, bits).T)


def _gptq(bits: int, *arrays: NDArray[Any]) -> Groups:
    """It stores each zero less one."""
    codes, scales, zeros = _gptq_v2(bits, *arrays)
    return Groups(codes, scales, zeros + 1 & (1 << bits) - 1)


def _compressed(
    bits: int, codes: NDArray[Any], scales: NDArray[Any], *zeros: NDArray[Any]
) -> Groups:
    return Groups(
        _fields(codes, bits), scales, _fields(zeros[0].T, bits).T if zeros else 1 << bits - 1
    )


@dataclass(frozen=True)
class Method:
    bits: int
    unpack: Callable[..., Groups] | None = None  # of codes that are packed into words
    tile: tuple[int, ...] = ()  # of a scale for floats


def method_of(raw: Mapping[str, Any]) -> Method | None:
    """From a config.json."""
    whole = Config(raw)
    config = whole.section("quantization_config")
    if not config.raw:
        return None
    readers = {"awq": _awq_method, "gptq": _gptq_method, "compressed-tensors": _compressed_method}
    readers |= dict.fromkeys(("fp8", "fbgemm_fp8", "mxfp8"), _fp8_method)
    readers["mxfp4"] = lambda _: Method(4)
    if not config.get("quant_method"):
        whole.refuse("quantization_config")
    method: Method = config.choice("quant_method", "", readers)(config)
    return method


def _bits(config: Config, key: str, *widths: int) -> int:
    if (bits := config.count(key, widths[0])) not in widths:
        config.refuse(key, f"; snell has {', '.join(map(str, sorted(widths)))}")
    return bits


def _fp8_method(config: Config) -> Method:
    return Method(8, tile=tuple(map(int, config.numbers("weight_block_size"))))


def _awq_method(config: Config) -> Method:
    for key in ("version", "format"):
        config.choice(key, "gemm", dict.fromkeys(("gemm", "GEMM")))
    return Method(_bits(config, "bits", 4), _awq)


def _gptq_method(config: Config) -> Method:
    key = "checkpoint_format" if config.get("checkpoint_format") else "format"
    if config.get("dynamic"):
        config.refuse("dynamic")
    unpack = config.choice(key, "gptq", {"gptq": _gptq, "gptq_v2": _gptq_v2})
    return Method(_bits(config, "bits", 4, 2, 8), unpack)


def _compressed_method(config: Config) -> Method:
    for key in ("transform_config", "sparsity_config"):
        if config.get(key):
            config.refuse(key)
    forms = dict.fromkeys(("float-quantized", "int-quantized", "naive-quantized"))
    unpack = config.choice("format", "pack-quantized", forms | {"pack-quantized": _compressed})
    groups = config.section("config_groups")
    each = [groups.section(name).section("weights") for name in groups.raw]
    widths = (4, 8) if unpack else (8,)
    found = {(_bits(x, "num_bits", *widths), *map(int, x.numbers("block_structure"))) for x in each}
    if len(found) != 1:
        config.refuse("config_groups", ": all need one width and one size of block")
    bits, *tile = found.pop()
    return Method(bits, unpack, tuple(tile))


def merged(tensors: Mapping[str, StoredTensor], method: Method) -> Tensors:
    left = {name: x for name, x in tensors.items() if not _FOR_ACTIVATIONS.search(name)}
    found: Tensors = {}
    for name in list(left):
        try:
            if name in left and (matrix := _matrix(name, left, method)):
                found[matrix.name] = matrix
        except KeyError as error:
            raise ModelError(f"the checkpoint lacks the tensor {error.args[0]}") from None
    return left | found


def _matrix(name: str, left: Tensors, method: Method) -> StoredTensor | None:
    """The one whose codes have this name. Its parts are taken out of those that are `left`."""
    layer, _, last = name.rpartition(".")
    if last == "qweight" and method.unpack:
        codes, zeros, scales = (left.pop(f"{layer}.{x}") for x in (last, "qzeros", "scales"))
        columns = codes.shape[0] * (1 if method.unpack is _awq else 32 // method.bits)
        shape, order = (scales.shape[-1], columns), left.pop(f"{layer}.g_idx", None)
        words = math.prod(shape) * method.bits // 32, math.prod(scales.shape) * method.bits // 32
        _require(name, (math.prod(codes.shape), math.prod(zeros.shape)) == words)
        return _integers(layer, shape, (codes, zeros, scales), scales.shape[0], order, method)
    if last == "weight_packed" and method.unpack:
        codes, scales = left.pop(name), left.pop(f"{layer}.weight_scale")
        rows, columns = np.asarray(left.pop(f"{layer}.weight_shape")).tolist()
        _require(name, codes.shape == (rows, -(-columns * method.bits // 32)))
        points = [left.pop(key) for key in [f"{layer}.weight_zero_point"] if key in left]
        order, parts = left.pop(f"{layer}.weight_g_idx", None), (codes, scales, *points)
        return _integers(layer, (rows, columns), parts, scales.shape[-1], order, method)
    if name.endswith("_blocks") and left[name].shape[-1:] == (16,):
        own = name.removesuffix("_blocks")
        blocks, exponents = left.pop(name), left.pop(f"{own}_scales")
        _require(name, blocks.shape[:-1] == exponents.shape)
        whole = *exponents.shape[:-1], exponents.shape[-1] * 32
        return _Mxfp4(own, whole, _F32, blocks, exponents, kind="MXFP4").transposed()
    return _scaled(name, left, method) if left[name].dtype.name in _CODES else None


def _require(name: str, fits: bool) -> None:
    if not fits:
        raise ModelError(f"the shape of {name} doesn't fit its scales, or quantization_config")


def _integers(
    layer: str,
    shape: tuple[int, int],
    parts: tuple[StoredTensor, ...],
    groups: int,
    order: StoredTensor | None,
    method: Method,
) -> StoredTensor:
    assert method.unpack
    size = -(-shape[1] // groups)
    given = f"{layer}.weight", shape
    if order is not None and not np.array_equal(order, np.arange(shape[1]) // size):
        _require(order.name, order.shape == shape[1:] and set(order.read()) <= set(range(groups)))
        return _Reordered(*given, np.dtype(np.float16), parts, method.unpack, method.bits, order)
    _require(parts[0].name, shape[1] % groups == 0)
    kind = kind_of(f"U{method.bits}", size, shape[1])
    return _Integers(*given, _F32, parts, method.unpack, method.bits, kind=kind)


def _scaled(name: str, left: Tensors, method: Method) -> StoredTensor:
    codes = left.pop(name)
    key = next((x for x in (f"{name}_scale_inv", f"{name}_scale") if x in left), f"{name}_scale")
    scales, (*outer, rows, columns) = left.pop(key), codes.shape
    if len(scales.shape) < len(codes.shape) or math.prod(scales.shape) == 1:
        scales = scales.reshaped(*outer, math.prod(scales.shape) // math.prod(outer), 1)
    *_, down, across = scales.shape
    height, width = method.tile if len(method.tile) == 2 else (rows // down, columns // across)
    _require(
        name, height * width > 0 and (-(-rows // height), -(-columns // width)) == (down, across)
    )
    width = min(width, columns)
    kind = kind_of(_CODES[codes.dtype.name], width, columns)
    return _Scaled(name, codes.shape, _F32, codes, scales, (height, width), kind=kind)
