"""The header of a GGUF file, or of the shards of a split one, and the tensors that it lists."""

import math
import re
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

import snell
from snell import ModelError
from snell.models.files import refuse_pointer
from snell.models.stored import StoredTensor
from snell.nn.ggml import TYPES

MOST_ENTRIES = 1 << 16  # keys or tensors in a header
LONGEST_LIST = 1 << 22
LONGEST_TEXT = 1 << 26  # bytes
FLOATS = {"F32": snell.f32, "F16": snell.f16, "BF16": snell.bf16}
SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_Type = gguf.GGUFValueType


@dataclass(frozen=True)
class Tensor(StoredTensor):
    """One of a block type is given out dequantised, unless it is asked for `packed`."""

    path: Path
    offset: int
    nbytes: int
    element: np.dtype[Any]  # of the file
    paired: int = 0  # rows in a head, if those that RoPE turns together are neighbours

    def packed(self) -> "Tensor":
        row = self.nbytes // math.prod(self.shape[:-1])
        return replace(self, shape=(*self.shape[:-1], row), dtype=self.element, kind=None)

    def read(self) -> NDArray[Any]:
        count = self.nbytes // self.element.itemsize
        data = np.fromfile(self.path, self.element, count, offset=self.offset)
        if len(data) < count:
            raise ModelError(f"{self.path} was truncated while it was being read")
        if self.paired:
            data = data.reshape(self.shape[0] // self.paired, self.paired // 2, 2, -1).swapaxes(
                1, 2
            )
        data = data.reshape(*self.shape[:-1], -1)
        return gguf.dequantize(data, gguf.GGMLQuantizationType[self.kind]) if self.kind else data


class _Reader(gguf.GGUFReader):
    """The package's reader trusts every count, and makes two arrays for each token of a vocabulary,
    which takes seconds. This one checks counts first, and reads a list as one value."""

    def __init__(self, path: Path) -> None:
        self.lists: dict[int, Any] = {}  # by the numbers of their keys
        super().__init__(path)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return super()._get(offset, dtype, count, override_order)

    def _get_str(self, offset: int) -> Any:
        _limit(self._get(offset, np.uint64)[0], LONGEST_TEXT, "bytes in a string")
        return super()._get_str(offset)

    def _build_fields(self, offs: int, count: int) -> int:
        if self.endianess != gguf.GGUFEndian.LITTLE:
            raise ValueError("it is big-endian")
        _limit(self.fields["GGUF.tensor_count"].contents(), MOST_ENTRIES, "tensors")
        return super()._build_fields(offs, _limit(count, MOST_ENTRIES, "keys"))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != _Type.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = struct.unpack("<IQ", self._get(orig_offs, np.uint8, 12))
        _limit(count, LONGEST_LIST, "items in a list")
        at, data, values = orig_offs + 12, self.data.data, []
        if (dtype := self.gguf_scalar_to_np.get(_Type(kind))) is not None:
            values, at = self._get(at, dtype, count).tolist(), at + count * np.dtype(dtype).itemsize
        elif kind != _Type.STRING:
            raise ValueError("it has a list of lists")
        for _ in range(count if kind == _Type.STRING else 0):
            (size,) = struct.unpack_from("<Q", data, at)
            if (at := at + 8 + _limit(size, LONGEST_TEXT, "bytes in a string")) > len(data):
                raise EOFError
            values.append(str(data[at - size : at], "utf-8", "replace"))
        self.lists[len(self.fields)] = values
        return at - orig_offs, [], [], [_Type.ARRAY]

    def _get_tensor_info_field(self, orig_offs: int) -> Any:
        rank = self._get(orig_offs + 8 + int(self._get(orig_offs, np.uint64)[0]), np.uint32)
        _limit(rank[0], 4, "dims in a tensor")
        return super()._get_tensor_info_field(orig_offs)

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        """Nothing is mapped: its pages would count as the process's memory."""
        self.listed: list[Any] = [
            (x.name, x.parts[3].tolist()[::-1], *map(_first, x.parts[4:])) for x in fields
        ]

    def metadata(self) -> dict[str, Any]:
        fields = enumerate(self.fields.items())
        return {key: self.lists[n] if n in self.lists else x.contents() for n, (key, x) in fields}


def _first(array: NDArray[Any]) -> int:
    return int(array[0])


def _limit(count: Any, most: int, what: str) -> int:
    if count > most:
        raise ValueError(f"its header claims {int(count):,} {what}, and the limit is {most:,}")
    return int(count)


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Tensor]


def read(name: str, locate: Callable[[str], Path]) -> Header:
    """`name` may be that of any shard. `locate` finds a file, or says that it is missing."""
    count = int(shard[2]) if (shard := SHARD.search(name)) else 1
    first = _read_one(locate(SHARD.sub(r"-00001-of-\2", name)))
    if (stated := first.metadata.get("split.count") or count) != count:
        raise ModelError(
            f"{first.path} is one of {stated!r:.20} shards, whose names must end as in "
            f"-00001-of-{stated!s:0>5.5}.gguf"
        )
    tensors = dict(first.tensors)
    for n in range(2, count + 1):
        tensors |= _read_one(locate(SHARD.sub(rf"-{n:05}-of-\2", name))).tensors
    return replace(first, tensors=tensors)


def _read_one(path: Path) -> Header:
    refuse_pointer(path)
    path, status = path.absolute(), path.stat()
    try:
        if status.st_size < 24:
            raise EOFError
        reader = _Reader(path)
        metadata = reader.metadata()
    except (EOFError, struct.error):
        raise ModelError(f"{path} is truncated, within its header: fetch it again") from None
    except (ValueError, KeyError) as error:
        raise ModelError(f"{path} isn't a GGUF file that snell can read: {error}") from None
    tensors, known = {}, {x.value: x for x in gguf.GGMLQuantizationType}
    for name, shape, number, offset in reader.listed:
        kind = known[number].name if number in known else f"number {number}"
        if kind not in (*FLOATS, *TYPES):
            raise ModelError(
                f"{name!r:.80} in {path} has type {kind}, which isn't supported; "
                f"snell has {', '.join([*FLOATS, *TYPES])}"
            )
        block, size = gguf.GGML_QUANT_SIZES[known[number]]
        if name in tensors or not shape or 0 in shape or shape[-1] % block:
            raise ModelError(f"{path} is damaged: it lists {name!r:.80} as {kind} of {shape}")
        nbytes, offset = math.prod(shape) // block * size, int(reader.data_offset) + offset
        if offset + nbytes > status.st_size:
            raise ModelError(
                f"{path} is truncated or damaged: {name!r:.80} would end at byte "
                f"{offset + nbytes:,}, of {status.st_size:,}; fetch it again"
            )
        given, held = (FLOATS.get(kind, x).numpy for x in (snell.f32, snell.u8))
        place = path, offset, nbytes, held
        tensors[name] = Tensor(name, tuple(shape), given, *place, kind=kind if block > 1 else None)
    return Header(path, metadata, tensors)
