"""Offers the compiler several ways to compute the same tensors. See `ir/rivals.py`."""

from collections.abc import Callable, Mapping, Sequence

from snell.ir.graph import Op
from snell.tensor.tensor import Tensor, zeros

Rival = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def either(name: str, rivals: Mapping[str, Rival], operands: Sequence[Tensor]) -> list[Tensor]:
    """The results of whichever is chosen. They are given by label, and read only the operands."""
    labels = list(rivals)
    results = [
        rival([only_for(x, name, labels, label) for x in operands])
        for label, rival in rivals.items()
    ]
    return [_picked(values, name, labels) for values in zip(*results, strict=True)]


def only_for(value: Tensor, name: str, labels: Sequence[str], label: str) -> Tensor:
    """The value if the rival with this label is chosen, and else zeros."""
    nothing = zeros(value.shape, dtype=value.dtype)
    return _picked([value if x == label else nothing for x in labels], name, labels)


def _picked(values: Sequence[Tensor], name: str, labels: Sequence[str]) -> Tensor:
    return Tensor._make(Op.EITHER, values, values[0]._shape, values[0].dtype, [name, *labels])
