"""A Python float that a jitted function has been given, and that another call may give anew.

It is no subclass of `float`, since native code reads those without asking.
"""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from snell.ir.dtypes import DType
from snell.tensor.base import is_symbol

Operation = Callable[..., Any]


class Owner(Protocol):
    def apply(self, operation: Operation, *operands: Any) -> Any:
        """A float that results is live too. The trace holds while any other result is the same."""

    def release(self, number: LiveFloat) -> float:
        """The plain float, whose every use the trace then depends on."""

    def tensor(self, number: LiveFloat, dtype: DType) -> Any:
        """A tensor of no dims, or None if only a constant will do."""


class LiveFloat:
    __slots__ = ("owner", "slot", "value")

    def __init__(self, value: float, slot: int, owner: Owner) -> None:
        self.value, self.slot, self.owner = value, slot, owner

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float

    def __float__(self) -> float:
        return self.owner.release(self)

    def __getattr__(self, name: str) -> Any:
        getattr(float, name)  # a question for what no float has changes nothing
        return getattr(float(self), name)

    def __reduce_ex__(self, _: object) -> Any:
        return float, (float(self),)

    def __array__(self, dtype: Any = None, copy: object = None) -> Any:
        return np.array(float(self), dtype)

    # To NumPy and PyTorch it is a Python float, which takes the dtype of the array that it meets.

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(ufunc, method)(*plain(args), **plain(kwargs))

    def __array_function__(self, function: Any, _: object, args: Any, kwargs: Any) -> Any:
        return function(*plain(args), **plain(kwargs))

    @classmethod
    def __torch_function__(cls, function: Any, _: object, args: Any, kwargs: Any = None) -> Any:
        return function(*plain(args), **plain(kwargs or {}))


def plain(value: Any) -> Any:
    """With a float in place of each live one."""
    kind = type(value)
    if kind is dict:
        return {key: plain(x) for key, x in value.items()}
    if kind in (list, tuple):
        return kind(map(plain, value))
    return float(value) if kind is LiveFloat else value


def _unary(operation: Operation) -> Operation:
    return lambda self, *options: self.owner.apply(operation, self, *options)


def _binary(operation: Operation, is_reflected: bool = False) -> Operation:
    def method(self: LiveFloat, other: Any) -> Any:
        if is_symbol(other):
            return NotImplemented
        operands = (other, self) if is_reflected else (self, other)
        if type(other) in (bool, int, float, LiveFloat):
            return self.owner.apply(operation, *operands)
        if other is None or type(other) is str:  # which equal no float
            return NotImplemented
        return operation(*plain(operands))

    return method


_OF_ONE: dict[str, Operation] = {
    **{x: getattr(operator, x) for x in ("neg", "pos", "abs")},
    **{x: getattr(math, x) for x in ("floor", "ceil", "trunc")},
    **{x.__name__: x for x in (bool, int, round, str, repr, format, hash)},
}
for _name, _operation in _OF_ONE.items():
    setattr(LiveFloat, f"__{_name}__", _unary(_operation))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(LiveFloat, f"__{_name}__", _binary(getattr(operator, _name)))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "divmod"):
    _operation = getattr(operator, _name, divmod)
    setattr(LiveFloat, f"__{_name}__", _binary(_operation))
    setattr(LiveFloat, f"__r{_name}__", _binary(_operation, is_reflected=True))
numbers.Real.register(LiveFloat)
