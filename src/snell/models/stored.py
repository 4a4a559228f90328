"""Tensors in files, and rearrangements of them. Each is read only when the compiler asks for it.

A tensor of a block type keeps that type for as long as its rows stay whole.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # that it is given out in
    kind: str | None = field(default=None, kw_only=True)  # a block type, such as Q4_K

    def read(self) -> NDArray[Any]:
        raise NotImplementedError

    def packed(self) -> StoredTensor:
        """The bytes of each row, if it has a block type."""
        raise NotImplementedError

    def __array__(self, dtype: object = None, copy: object = None) -> NDArray[Any]:
        return np.asarray(self.read(), self.dtype)

    def named(self, name: str) -> StoredTensor:
        return replace(self, name=name)

    def reshaped(self, *shape: int) -> StoredTensor:
        if shape == self.shape:
            return self
        kind = self.kind if shape[-1:] == self.shape[-1:] else None
        return _Reshaped(self.name, shape, self.dtype, self, kind=kind)

    def permuted(self, *order: int) -> StoredTensor:
        if order == tuple(range(len(order))):
            return self
        shape = tuple(self.shape[dim] for dim in order)
        kind = self.kind if order[-1] == len(order) - 1 else None
        return _Permuted(self.name, shape, self.dtype, self, order, kind=kind)

    def transposed(self) -> StoredTensor:
        *outer, rows, columns = range(len(self.shape))
        return self.permuted(*outer, columns, rows)

    def sliced(self, dim: int, start: int | None, stop: int | None, step: int = 1) -> StoredTensor:
        dim %= len(self.shape)
        kept = range(self.shape[dim])[start:stop:step]
        if len(kept) == self.shape[dim]:
            return self
        shape = *self.shape[:dim], len(kept), *self.shape[dim + 1 :]
        kind = self.kind if dim < len(shape) - 1 else None
        return _Sliced(self.name, shape, self.dtype, self, dim, kept, kind=kind)


def joined(parts: Sequence[StoredTensor], dim: int) -> StoredTensor:
    first = parts[0]
    dim %= len(first.shape)
    shape = *first.shape[:dim], sum(x.shape[dim] for x in parts), *first.shape[dim + 1 :]
    keeps_blocks = dim < len(shape) - 1 and all(x.kind == first.kind for x in parts)
    dtype = first.dtype if all(x.dtype == first.dtype for x in parts) else np.dtype(np.float32)
    kind = first.kind if keeps_blocks else None
    return _Joined(first.name, shape, dtype, tuple(parts), dim, kind=kind)


def stacked(parts: Sequence[StoredTensor], dim: int = 0) -> StoredTensor:
    shape = parts[0].shape
    dim %= len(shape) + 1
    return joined([x.reshaped(*shape[:dim], 1, *shape[dim:]) for x in parts], dim)


@dataclass(frozen=True)
class _Reshaped(StoredTensor):
    whole: StoredTensor

    def read(self) -> NDArray[Any]:
        return self.whole.read().reshape(self.shape)

    def packed(self) -> StoredTensor:
        rows = self.whole.packed()
        return rows.reshaped(*self.shape[:-1], rows.shape[-1])


@dataclass(frozen=True)
class _Permuted(StoredTensor):
    whole: StoredTensor
    order: tuple[int, ...]

    def read(self) -> NDArray[Any]:
        return self.whole.read().transpose(self.order)

    def packed(self) -> StoredTensor:
        return self.whole.packed().permuted(*self.order)

    def permuted(self, *order: int) -> StoredTensor:
        return self.whole.permuted(*(self.order[dim] for dim in order)).named(self.name)


@dataclass(frozen=True)
class _Sliced(StoredTensor):
    whole: StoredTensor
    dim: int
    kept: range

    def read(self) -> NDArray[Any]:
        return self.whole.read().take(self.kept, self.dim)

    def packed(self) -> StoredTensor:
        return self.whole.packed().sliced(self.dim, self.kept.start, self.kept.stop, self.kept.step)


@dataclass(frozen=True)
class _Joined(StoredTensor):
    parts: tuple[StoredTensor, ...]
    dim: int

    def read(self) -> NDArray[Any]:
        """One part at a time, so that it takes little more memory than the whole."""
        whole, start = np.empty(self.shape, self.dtype), 0
        for part in self.parts:
            stop = start + part.shape[self.dim]
            whole[(slice(None),) * self.dim + (slice(start, stop),)] = part.read()
            start = stop
        return whole

    def packed(self) -> StoredTensor:
        return joined([x.packed() for x in self.parts], self.dim)


class LowRank(NamedTuple):
    """An adapter's change to a matrix, which is `scale * up @ down`."""

    down: StoredTensor
    up: StoredTensor
    scale: float


def adapter_key(name: str) -> str:
    """A tensor's name, without the parts that say how its model is wrapped."""
    wrappers = "base_model", "model", "language_model", "text_model", "transformer"
    return ".".join(x for x in name.split(".") if x not in wrappers)


@dataclass(frozen=True)
class Checkpoint:
    tensors: Mapping[str, StoredTensor]
    files: tuple[Path, ...]
    rename: Callable[[str], str]  # from the name that transformers uses
    is_gguf: bool = False
    adapters: Mapping[str, LowRank] = field(default_factory=dict)  # by `adapter_key`
