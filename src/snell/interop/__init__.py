"""snell with other frameworks. Each is imported only when it is first needed."""

from collections.abc import Collection
from typing import Any

from snell.quantisation import quantise_products, require_known
from snell.tensor.base import Base
from snell.tensor.complex.tensor import ComplexTensor
from snell.tensor.graph import Graph


def _torch_function(_: type, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
    from snell.interop.torch.calls import names

    return names.call(func, args, kwargs or {})


for _kind in (Base, ComplexTensor):
    _kind.__torch_function__ = classmethod(_torch_function)  # type: ignore[union-attr]


def from_torch(
    model: Any,
    example_inputs: Any,
    *,
    dynamic_shapes: Any = None,
    state: Collection[str] = (),
    quant: str | None = None,
) -> Graph:
    """A PyTorch module as a graph, through `torch.export`.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keyword arguments. Buffers that
    the module writes become state, and so do those named in `state`. With a `quant` of "int8" or
    "bf16", products with weights are taken in that type.
    """
    from snell.interop.torch.export import export

    require_known(quant)
    names = [state] if isinstance(state, str) else state
    graph = export(model, example_inputs, dynamic_shapes, names)
    if quant:
        quantise_products(graph, quant)
    return graph
