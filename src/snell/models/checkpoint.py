"""The tensors in a model's safetensors files."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from snell import ModelError
from snell.models import prequantised
from snell.models.files import Files, refuse_pointer
from snell.models.stored import Checkpoint, StoredTensor

_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_DTYPES |= {"I64": "int64", "I32": "int32", "I8": "int8", "U8": "uint8", "BOOL": "bool"}
_DTYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}
_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"


@dataclass(frozen=True)
class _Tensor(StoredTensor):
    path: Path
    offset: int
    element: np.dtype[Any]  # of the file

    def read(self) -> NDArray[Any]:
        """Read, not mapped: mapped pages would count as the process's memory."""
        count = math.prod(self.shape)
        try:
            data = np.fromfile(self.path, self.element, count, offset=self.offset)
        except OSError as error:
            raise ModelError(f"{self.path} can't be read: {error}") from None
        if len(data) < count:
            raise ModelError(f"{self.path} was truncated while it was being read")
        return data.reshape(self.shape)


def read(files: Files) -> Checkpoint:
    names = [_SINGLE]
    if files.find(_SINGLE) is None and files.find(_INDEX):
        shards = files.json(_INDEX).get("weight_map")
        if not (shards and isinstance(shards, dict)):
            raise ModelError(f"weight_map in {_INDEX} of {files.model} must be an object")
        names = sorted(set(map(str, shards.values())))
    paths = [files.path(name).absolute() for name in names]
    found = {name: x for path in paths for name, x in tensors_in(path).items()}
    if method := prequantised.method_of(files.json("config.json")):
        found = prequantised.merged(found, method)

    def rename(name: str) -> str:
        """A model that also sees pictures keeps its text part in one of three places."""
        inner = (name.replace("model.", f"model.{x}_model.", 1) for x in ("language", "text"))
        nested = f"language_model.{name}", *inner
        return next((x for x in nested if x in found), name)

    return Checkpoint(found, tuple(paths), rename)


def tensors_in(path: Path) -> dict[str, StoredTensor]:
    """The library gives NumPy no floats of eight bits. It has checked that the tensors lie end to
    end up to the end of the file, which says where each starts."""
    found: dict[str, StoredTensor] = {}
    with _opened(path) as file:
        offset = path.stat().st_size
        for name in reversed(file.offset_keys()):
            part = file.get_slice(name)
            if part.get_dtype() not in _DTYPES:
                raise ModelError(
                    f"{name} in {path} has type {part.get_dtype()}, which isn't supported"
                )
            shape, dtype = tuple(part.get_shape()), np.dtype(_DTYPES[part.get_dtype()])
            offset -= math.prod(shape) * dtype.itemsize
            found[name] = _Tensor(name, shape, dtype, path, offset, dtype)
    return dict(sorted(found.items()))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy", backend="pread") as file:
            yield file
    except OSError as error:
        raise ModelError(f"{path} can't be read: {error}") from None
    except safetensors.SafetensorError as error:
        refuse_pointer(path)
        raise ModelError(f"{path} is truncated or damaged ({error}): fetch it again") from None
