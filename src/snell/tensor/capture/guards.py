"""Checks, before a trace is used again, that what the function read is still the same."""

import functools
import operator
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from snell.runtime import arrays
from snell.tensor.capture import kinds

Test = Callable[[Any], object]
Swap = Callable[[Any, Any, Any], object]  # takes a holder, its old value and a new one
MISSING = object()  # the value of a place that has none


@dataclass(eq=False, slots=True)
class Place:
    """A variable, an attribute or an item, and what it held when the trace began."""

    parent: "Place | None"  # holds the object that this is a part of
    get: Callable[[Any], Any]  # from the parent's value
    swap: Swap | None  # in the parent's value
    name: str  # by which code mentions it, or the nearest place above it that has one
    path: str  # for messages
    value: Any
    test: Test | None = None  # whether another value is as good, apart from the places below
    twin: "Place | None" = None  # an earlier place that holds the same object


class Guards:
    """Keeps no object alive that it can compare in another way."""

    def __init__(self, places: Sequence[Place], inputs: Sequence[Place]) -> None:
        """The first place is the root, and each comes after its parent and its twin."""
        needed = {places[0], *inputs}
        for place in reversed(places):
            if place.test or place.twin or place in needed:
                needed.update(x for x in (place, place.parent, place.twin) if x)
        kept = [x for x in places if x in needed]
        number = {place: n for n, place in enumerate(kept)}
        self._steps = [(number[x.parent], x.get, x.test) for x in kept if x.parent]
        self._twins = [(number[x], number[x.twin]) for x in kept if x.twin]
        self._inputs = [number[x] for x in inputs]
        self.is_empty = not self._steps

    def check(self, root: object) -> list[Any] | None:
        """What the places of the inputs hold now, or None if the trace doesn't hold."""
        values = self.visit(root)
        return None if values is None else list(map(values.__getitem__, self._inputs))

    def visit(self, root: object) -> list[Any] | None:
        """The same, for every place."""
        values = [root]
        try:
            for parent, get, test in self._steps:
                value = get(values[parent])
                if test is not None and not test(value):
                    return None
                values.append(value)
        except (AttributeError, LookupError, TypeError):  # an object of another kind is there
            return None
        for first, second in self._twins:
            if values[first] is not values[second]:
                return None
        return values


def same_object(expected: object) -> Test:
    try:
        reference = weakref.ref(expected)
    except TypeError:
        return functools.partial(operator.is_, expected)
    return lambda value: value is reference() and value is not None


def same_symbol(expected: Any) -> Test:
    """For a tensor of snell's, which may be written between calls."""
    kind, node = type(expected), getattr(expected, "_node", None)
    return lambda value: type(value) is kind and value._node is node


def same_scalar(expected: object) -> Test:
    key = kinds.exact(expected)
    return lambda value: value is expected or (kinds.is_scalar(value) and kinds.exact(value) == key)


def same_scalars(expected: Collection[Any], items: Callable[[Any], Iterable[Any]]) -> Test:
    """For a whole container, whose scalars `items` lists."""
    kind, scalars = type(expected), tuple(items(expected))

    def test(value: Any) -> bool:
        if type(value) is not kind or len(found := tuple(items(value))) != len(scalars):
            return False
        return all(map(operator.is_, found, scalars)) or all(
            kinds.is_scalar(a) and kinds.exact(a) == kinds.exact(b)
            for a, b in zip(found, scalars, strict=True)
        )

    return test


def same_type(expected: object) -> Test:
    kind = type(expected)
    return lambda value: type(value) is kind


def same_length(expected: Collection[Any]) -> Test:
    kind, size = type(expected), len(expected)
    return lambda value: type(value) is kind and len(value) == size


def same_value(expected: object) -> Test:
    kind = type(expected)
    return lambda value: type(value) is kind and value == expected


def same_names(expected: Any, names: frozenset[str]) -> Test:
    """For a namespace: none of these names has come or gone."""
    absent = names.difference(expected)
    return lambda value: value.keys().isdisjoint(absent)


def no_new_names(expected: Any, stored: frozenset[str]) -> Test:
    """For a namespace of which any name may be read."""
    known = stored.union(expected)
    return lambda value: known.issuperset(value)


def same_form(expected: Any) -> Test:
    kind, shape, dtype = expected.__class__, expected.shape, expected.dtype
    return lambda x: x.__class__ is kind and x.shape == shape and x.dtype == dtype


def same_contents(expected: Any) -> Test:
    """For an array on the CPU. One that has come to need a gradient is no longer the same."""
    has_form, contents = same_form(expected), arrays.to_numpy(expected, "an array").tobytes()

    def test(value: Any) -> bool:
        if not has_form(value) or not arrays.is_plain(value):
            return False
        return arrays.to_numpy(value, "an array").tobytes() == contents

    return test


def same_detached_contents(expected: Any) -> Test:
    """For a PyTorch tensor that was read in a way that no gradient passes through."""
    has_form, has_contents = same_form(expected), same_contents(expected.detach())
    return lambda value: has_form(value) and has_contents(value.detach())
