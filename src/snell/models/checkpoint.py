"""The tensors in a model's safetensors files."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
from numpy.typing import NDArray

import snell
from snell import ModelError
from snell.models.files import Files, refuse_pointer
from snell.models.stored import Checkpoint, StoredTensor

_DTYPES = {"F64": snell.f64, "F32": snell.f32, "F16": snell.f16, "BF16": snell.bf16}
_DTYPES |= {"I64": snell.i64, "I32": snell.i32, "I8": snell.i8, "U8": snell.u8}
_DTYPES |= {"BOOL": snell.bool}
_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"


@dataclass(frozen=True)
class _Tensor(StoredTensor):
    path: Path
    key: str  # in that file

    def read(self) -> NDArray[Any]:
        with _opened(self.path) as file:
            array: NDArray[Any] = file.get_tensor(self.key)
            return array


def read(files: Files) -> Checkpoint:
    names = [_SINGLE]
    if files.find(_SINGLE) is None and files.find(_INDEX):
        shards = files.json(_INDEX).get("weight_map")
        if not (shards and isinstance(shards, dict)):
            raise ModelError(f"weight_map in {_INDEX} of {files.model} must be an object")
        names = sorted(set(map(str, shards.values())))
    found, paths = {}, [files.path(name).absolute() for name in names]
    for path in paths:
        with _opened(path) as file:
            for name in file.keys():  # noqa: SIM118
                part = file.get_slice(name)
                if (dtype := _DTYPES.get(part.get_dtype())) is None:
                    raise ModelError(
                        f"{name} in {path} has type {part.get_dtype()}, which isn't supported"
                    )
                found[name] = _Tensor(name, tuple(part.get_shape()), dtype.numpy, path, name)

    def rename(name: str) -> str:
        """A model that also sees pictures keeps its text part in one of two places."""
        nested = f"language_model.{name}", name.replace("model.", "model.language_model.", 1)
        return next((x for x in nested if x in found), name)

    return Checkpoint(found, tuple(paths), rename)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:  # read, not mapped: mapped pages would count as the process's memory
        with safetensors.safe_open(path, "numpy", backend="pread") as file:
            yield file
    except OSError as error:
        raise ModelError(f"{path} can't be read: {error}") from None
    except safetensors.SafetensorError as error:
        refuse_pointer(path)
        raise ModelError(f"{path} is truncated or damaged ({error}): fetch it again") from None
