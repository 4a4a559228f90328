"""Sees what NumPy does with a captured array while a function is traced.

NumPy has no hook for that, so for that time the array's places hold a stand-in.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from snell.tensor.base import Base
from snell.tensor.floats import LiveFloat

View = Callable[[Any], Any]  # does to a tensor what made a view of an array
_RESHAPES = {"reshape", "view", "ravel", "flatten", "squeeze", "unsqueeze"}
_FORM = {"shape", "ndim", "size", "dtype", "itemsize", "nbytes"}
_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
_UNARY = (  # noqa: SIM905
    "neg pos abs invert bool int float complex index contains repr str format copy deepcopy"
    " reduce_ex array dlpack"
).split()


class Watcher(Protocol):
    is_running: bool

    def read(self, array: Any) -> None:
        """Another library has computed something from the array's elements."""

    def viewed(self, array: Any, result: Any, view: View) -> None: ...
    def refuse_update(self, array: Any) -> None: ...


def view_for(name: str, arguments: Sequence[Any], result: Any) -> View | None:
    """For a method or an attribute of NumPy's or PyTorch's arrays, if tensors can do the same."""
    shape, backwards = tuple(result.shape), list(reversed(range(result.ndim)))
    if name == "__getitem__":
        (subscript,) = arguments
        items = subscript if isinstance(subscript, tuple) else (subscript,)
        return operator.itemgetter(subscript) if all(map(_is_basic, items)) else None
    if len(arguments) == 1 and isinstance(arguments[0], tuple | list):
        arguments = arguments[0]
    if name in ("T", "t") or (name == "transpose" and list(arguments) in ([], [None])):
        return lambda x: x.permute(backwards)
    if not all(type(x) is int for x in arguments):
        return None
    if name in _RESHAPES:
        return lambda x: x.reshape(shape)
    if name == "permute" or (name == "transpose" and isinstance(result, np.ndarray)):
        return operator.methodcaller("permute", list(arguments))
    if name in ("transpose", "swapaxes", "mT"):
        return operator.methodcaller("transpose", *(arguments or (-2, -1)))
    return operator.methodcaller("detach") if name in ("detach", "data") else None


def _is_basic(item: object) -> bool:
    if not isinstance(item, slice):
        return item is None or item is Ellipsis or type(item) is int
    are_numbers = all(x is None or type(x) is int for x in (item.start, item.stop, item.step))
    return are_numbers and (item.step or 1) > 0


class StandIn:
    """Behaves as its array does. It is no subclass, since NumPy reads those without asking."""

    __slots__ = ("__weakref__", "_array", "_watcher")
    __hash__ = None  # type: ignore[assignment]
    _array: Any
    _watcher: Watcher

    def __init__(self, array: Any, watcher: Watcher) -> None:
        object.__setattr__(self, "_array", array)
        object.__setattr__(self, "_watcher", watcher)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._array)

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Any:
        return (self[n] for n in range(len(self)))

    def __getitem__(self, subscript: Any) -> Any:
        return self._derived("__getitem__", [subscript], self._array[unwrapped(subscript)])

    def __setitem__(self, subscript: Any, value: Any) -> None:
        self._watcher.refuse_update(self._array)
        self._array[subscript] = value

    def __setattr__(self, name: str, value: object) -> None:
        self._watcher.refuse_update(self._array)
        setattr(self._array, name, value)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._array, name)
        if name in _FORM:
            return found
        if name in ("T", "mT"):
            return self._derived(name, [], found)
        if name in ("fill", "sort", "partition", "put", "resize", "setfield"):
            self._watcher.refuse_update(self._array)
        if name in _RESHAPES or name in ("transpose", "swapaxes"):

            def method(*args: Any, **options: Any) -> Any:
                is_plain = options in ({}, {"order": "C"})
                return self._derived(name if is_plain else "", args, found(*args, **options))

            return method
        self._watcher.read(self._array)
        return found

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        for output in inputs[:1] if method == "at" else options.get("out", ()):
            if type(output) is StandIn:
                output._watcher.refuse_update(output._array)
        options = {name: unwrapped(value) for name, value in options.items()}
        return getattr(ufunc, method)(*unwrapped(inputs), **options)

    def _derived(self, name: str, arguments: Sequence[Any], result: Any) -> Any:
        is_view = isinstance(result, np.ndarray) and np.may_share_memory(result, self._array)
        view = view_for(name, arguments, result) if is_view else None
        if view is None:
            self._watcher.read(self._array)
            return result
        self._watcher.viewed(self._array, result, view)
        return StandIn(result, self._watcher)


def unwrapped(value: Any) -> Any:
    """With each stand-in's array in its place, which counts as read, and with plain floats."""
    if type(value) is StandIn:
        value._watcher.read(value._array)
        return value._array
    if type(value) is LiveFloat:
        return float(value)
    return type(value)(map(unwrapped, value)) if type(value) in (tuple, list) else value


def _forward(name: str, updates: bool = False) -> None:
    def method(self: StandIn, *args: Any, **options: Any) -> Any:
        if updates:
            self._watcher.refuse_update(self._array)
        if args and isinstance(args[0], Base):
            return NotImplemented  # the tensor's own operator takes the stand-in
        return getattr(unwrapped(self), name)(*unwrapped(args), **options)

    setattr(StandIn, name, method)


for _name in (*_UNARY, *_BINARY, "divmod", "rdivmod", "lt", "le", "gt", "ge", "eq", "ne"):
    _forward(f"__{_name}__")
for _name in _BINARY:
    _forward(f"__r{_name}__")
    _forward(f"__i{_name}__", updates=True)
