"""How a table says what an ATen operator is."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from snell.tensor.tensor import Tensor

EXTRAS = "like", "seed", "memory", "is_contiguous", "longest", "may_fall_back"
_F = TypeVar("_F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Entry:
    """`function` takes the operator's arguments, and by keyword any of these that it names:

    like           zeros in the place of the traced result, for its shape and dtype
    seed           a new one for random numbers
    memory         what lies behind the first argument
    is_contiguous  whether that argument is
    longest        the longest side of a matrix among the arguments, or infinity if one is dynamic
    may_fall_back  whether PyTorch would run the operator, if it were refused
    """

    function: Callable[..., Any]
    extras: tuple[str, ...]


class Memory(NamedTuple):
    base: Tensor
    order: list[int]  # of its dims, from the slowest
    offset: Any  # at which the argument starts


TABLE: dict[str, Entry] = {}
COMPLEX: dict[str, Entry] = {}  # for calls with a complex argument or result


def maps(names: str, into: dict[str, Entry] = TABLE) -> Callable[[_F], _F]:
    """A name stands for all overloads of an ATen operator, or for one, as `max.dim` does."""

    def register(function: _F) -> _F:
        parameters = inspect.signature(function).parameters
        entry = Entry(function, tuple(x for x in EXTRAS if x in parameters))
        into.update({x if "::" in x else f"aten::{x}": entry for x in names.split()})
        return function

    return register


def table(rows: dict[str, Callable[..., Any]], into: dict[str, Entry] = TABLE) -> None:
    for names, function in rows.items():
        maps(names, into)(function)


def give_way(may_fall_back: bool) -> None:
    """For a row that PyTorch's own kernel outruns, and that is used only where that can't be."""
    if may_fall_back:
        raise NotImplementedError("PyTorch's own is faster here, so snell's needs fallback=False")


def last_resorts(rows: dict[str, Callable[..., Any]], beyond: int = -1) -> None:
    """Rows that give way: always, or else for matrices with a side that is longer than this."""

    def resort(
        row: Callable[..., Any], /, *args: Any, may_fall_back: bool, longest: float, **kwargs: Any
    ) -> Any:
        give_way(may_fall_back and longest > beyond)
        return row(*args, **kwargs)

    table(rows)
    for name in (f"aten::{x}" for x in rows):
        own = TABLE[name]
        TABLE[name] = Entry(
            partial(resort, own.function), (*own.extras, "may_fall_back", "longest")
        )


def methods(names: str) -> None:
    """Operators whose arguments are those of the method of the same name."""
    table({name: getattr(Tensor, name.partition(".")[0]) for name in names.split()})
