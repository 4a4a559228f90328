"""Lets a model use its cache's length as a number, though in a trace that length is a tensor.

Models slice with it, count from it and make masks of that size. Each such use becomes an operation
of a fixed shape, in which the whole text has as many positions as the cache has room for.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode

_SIGNS = {"add": 1, "__add__": 1, "__radd__": 1, "sub": -1, "__sub__": -1}
# What a length gives beside zero, for any token but the first. The first has an empty cache, which
# a model may treat apart, and must then come to the same result.
_BESIDE_ZERO = {"gt": True, "__gt__": True, "ne": True, "__ne__": True}
_BESIDE_ZERO |= {"eq": False, "__eq__": False}


class Positions(TorchFunctionMode):
    def __init__(self, position: torch.Tensor, span: Any) -> None:
        super().__init__()
        self.position, self.span = position, span
        # By their ids, each with the tensor, which keeps that id in use
        self._offsets: dict[int, tuple[torch.Tensor, int]] = {}
        self._truths: dict[int, tuple[torch.Tensor, bool]] = {}

    def length(self, offset: int) -> torch.Tensor:
        """The token's position, and so many more."""
        found = self.position + offset
        self._offsets[id(found)] = found, offset
        return found

    def _offset(self, value: Any) -> int | None:
        return self._offsets[id(value)][1] if id(value) in self._offsets else None

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        first = self._offset(args[0]) if args else None
        number = args[1] if len(args) == 2 and type(args[1]) is int and not kwargs else None
        if first is not None and number is not None and name in _SIGNS:
            return self.length(first + _SIGNS[name] * number)
        if first is not None and number == 0 and name in _BESIDE_ZERO:
            test = function(*args)
            self._truths[id(test)] = test, _BESIDE_ZERO[name]
            return test
        if name == "__bool__" and id(args[0]) in self._truths:
            return self._truths[id(args[0])][1]
        if name == "arange" and first is not None and len(args) == 2:
            return self._between(*args).to(kwargs.get("dtype") or torch.int64)
        if name == "ones" and self._offset(args[-1]) is None and isinstance(args[-1], tuple):
            args = args[-1]
        if name == "ones" and self._offset(args[-1]) == 1:
            is_filled = torch.arange(self.span) <= self.position
            return function(*args[:-1], self.span, **kwargs) * is_filled
        if name == "__getitem__" and isinstance(args[1], tuple | slice):
            index = tuple(map(self._index, args[1] if isinstance(args[1], tuple) else [args[1]]))
            return function(args[0], index)
        return function(*args, **kwargs)

    def _between(self, start: Any, stop: Any) -> torch.Tensor:
        """With no stop, it reaches the end of the text."""
        first, last = self._offset(start), 1 if stop is None else self._offset(stop)
        if first is None or last is None:
            raise NotImplementedError("the length of a range depends on the length of the text")
        return torch.arange(first, last) + self.position

    def _index(self, index: Any) -> Any:
        if not isinstance(index, slice) or index.step is not None:
            return index
        if self._offset(index.start) is not None:
            return self._between(index.start, index.stop)
        if isinstance(index.start, torch.SymInt) and isinstance(index.stop, torch.SymInt):
            is_last = statically_known_true(index.start + 1 == self.span)
            return self.position[None] if is_last else index
        return slice(index.start, self.span) if self._offset(index.stop) == 1 else index
