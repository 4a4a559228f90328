"""What a traced function returned, as a template that each call fills with its own arrays."""

import collections
import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any

from snell.errors import GraphError
from snell.runtime import arrays
from snell.tensor.base import Base
from snell.tensor.capture import kinds
from snell.tensor.capture.mentions import Mentions
from snell.tensor.capture.reach import Reach
from snell.tensor.capture.watching import StandIn
from snell.tensor.complex.parts import Parts, is_complex
from snell.tensor.floats import LiveFloat, plain

_CONTAINERS = list, tuple, dict, collections.OrderedDict


@dataclass(frozen=True)
class Output:
    """Stands for one of the compiled function's outputs."""

    place: int
    is_complex: bool = False  # and so given as pairs


@dataclass(frozen=True)
class Pickled:
    """An object that holds outputs. Its pickle never leaves the process, and numbers its parts."""

    data: bytes
    parts: tuple[Any, ...]  # outputs, and what is shared and not copied, such as classes

    def filled(self, outputs: Sequence[Any]) -> Any:
        reader = _Reader(io.BytesIO(self.data))
        reader.parts = [fill(part, outputs) for part in self.parts]
        return reader.load()


class _Reader(pickle.Unpickler):
    parts: list[Any]

    def persistent_load(self, place: int) -> Any:
        return self.parts[place]


def _map(leaf: Callable[[Any], Any], tree: Any) -> Any:
    kind = type(tree)
    if kind not in _CONTAINERS and not (isinstance(tree, tuple) and hasattr(kind, "_make")):
        return leaf(tree)
    if isinstance(tree, dict):
        return kind((key, _map(leaf, value)) for key, value in tree.items())
    return getattr(kind, "_make", kind)([_map(leaf, item) for item in tree])


def fill(template: Any, outputs: Sequence[Any]) -> Any:
    if isinstance(template, Output):
        output = outputs[template.place]
        return arrays.from_pairs(output) if template.is_complex else output
    if isinstance(template, Pickled):
        return template.filled(outputs)
    return _map(lambda x: fill(x, outputs) if isinstance(x, Output | Pickled) else x, template)


class Template:
    """`outside` has the id of each object that was there before the function ran."""

    def __init__(self, result: Any, outside: set[int]) -> None:
        self.outputs: list[Any] = []  # tensors and arrays
        self.has_objects = False
        self.has_outsiders = False  # which the next call may have others of
        self._outside = outside
        self.value = _map(self._leaf, result)

    def _leaf(self, value: Any) -> Any:
        if kinds.is_scalar(value) and not hasattr(value, "dtype"):
            return plain(value)
        if (part := self._part(value)) is not None:
            return part
        file, parts, before = io.BytesIO(), list[Any](), len(self.outputs)

        def numbered(value: Any) -> int | None:
            if (part := self._part(value)) is None:
                return None
            parts.append(part)
            return len(parts) - 1

        class Writer(pickle.Pickler):
            persistent_id = staticmethod(numbered)

        try:
            Writer(file, pickle.HIGHEST_PROTOCOL).dump(value)
        except (pickle.PicklingError, TypeError, AttributeError):
            del self.outputs[before:], parts[:]
            _require_no_symbols(value)
        if len(self.outputs) == before and float not in map(type, parts):
            return value
        self.has_objects = True
        return Pickled(file.getvalue(), tuple(parts))

    def _part(self, value: Any) -> Any:
        """An output, or the value itself if it is shared. None if it is copied."""
        kind = type(value)
        if (
            issubclass(kind, Base | Parts | StandIn)
            or kinds.is_array(value)
            or _is_numpy_number(value)
        ):
            self.outputs.append(value)
            return Output(len(self.outputs) - 1, is_complex(value))
        if kind is LiveFloat:
            return float(value)
        if id(value) in self._outside:
            self.has_outsiders |= not (kinds.is_library(kind.__module__) or issubclass(kind, Enum))
            return value
        if kind is FunctionType:
            _require_no_symbols(value)
        return value if issubclass(kind, type | FunctionType | ModuleType) else None


def _is_numpy_number(value: Any) -> bool:
    return kinds.is_scalar(value) and hasattr(value, "dtype") and value.dtype.kind not in "SUMm"


def _require_no_symbols(value: object) -> None:
    every_attribute = Mentions(any_attribute=True)
    if isinstance(value, Iterator) or Reach([value], every_attribute).symbols:
        raise GraphError(
            f"the function returns a {type(value).__name__}, which can't be made again with arrays"
            " in place of its tensors: return them in a tuple, a list, a dict or a dataclass"
        )
