"""The tensors in a model's safetensors files. Each is read only when the compiler asks for it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

import snell
from snell import ModelError
from snell.models.files import LFS_POINTER, Files

_DTYPES = {"F64": snell.f64, "F32": snell.f32, "F16": snell.f16, "BF16": snell.bf16}
_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    modified: int  # when the file last changed, which tells one checkpoint from its successor
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # that it is given out in

    def __array__(self, dtype: object = None, copy: object = None) -> NDArray[Any]:
        with _opened(self.path) as file:
            return np.asarray(file.get_tensor(self.name), self.dtype)


def tensors(files: Files) -> dict[str, StoredTensor]:
    names = [_SINGLE]
    if files.find(_SINGLE) is None and (shards := files.json(_INDEX).get("weight_map")):
        if not isinstance(shards, dict):
            raise ModelError(f"weight_map in {_INDEX} of {files.model} must be an object")
        names = sorted(set(map(str, shards.values())))
    found = {}
    for path in map(files.path, names):
        with _opened(path) as file:
            modified = path.stat().st_mtime_ns
            for name in file.keys():  # noqa: SIM118
                part = file.get_slice(name)
                if (dtype := _DTYPES.get(part.get_dtype())) is None:
                    raise ModelError(
                        f"{name} in {path} has type {part.get_dtype()}, which isn't supported"
                    )
                found[name] = StoredTensor(
                    path.absolute(), modified, name, tuple(part.get_shape()), dtype.numpy
                )
    return found


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:  # read, not mapped: mapped pages would count as the process's memory
        with safetensors.safe_open(path, "numpy", backend="pread") as file:
            yield file
    except OSError as error:
        raise ModelError(f"{path} can't be read: {error}") from None
    except safetensors.SafetensorError as error:
        with path.open("rb") as raw:
            if raw.read(64).startswith(LFS_POINTER.encode()):
                raise ModelError(
                    f"{path} is a Git LFS pointer, not weights: run `git lfs pull`"
                ) from None
        raise ModelError(f"{path} is truncated or damaged ({error}): fetch it again") from None
