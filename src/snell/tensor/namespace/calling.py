"""Makes a method into a function, whose first argument may be an array or a number too."""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from snell.tensor.base import Base, is_symbol
from snell.tensor.namespace.factories import as_tensor
from snell.tensor.ops.arithmetic import Operand
from snell.tensor.tensor import Tensor

_P = ParamSpec("_P")
_R = TypeVar("_R")
_REFLECTIONS = {"pow": "__rpow__", "mul": "__rmul__", "div": "__rtruediv__"}


def function(
    method: Callable[Concatenate[Tensor, _P], _R],
) -> Callable[Concatenate[Operand, _P], _R]:
    name = method.__name__

    def call(input: Operand, *args: Any, **kwargs: Any) -> Any:  # noqa: A002
        if isinstance(input, int | float) and args and isinstance(args[0], Base):
            if name in _REFLECTIONS and not kwargs:  # these don't round the number first
                return getattr(args[0], _REFLECTIONS[name])(input)
            input = Tensor._tensor(input, Tensor._common(input, args[0])[1])  # noqa: A001
        tensor = input if is_symbol(input) else as_tensor(input)
        return getattr(tensor, name)(*args, **kwargs)

    call.__name__ = call.__qualname__ = name
    call.__module__, call.__doc__ = "snell", method.__doc__
    vars(call)["__wrapped__"] = method  # for its signature
    return call  # type: ignore[return-value]
