"""LSTM, GRU and RNN layers, as one sweep over time for each layer and direction.

PyTorch's decompositions of them are unrolled, lose the dropout between layers, and may call into
oneDNN, which then has no gradient.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from snell.interop.torch.loops import sweeps

State = Sequence[Tensor]  # the hidden state, and then an LSTM's cell state


class Weights(NamedTuple):
    """Of one layer, in one direction."""

    for_input: Tensor
    for_hidden: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    projection: Tensor | None = None


def _sweep(
    cell: str, x: Tensor, state: State, weights: Weights, is_reversed: bool
) -> tuple[Tensor, State]:
    given = functional.linear(x, weights.for_input, weights.input_bias)
    shared = [weights.for_hidden, weights.hidden_bias, weights.projection]
    if torch.is_autocast_enabled(x.device.type):
        # The products are narrow, and each state has from the start the dtype that it will keep.
        shared = [None if weight is None else weight.to(given.dtype) for weight in shared]
        afters = sweeps.step(cell, given[0], state, *shared)
        state = [first.to(after.dtype) for first, after in zip(state, afters, strict=True)]
    results = sweeps.sweep(cell, is_reversed, given, list(state), *shared)
    return results[len(state)], results[: len(state)]


def _grouped(parameters: Sequence[Tensor], count: int, has_biases: bool) -> list[Weights]:
    size = len(parameters) // count
    groups = [parameters[start : start + size] for start in range(0, len(parameters), size)]
    return [Weights(*x) if has_biases else Weights(x[0], x[1], None, None, *x[2:]) for x in groups]


def _is_autocast_whole(cell: str, x: Tensor, weights: Weights) -> bool:
    """Where eager calls cuDNN or oneDNN, the states are narrow too, and not just the products."""
    if not torch.is_autocast_enabled(x.device.type) or x.dtype == torch.float64:
        return False
    if x.is_cuda:
        return bool(torch.backends.cudnn.enabled)
    has_library = torch._C._has_mkldnn and torch.backends.mkldnn.enabled
    return bool(has_library and x.is_cpu and cell == "lstm" and weights.projection is None)


def _layers(
    cell: str,
    x: Tensor,
    hidden: Tensor | State,
    parameters: Sequence[Tensor],
    has_biases: bool,
    layer_count: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> tuple[Tensor, ...]:
    directions = 2 if is_bidirectional else 1
    weights = _grouped(parameters, layer_count * directions, has_biases)
    firsts = [hidden] if isinstance(hidden, Tensor) else hidden
    if _is_autocast_whole(cell, x, weights[0]):
        firsts = [first.to(torch.get_autocast_dtype(x.device.type)) for first in firsts]
    x = x.transpose(0, 1) if is_batch_first else x
    lasts = []
    for layer in range(layer_count):
        if layer and dropout and is_training:
            x = functional.dropout(x, dropout)
        outputs = []
        for direction in range(directions):
            n = layer * directions + direction
            output, last = _sweep(
                cell, x, [first[n] for first in firsts], weights[n], direction > 0
            )
            outputs.append(output)
            lasts.append(last)
        x = torch.cat(outputs, -1)
    x = x.transpose(0, 1) if is_batch_first else x
    return x, *map(torch.stack, zip(*lasts, strict=True))


LAYERS = {name: partial(_layers, name) for name in sweeps.CELLS}


class AsScans(TorchFunctionMode):
    """While it is on, a trace doesn't see the layers, whose own rules would fix their length."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        # A packed sequence's second argument is its lengths, and its fourth the parameters.
        if name in LAYERS and function is getattr(torch, name) and isinstance(args[3], bool):
            function = LAYERS[name]
        return function(*args, **kwargs or {})
