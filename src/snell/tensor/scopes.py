"""The loops and branches that are being traced."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


@dataclass
class Scope:
    repeats: bool
    trip: Any = None  # a placeholder for the number of the loop's trip, if anything has asked


OPEN = ContextVar[tuple[Scope, ...]]("open scopes", default=())


@contextlib.contextmanager
def opened(*scopes: Scope) -> Iterator[None]:
    """Within this, these are the open scopes, from the outermost."""
    token = OPEN.set(scopes)
    try:
        yield
    finally:
        OPEN.reset(token)
