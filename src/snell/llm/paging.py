"""Picks the kind of pages that a model's layers need."""

from snell.llm.graphs import Capacity
from snell.llm.pages import Pages
from snell.llm.recurrent import RecurrentPages
from snell.llm.sliding import SlidingPages


class _Both(RecurrentPages, SlidingPages):
    pass


def pages_of(capacity: Capacity) -> Pages:
    if capacity.slots:
        return (_Both if capacity.window else RecurrentPages)(capacity)
    return (SlidingPages if capacity.window else Pages)(capacity)
