"""How each kind of place is read and written.

A container's own methods are passed over, since a subclass's may add a key or import a module.
"""

import collections
import contextlib
import itertools
import operator
import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from operator import attrgetter, itemgetter
from types import CellType, FunctionType, MappingProxyType
from typing import Any

from snell.tensor.capture.guards import MISSING

Access = tuple[Callable[[Any], Any], Callable[[Any, Any], object]]


def item(key: object) -> Access:
    return itemgetter(key), lambda holder, value: operator.setitem(holder, key, value)


def attribute(name: str) -> Access:
    return attrgetter(name), lambda holder, value: setattr(holder, name, value)


def global_variable(name: str) -> Access:
    def get(function: FunctionType) -> Any:
        return function.__globals__.get(name, MISSING)

    def put(function: FunctionType, value: object) -> None:
        function.__globals__[name] = value

    return get, put


def cell(number: int) -> Access:
    def get(function: Any) -> Any:
        try:
            return function.__closure__[number].cell_contents
        except ValueError:  # the variable has no value yet
            return MISSING

    def put(function: Any, value: object) -> None:
        cell: CellType = function.__closure__[number]
        cell.cell_contents = value

    return get, put


def entry(key: object) -> Access:
    def get(holder: dict[Any, Any]) -> Any:
        return dict.get(holder, key, MISSING)

    return get, lambda holder, value: dict.__setitem__(holder, key, value)


def keys(items: dict[Any, Any]) -> tuple[Any, ...]:
    base = collections.OrderedDict if isinstance(items, collections.OrderedDict) else dict
    return tuple(base.__iter__(items))


def values(items: dict[Any, Any]) -> list[Any]:
    return list(dict.values(items))


def keys_and_values(items: dict[Any, Any]) -> Iterable[Any]:
    return itertools.chain(keys(items), dict.values(items))


def listed(view: Any) -> tuple[Any, ...]:
    """What a set or a view of a dict has now. Nothing can be put in its place."""
    return tuple(view.items() if isinstance(view, MappingProxyType) else view)


def set_value(items: dict[Any, Any], key: object, _: object, value: object) -> None:
    dict.__setitem__(items, key, value)


def constant(value: object) -> Callable[[Any], Any]:
    return lambda _: value


def imported(name: str, _: object) -> object:
    return sys.modules[name]


def slot_value(slot: Any, holder: object) -> object:
    with contextlib.suppress(AttributeError):
        return slot.__get__(holder)
    return MISSING


def variable_value(variable: ContextVar[Any]) -> object:
    with contextlib.suppress(LookupError):
        return variable.get()
    return MISSING


def set_in_class(kind: type, name: str, _: object, value: object) -> None:
    type.__setattr__(kind, name, value)


def set_partial_arguments(partial: Any, arguments: tuple[Any, ...]) -> None:
    partial.__setstate__((partial.func, arguments, partial.keywords, vars(partial)))
