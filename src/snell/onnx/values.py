"""What a name of the file stands for: a tensor, a sequence of them, or an empty optional."""

from collections.abc import Callable
from typing import Any

from onnx import TypeProto, helper

from snell.onnx import elements
from snell.onnx.elements import Narrow
from snell.tensor.tensor import Tensor

Value = Any  # a `Tensor`, a `Narrow`, a list of values, or None


def mapped(function: Callable[[Any], Any], value: Value) -> Any:
    """The same form, with what the function makes of each tensor."""
    if isinstance(value, list):
        return [mapped(function, x) for x in value]
    if isinstance(value, Narrow):
        return Narrow(function(value.wide), value.element)
    return None if value is None else function(value)


def widened(value: Value) -> Value:
    return value.wide if isinstance(value, Narrow) else value


def leaves(value: Value) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, value)
    return found


def type_of(value: Value) -> TypeProto:
    if isinstance(value, list):
        return helper.make_sequence_type_proto(type_of(value[0]) if value else TypeProto())
    if value is None:
        return TypeProto()
    tensor: Tensor = widened(value)
    shape = [x if isinstance(x, int) else None for x in tensor.shape]
    return helper.make_tensor_type_proto(elements.of(value), shape)
