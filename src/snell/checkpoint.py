"""All of a program's state in one safetensors file: parameters, optimiser and random numbers."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from snell.driver.program import Program
from snell.errors import CheckpointError
from snell.ir import dtypes
from snell.ir.dtypes import Array
from snell.store.cache import replacing

__all__ = ["load", "save"]
KIND, FORMAT = "snell checkpoint", 1


def save(program: Program, path: str | os.PathLike[str]) -> None:
    """The file is replaced at once or not at all, even if the process or the machine dies."""
    state = program.clone().state  # of one moment, whatever other threads call
    arrays = {name: x.astype(_stored(x.dtype), "C", copy=False) for name, x in state.items()}
    metadata = {"kind": KIND, "format": str(FORMAT)}
    try:
        with replacing(Path(path).resolve()) as partial:
            safetensors.numpy.save_file(arrays, partial, metadata)
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"can't write the checkpoint {path}: {error}") from error


def load(program: Program, path: str | os.PathLike[str], *, strict: bool = True) -> None:
    """Sets the program's state, unless anything doesn't fit.

    Without `strict`, a tensor that only one of them has is passed over.
    """
    try:
        with safetensors.safe_open(path, "numpy") as file:
            _check_format(file.metadata() or {}, path)
            stored = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"can't read the checkpoint {path}: {error}") from error
    if problem := _misfit(program, stored, strict):
        raise CheckpointError(f"the checkpoint {path} doesn't fit this program: {problem}")
    for name in stored.keys() & set(program.state):
        program.state[name] = stored[name].astype(program._states[name].dtype.numpy, copy=False)


def _stored(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """safetensors has no integers of less than a byte."""
    return np.dtype(np.uint8) if dtypes.from_numpy(dtype).bits in range(2, 8) else dtype


def _check_format(metadata: Mapping[str, str], path: object) -> None:
    if metadata.get("kind") == KIND and metadata.get("format") != str(FORMAT):
        raise CheckpointError(
            f"the checkpoint {path} has format {metadata.get('format')}, and this snell reads"
            f" format {FORMAT}: upgrade it"
        )


def _misfit(program: Program, stored: Mapping[str, Array], strict: bool) -> str | None:
    for name, node in program._states.items():
        wanted = f"{_stored(node.dtype.numpy)}{list(node.shape)}"
        if name not in stored and strict:
            return f"it has no tensor {name!r}"
        if (x := stored.get(name)) is not None and (own := f"{x.dtype}{list(x.shape)}") != wanted:
            return f"its {name!r} is {own}, and the program's is {wanted}"
    if strict and (extra := sorted(stored.keys() - set(program.state))):
        return f"the program has no state {extra[0]!r}"
    return None if stored.keys() & set(program.state) else "they have no tensor in common"
