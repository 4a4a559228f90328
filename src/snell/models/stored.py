"""Tensors in files. Each is read only when the compiler asks for it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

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


@dataclass(frozen=True)
class Stack(StoredTensor):
    parts: tuple[StoredTensor, ...]

    @staticmethod
    def of(name: str, parts: tuple[StoredTensor, ...]) -> Stack:
        return Stack(name, (len(parts), *parts[0].shape), parts[0].dtype, parts)

    def read(self) -> NDArray[Any]:
        stacked = np.empty(self.shape, self.dtype)
        for n, part in enumerate(self.parts):
            stacked[n] = part.read()
        return stacked


@dataclass(frozen=True)
class Half(StoredTensor):
    """The first or the last rows of each matrix in a stack."""

    whole: StoredTensor
    last: bool

    @staticmethod
    def of(name: str, whole: StoredTensor, last: bool) -> Half:
        count, rows, columns = whole.shape
        return Half(name, (count, rows // 2, columns), whole.dtype, whole, last)

    def read(self) -> NDArray[Any]:
        return np.split(self.whole.read(), 2, axis=1)[self.last]


@dataclass(frozen=True)
class Checkpoint:
    tensors: Mapping[str, StoredTensor]
    files: tuple[Path, ...]
    rename: Callable[[str], str]  # from the name that transformers uses
    is_gguf: bool = False
