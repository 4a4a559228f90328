"""An exported module's assertions about numbers that it reads from tensors, as checks."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from snell.interop.torch import symbols
from snell.interop.torch.translate import RefusalError, Translator, is_check, origin, traced
from snell.ir import dtypes
from snell.tensor.base import ORIGIN
from snell.tensor.tensor import Tensor, where

aten = torch.ops.aten
_OPERATORS = "eq ne lt le gt ge add sub mul truediv floordiv mod pow neg abs and_ or_"
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(operator, x): getattr(operator, x) for x in _OPERATORS.split()},
    torch.sym_not: Tensor.logical_not,
    torch.sym_float: Tensor.double,
    torch.sym_ite: where,
    torch.sym_max: lambda a, b: where(a < b, b, a),
    torch.sym_min: lambda a, b: where(a < b, a, b),
}


class Assertions:
    """Such a number is a 0-d tensor here. It can't be used for anything else."""

    def __init__(self, translator: Translator) -> None:
        self.translator, self.numbers = translator, dict[fx.Node, Tensor]()

    def add(self, node: fx.Node) -> None:
        """A number that depends on data, or a check of any number."""
        if not all(is_check(x) or symbols.is_number(traced(x)) for x in node.users):
            raise RefusalError(node, "a number that depends on data can only be asserted about")
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._value)
        token = ORIGIN.set(origin(node))
        try:
            if is_check(node):
                self._check(node.target, *args, **kwargs)
            elif node.target in (aten._local_scalar_dense.default, aten.item.default):
                self.numbers[node] = _as_python_holds_it(*args)
            elif node.target in _FUNCTIONS:
                self.numbers[node] = _FUNCTIONS[node.target](*args)
            else:
                raise RefusalError(node, "its result depends on data")
        finally:
            ORIGIN.reset(token)

    def _value(self, node: fx.Node) -> Any:
        return self.numbers[node] if node in self.numbers else self.translator[node]

    def _check(self, op: Any, x: Tensor, message: str = "", **bounds: int | None) -> None:
        require = self.translator.require
        if op is aten._assert_scalar.default:
            require(x.bool(), message)
        if (least := bounds.get("min")) is not None:
            require(x >= least, f"a number is below its minimum of {least}")
        if (most := bounds.get("max")) is not None:
            require(x <= most, f"a number is past its maximum of {most}")


def _as_python_holds_it(x: Tensor) -> Tensor:
    wide = dtypes.f64 if x.dtype.is_float else dtypes.i64 if x.dtype.is_integer else x.dtype
    return x.reshape(()).to(wide)
