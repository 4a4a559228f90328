"""Keeps what is worked out about an object for as long as that object lives."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar

_Owner = TypeVar("_Owner")
_Result = TypeVar("_Result")


def remembered(function: Callable[[_Owner], _Result]) -> Callable[[_Owner], _Result]:
    """A `cached_property` that is defined outside its class."""
    key = f"{function.__module__}.{function.__qualname__}"

    @wraps(function)
    def remembering(owner: _Owner) -> _Result:
        known: dict[str, _Result] = owner.__dict__
        if key not in known:
            known[key] = function(owner)
        return known[key]

    return remembering
