"""A call's inputs, checked against what the model declares."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from snell.errors import ArgumentError, DTypeError, ShapeError
from snell.ir.dtypes import Array
from snell.onnx import elements
from snell.onnx.files.model import Model, Port
from snell.runtime import arrays


class Feed(NamedTuple):
    arrays: dict[str, Array]
    form: tuple[Any, ...]  # which inputs were given, the lengths of sequences, and the ranks
    names: dict[str, Any]  # for each input: the name of its array, a list of them, or None


def checked(model: Model, given: Mapping[str, Any]) -> Feed:
    if not isinstance(given, Mapping):
        raise ArgumentError(f"the inputs are a dict of arrays by name, not {type(given).__name__}")
    ports = [*model.inputs, *(x for x in model.defaults if x.name in given)]
    if unknown := set(given).difference(x.name for x in ports):
        known = [x.name for x in model.inputs]
        raise ArgumentError(f"there is no input {unknown.pop()!r}; the inputs are {known}")
    found: dict[str, Array] = {}
    names: dict[str, Any] = {}
    for port in ports:
        value = given.get(port.name)
        if value is None and not port.type.startswith("optional"):
            raise ArgumentError(f"input {port.name!r} is missing")
        if value is None:
            names[port.name] = None
        elif "seq(" in port.type:
            items = {f"{port.name}[{n}]": _array(x, port) for n, x in enumerate(value)}
            found |= items
            names[port.name] = list(items)
        else:
            found[port.name], names[port.name] = _array(value, port), port.name
    return Feed(found, (*names, *((name, x.ndim) for name, x in found.items())), names)


def _array(value: Any, port: Port) -> Array:
    what, declared = f"input {port.name!r}", elements.numpy(port.element)
    if arrays.is_array(value):
        array = value if isinstance(value, np.ndarray) else arrays.to_numpy(value, what)
        arrays.require_plain_class(array, what)
    else:
        array = _from_python(value, declared, what)
    if array.dtype != declared:
        raise DTypeError(f"{what} must be {declared}, and got {array.dtype}")
    shape = port.shape
    if shape is not None and port.type.startswith("tensor"):
        pairs = zip(shape, array.shape, strict=False)
        if len(shape) != array.ndim or any(isinstance(a, int) and a != b for a, b in pairs):
            raise ShapeError(f"{what} has shape {array.shape}, and must have {shape}")
    return np.asarray(array, elements.dtype(port.element).numpy, order="C")


def _from_python(value: Any, dtype: np.dtype[Any], what: str) -> Array:
    try:
        return np.array(value, dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise DTypeError(f"{what} must be an array of {dtype}: {error}") from None
