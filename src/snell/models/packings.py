"""Weights that a checkpoint stores quantised, as rows of bytes that a graph decodes.

Whatever wrote them, each group of a row has a scale, a zero, and a byte for each code. The compiler
packs the codes to their width at load time. GGML's own block types are in `nn/ggml.py`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import snell
from snell import Tensor, nn
from snell.ir import dtypes
from snell.models.stored import StoredTensor
from snell.nn import ggml
from snell.nn.formats import Fp8
from snell.nn.ggml_fields import as_bytes
from snell.nn.quantised import in_blocks

BLOCK = 32  # elements that are summed in integers
FLOATS = {"E4M3": nn.e4m3, "E5M2": nn.e5m2}
INTEGERS = {"U2": dtypes.u2, "U4": dtypes.u4}
_HEADER = 5  # bytes: an f32 scale, and a zero


class Groups(NamedTuple):
    """An element is `(code - zero) * scale`."""

    codes: NDArray[Any]  # (..., groups, elements)
    scales: NDArray[Any]  # (..., groups)
    zeros: NDArray[Any] | int = 0


def kind_of(code: str, group: int, columns: int) -> str | None:
    """None if such groups can't stay packed."""
    fits = columns % group == 0 and (code in FLOATS or group % BLOCK == 0)
    return f"{code}/{group}" if fits else None


@dataclass(frozen=True)
class Grouped(StoredTensor):
    """It is given out dequantised, unless it is asked for `packed`."""

    def groups(self) -> Groups:
        raise NotImplementedError

    def read(self) -> NDArray[Any]:
        codes, scales, zeros = self.groups()
        values = codes.astype(np.float32) - np.asarray(zeros, np.float32)[..., None]
        values *= scales.astype(np.float32)[..., None]
        return values.reshape(*self.shape[:-1], -1)[..., : self.shape[-1]]

    def packed(self) -> StoredTensor:
        group = int(str(self.kind).partition("/")[2])
        shape = *self.shape[:-1], self.shape[-1] // group * (_HEADER + group)
        return _Rows(self.name, shape, np.dtype(np.uint8), self)


@dataclass(frozen=True)
class _Rows(StoredTensor):
    whole: Grouped

    def read(self) -> NDArray[Any]:
        codes, scales, zeros = self.whole.groups()
        own = np.ascontiguousarray(scales, "<f4")[..., None].view(np.uint8)
        zeros = np.broadcast_to(np.asarray(zeros, np.uint8), scales.shape)[..., None]
        return np.concatenate([own, zeros, codes.view(np.uint8)], -1).reshape(self.shape)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Integers(nn.Quantised):
    zeros: Tensor

    def _for_each_block(self, x: Tensor) -> Tensor:
        return x.repeat_interleave(self.codes.shape[-2] // x.shape[-1], -1)

    @property
    def factors(self) -> Tensor:
        return self._for_each_block(self.scales)

    @property
    def offsets(self) -> Tensor:
        return -self._for_each_block(self.zeros.float()) * self.factors


class _Floats(Fp8):
    """With several scales in a row."""

    def times(self, x: Tensor) -> Tensor:
        return x.float() @ self.dequantise().mT


def decoded(rows: Tensor, kind: str) -> nn.Quantised:
    if kind in ggml.TYPES:
        return nn.from_gguf(rows, kind)
    code, _, size = kind.partition("/")
    scale, zero, codes = in_blocks(rows, _HEADER + int(size), kind).split([4, 1, int(size)], -1)
    a, b, c, d = scale.to(snell.u32).unbind(-1)
    scales = (a + (b << 8) + (c << 16) + (d << 24)).view(snell.f32)
    if code in FLOATS:
        form = Fp8 if scales.shape[-1] == 1 else _Floats
        return form(codes.view(snell.i8), scales * FLOATS[code].unit, kind=FLOATS[code])
    blocks = codes.flatten(-2).unflatten(-1, (-1, BLOCK))
    if code == "U8":  # less 128, they fit the dot instructions for signed bytes
        return _Integers((blocks ^ 128).view(snell.i8), scales, zeros=as_bytes(zero ^ 128))
    return _Integers(blocks.to(INTEGERS[code]), scales, zeros=as_bytes(zero))
