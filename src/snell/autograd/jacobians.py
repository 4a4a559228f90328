"""Whole matrices of derivatives, as a batch of products with the rows of an identity."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from snell.autograd.forward import jvp
from snell.autograd.sweep import Tensors, require_floats, vjp
from snell.tensor import Tensor, arange, vmap


def jacobian(output: Tensor, inputs: Tensors, *, forward: bool = False) -> Any:
    """The derivative of each element of `output` by each of an input's, with the output's dims
    first. It takes one sweep for each element of the output, or with `forward`, of the input."""
    if isinstance(inputs, Mapping):
        return {name: jacobian(output, x, forward=forward) for name, x in inputs.items()}
    if isinstance(inputs, Sequence):
        return [jacobian(output, x, forward=forward) for x in inputs]
    require_floats([output], "an output")
    require_floats([inputs], "an input")
    if forward:
        matrix = vmap(lambda rate: jvp(output, inputs, rate), 0, -1)(_identity(inputs))
    else:
        matrix = vmap(lambda weights: vjp(output, inputs, weights))(_identity(output))
    return matrix.reshape((*output.shape, *inputs.shape))


def _identity(x: Tensor) -> Tensor:
    places = arange(count := math.prod(x.shape))
    return places.unsqueeze(1).eq(places).to(x.dtype).reshape((count, *x.shape))
