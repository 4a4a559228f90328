"""Sequences and optionals, which exist only while a model is translated."""

from typing import Any

from snell.errors import OutOfRangeError
from snell.onnx.sizes.questions import dims, number, sizes
from snell.onnx.tables.registry import operator, table
from snell.onnx.tables.views import concatenate, parted
from snell.onnx.values import Value
from snell.tensor.tensor import Tensor


def _place(items: list[Value], position: Tensor | None, default: int, room: int = 0) -> int:
    at = default if position is None else number(position)
    if not -len(items) <= at < len(items) + room:
        raise OutOfRangeError(f"position {at} is out of range for a sequence of {len(items)}")
    return at + len(items) if at < 0 else at


@operator("SequenceInsert", keeps_types=True)
def _insert(items: list[Value], x: Value, position: Tensor | None = None) -> list[Value]:
    at = _place(items, position, len(items), room=1)
    return [*items[:at], x, *items[at:]]


@operator("SequenceErase")
def _erase(items: list[Value], position: Tensor | None = None) -> list[Value]:
    at = _place(items, position, -1)
    return [*items[:at], *items[at + 1 :]]


@operator("ConcatFromSequence")
def joined(items: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return concatenate(*(x.unsqueeze(axis) if new_axis else x for x in items), axis=axis)


@operator("SplitToSequence")
def _split(
    x: Tensor, split: Tensor | None = None, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    if split is not None and split.ndim:
        return list(parted(x, sizes(split), axis))
    whole, each = dims().fixed(x._shape[axis]), 1 if split is None else number(split)
    parts = parted(x, [min(each, whole - n) for n in range(0, whole, each)], axis)
    return [y if keepdims or split is not None else y.squeeze(axis) for y in parts]


ROWS: dict[str, Any] = {
    "SequenceEmpty": lambda dtype=1: [],
    "SequenceConstruct": lambda *items: list(items),
    "SequenceLength": lambda items: Tensor._tensor(len(items)),
    "SequenceAt": lambda items, position: items[_place(items, position, 0)],
    "Optional": lambda x=None, type=None: (x,),  # noqa: A006
    "OptionalGetElement": lambda x: x,
    "OptionalHasElement": lambda x=None: Tensor._tensor(x is not None),
}
table(ROWS, keeps_types=True)
