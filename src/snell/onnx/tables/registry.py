"""How a table says what an operator is."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from snell.onnx.files.model import Operation

EXTRAS = "opset", "outputs", "types", "operation", "captures"
MICROSOFT = "com.microsoft"
_F = TypeVar("_F", bound=Callable[..., Any])


class Inlined(list[Operation]):
    """A row's result that is other operations, which are translated in the place of its own."""


@dataclass(frozen=True)
class Row:
    """`function` takes the node's inputs in order, with None for one that is left out. It takes
    the attributes by keyword, so an input that was once an attribute is one parameter. It gives a
    value, or a tuple with one for each output. It also gets any of these that it names:

    opset        the version of the operator's domain
    outputs      how many the node has
    types        ONNX's element type of each input
    operation    the node
    captures     the values that its subgraphs read from outside
    """

    function: Callable[..., Any]
    extras: tuple[str, ...]
    moves: bool = False  # its results have the narrow type of its first input
    keeps_types: bool = False  # it takes a `Narrow` as it is
    is_wide: bool = False  # it takes f16 as f32, before any rounding, and its results are rounded
    is_pure: bool = True  # equal nodes have equal results


TABLE: dict[str, Row] = {}


def operator(names: str, domain: str = "", **traits: bool) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        parameters = inspect.signature(function).parameters
        row = Row(function, tuple(x for x in EXTRAS if x in parameters), **traits)
        TABLE.update({f"{domain}.{x}" if domain else x: row for x in names.split(" ")})
        return function

    return register


def with_absent(inputs: Sequence[Any], count: int) -> list[Any]:
    """A row isn't given the inputs that are left out at the end."""
    return [*inputs, *[None] * (count - len(inputs))]


def table(rows: Mapping[str, Any], domain: str = "", **traits: bool) -> None:
    for names, function in rows.items():
        operator(names, domain, **traits)(function)
