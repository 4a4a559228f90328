"""How each kind of place is read and written.

A container's own methods are passed over, since a subclass's may add a key or import a module.

A write is a swap: it is made only if the place still holds the old value, so that it never undoes
another thread's. Python doesn't switch threads between a plain lookup and a plain assignment.
"""

import collections
import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from operator import attrgetter, itemgetter
from types import CellType, FunctionType, MappingProxyType
from typing import Any

from snell.tensor.capture.guards import MISSING, Swap

Access = tuple[Callable[[Any], Any], Swap]


def item(key: object) -> Access:
    return itemgetter(key), functools.partial(_swap_item, key)


def _swap_item(key: object, holder: Any, old: object, new: object) -> None:
    with contextlib.suppress(LookupError):
        if holder[key] is old:
            holder[key] = new


def attribute(name: str) -> Access:
    def swap(holder: object, old: object, new: object) -> None:
        if getattr(holder, name) is old:
            setattr(holder, name, new)

    return attrgetter(name), swap


def global_variable(name: str) -> Access:
    def get(function: FunctionType) -> Any:
        return function.__globals__.get(name, MISSING)

    return get, lambda function, old, new: _swap_item(name, function.__globals__, old, new)


def cell(number: int) -> Access:
    def get(function: Any) -> Any:
        try:
            return function.__closure__[number].cell_contents
        except ValueError:  # the variable has no value yet
            return MISSING

    def swap(function: Any, old: object, new: object) -> None:
        cell: CellType = function.__closure__[number]
        with contextlib.suppress(ValueError):
            if cell.cell_contents is old:
                cell.cell_contents = new

    return get, swap


def entry(key: object) -> Access:
    def get(holder: dict[Any, Any]) -> Any:
        return dict.get(holder, key, MISSING)

    return get, lambda holder, old, new: swap_value(holder, key, None, old, new)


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


def swap_value(items: dict[Any, Any], key: object, _: object, old: object, new: object) -> None:
    if type(items) is dict:
        _swap_item(key, items, old, new)
    elif dict.get(items, key, MISSING) is old:
        dict.__setitem__(items, key, new)


def constant(value: object) -> Callable[[Any], Any]:
    return lambda _: value


def imported(name: str, _: object) -> object:
    return sys.modules.get(name, MISSING)


def slot_value(slot: Any, holder: object) -> object:
    with contextlib.suppress(AttributeError):
        return slot.__get__(holder)
    return MISSING


def variable_value(variable: ContextVar[Any]) -> object:
    with contextlib.suppress(LookupError):
        return variable.get()
    return MISSING


def swap_slot(slot: Any, holder: object, old: object, new: object) -> None:
    if slot_value(slot, holder) is old:
        slot.__set__(holder, new)


def swap_in_class(kind: type, name: str, _: object, old: object, new: object) -> None:
    if vars(kind).get(name, MISSING) is old:
        type.__setattr__(kind, name, new)


def swap_partial_arguments(partial: Any, old: object, new: object) -> None:
    if partial.args is old:
        partial.__setstate__((partial.func, new, partial.keywords, vars(partial)))
