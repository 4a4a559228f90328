"""What a row of the table may ask about its operands, while a translation is running."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Protocol

from snell.errors import ShapeError
from snell.ir.dtypes import Array
from snell.ir.symbolic import Expr, Shape, Size, as_expr
from snell.onnx.files.model import Body
from snell.onnx.sizes.dims import Dims
from snell.onnx.sizes.evaluation import Evaluator, Real, is_settled
from snell.onnx.values import Value
from snell.tensor.graph import Graph
from snell.tensor.tensor import Tensor

Given = Tensor | Sequence[Any] | int | float  # an operand, or the attribute that it once was


class Running(Protocol):
    """The translation that is running."""

    graph: Graph
    dims: Dims
    evaluator: Evaluator
    notes: dict[Any, Any]  # that rows keep for each other
    at_end: list[Callable[[Graph], None]]  # what can't be done within a loop

    def call(self, body: Body, args: Sequence[Value], captures: Sequence[Value]) -> list[Value]:
        """For the body of a loop or a branch that is being traced, where nothing can wait."""

    def attempt(self) -> AbstractContextManager[None]:
        """If it fails, what it has assumed of the dims is forgotten."""

    def settled(self, x: Tensor) -> Array:
        """Raises `UnsettledError` if only a call can give its values."""


class UnsettledError(Exception):
    """A size depends on data. What needs it has to wait for the next stage."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        super().__init__(name)
        self.name, self.tensor = name, tensor


RUNNING = ContextVar[Running]("translation")


def dims() -> Dims:
    return RUNNING.get().dims


def values(x: Given) -> list[Any]:
    """Its elements: numbers, sizes and `Real`s."""
    if isinstance(x, Tensor):
        return list(RUNNING.get().settled(x).ravel().tolist())
    return list(x) if isinstance(x, Sequence) else [x]


def _whole(x: Any) -> Expr:
    return x.top // x.bottom if isinstance(x, Real) else as_expr(x)


def sizes(x: Given) -> list[Expr]:
    return list(map(_whole, values(x)))


def numbers(x: Given) -> list[Any]:
    def fixed(x: Any) -> Any:
        if isinstance(x, Real):
            return dims().fixed(x.top) / x.bottom
        return dims().fixed(x) if isinstance(x, Expr) else x

    return list(map(fixed, values(x)))


def only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise ShapeError(f"an operand has {len(items)} elements, where one is needed")
    return items[0]


def size(x: Given) -> Expr:
    found: Expr = only(sizes(x))
    return found


def number(x: Given) -> Any:
    return only(numbers(x))


def known(x: Tensor) -> list[Any] | None:
    """Its numbers and sizes, if it takes no guard and no call to have them."""
    found = RUNNING.get().evaluator.peek(x._node)
    if found is None or not is_settled(found) or any(isinstance(y, Real) for y in found.flat):
        return None
    return list(found.ravel().tolist())


def scalar(x: Tensor) -> Any:
    """One value: a number or a size if it is known, and else a tensor with no dims."""
    found = known(x)
    return x.reshape(()) if found is None else only(found)


def fitted(x: Tensor, shape: Sequence[Size | None]) -> Tensor:
    """With these sizes in its last dims, where it has others that can equal them."""
    for dim, wanted in zip(reversed(range(x.ndim)), reversed(shape), strict=False):
        if wanted is not None and x._shape[dim] != wanted and dims().same(x._shape[dim], wanted):
            x = x._slice(dim, as_expr(0), as_expr(wanted))
    return x


def broadcast_shape(*shapes: Shape) -> Shape:
    """The first size other than one, in each dim. `fitted` makes the others agree with it."""
    found = []
    for dim in range(-max(map(len, shapes)), 0):
        own = [x[dim] for x in shapes if len(x) >= -dim and not _is_one(x[dim])]
        found.append(min(own, key=lambda x: len(x.compounds), default=as_expr(1)))
    return tuple(found)


def _is_one(size: Expr) -> bool:
    return size == 1 or (dims().are_examples_real and dims().example(size) == 1)


def spreadable(x: Tensor, shape: Shape) -> Tensor:
    """With sizes that broadcast to these, if it can have them."""
    pairs = zip(reversed(x._shape), reversed(shape), strict=False)
    return fitted(x, [1 if own != other and _is_one(own) else other for own, other in pairs][::-1])


def aligned(*tensors: Tensor) -> list[Tensor]:
    """So that they broadcast together."""
    if all(x._shape == tensors[0]._shape or not x.ndim for x in tensors):
        return list(tensors)
    shape = broadcast_shape(*(x._shape for x in tensors))
    return [spreadable(x, shape) for x in tensors]
