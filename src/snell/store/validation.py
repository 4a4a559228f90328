"""Checks on JSON that anyone may have written. Each raises ValueError with the cause."""

import reprlib
from typing import Any


def expect(condition: object, what: str, found: object) -> None:
    if not condition:
        raise ValueError(f"expected {what}, and found {reprlib.repr(found)}")


def fields(value: Any, *names: str) -> list[Any]:
    """The values of an object that has exactly these fields."""
    exact = isinstance(value, dict) and value.keys() == set(names)
    expect(exact, f"an object with the fields {', '.join(names)}", value)
    return [value[name] for name in names]
