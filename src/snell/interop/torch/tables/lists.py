"""The `foreach` operators of optimisers, decomposed into one call for each tensor."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _scaled(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Its factor comes by place, and may be a tensor."""

    def apply(x: Tensor, a: Tensor, b: Tensor, value: Any = 1) -> Tensor:
        return op(x, a * value, b) if isinstance(value, Tensor) else op(x, a, b, value=value)

    return apply


def _norm(x: Tensor, order: float = 2, dtype: torch.dtype | None = None) -> Tensor:
    found: Tensor = torch.linalg.vector_norm(x, order, dtype=dtype)
    return found


# Those that aren't the function of the same name
OTHERS: dict[str, Callable[..., Tensor]] = {
    "addcmul": _scaled(torch.addcmul),
    "addcdiv": _scaled(torch.addcdiv),
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": _norm,
    "powsum": lambda x, order=2, dtype=None: x.to(dtype or x.dtype).abs().pow(order).sum(),
    "copy": aten.copy.default,
    "zero": torch.zeros_like,
}
SAME = """
    abs acos add asin atan ceil clamp_max clamp_min clone cos cosh div erf erfc exp expm1 floor frac
    lerp lgamma log log10 log1p log2 max mul neg pow reciprocal round rsqrt sigmoid sign sin sinh
    sqrt sub tan tanh trunc
"""


def _each(function: Callable[..., Tensor], op: Any, /, *args: Any, **kwargs: Any) -> list[Tensor]:
    """A list has an item for each call, as does a tensor of `scalars`. All else is shared."""
    count = len(next(x for x in args if isinstance(x, list | tuple)))
    columns = [
        x if isinstance(x, list | tuple) or formal.name == "scalars" else [x] * count
        for x, formal in zip(args, op._schema.arguments, strict=False)
    ]
    return [function(*row, **kwargs) for row in zip(*columns, strict=True)]


def decompositions() -> dict[Any, Callable[..., Any]]:
    found: dict[Any, Callable[..., Any]] = {}
    for name, function in ({x: getattr(torch, x) for x in SAME.split()} | OTHERS).items():
        packet = getattr(aten, f"_foreach_{name}", None)
        for op in (getattr(packet, x) for x in (packet.overloads() if packet else ())):
            if not op._schema.is_mutable:
                found[op] = partial(_each, function, op)
    return found
