"""LSTM, GRU and RNN layers, unrolled over time, in PyTorch's own operators.

PyTorch's decompositions of them lose the dropout between layers, and may call into oneDNN, which
then has no gradient.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

State = Sequence[Tensor]  # the hidden state, and then an LSTM's cell state
Cell = Callable[[Tensor, Tensor, State], State]  # from the input's and the hidden state's gates


class Weights(NamedTuple):
    """Of one layer, in one direction."""

    for_input: Tensor
    for_hidden: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    projection: Tensor | None = None


def _lstm_cell(given: Tensor, held: Tensor, state: State) -> State:
    admit, keep, new, show = (held + given).chunk(4, -1)
    cell = keep.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell


def _gru_cell(given: Tensor, held: Tensor, state: State) -> State:
    reset, keep, new = given.chunk(3, -1)
    held_reset, held_keep, held_new = held.chunk(3, -1)
    new = (new + held_new * (held_reset + reset).sigmoid()).tanh()
    return [(state[0] - new) * (held_keep + keep).sigmoid() + new]


def _plain_cell(
    activation: Callable[[Tensor], Tensor], given: Tensor, held: Tensor, _: State
) -> State:
    return [activation(held + given)]


def _sweep(
    cell: Cell, x: Tensor, state: State, weights: Weights, is_reversed: bool
) -> tuple[Tensor, State]:
    steps = functional.linear(x, weights.for_input, weights.input_bias).unbind()
    order, outputs = -1 if is_reversed else 1, []
    for given in steps[::order]:
        held = functional.linear(state[0], weights.for_hidden, weights.hidden_bias)
        state = cell(given, held, state)
        if weights.projection is not None:
            state = functional.linear(state[0], weights.projection), *state[1:]
        outputs.append(state[0])
    return torch.stack(outputs[::order]), state


def _grouped(parameters: Sequence[Tensor], count: int, has_biases: bool) -> list[Weights]:
    size = len(parameters) // count
    groups = [parameters[start : start + size] for start in range(0, len(parameters), size)]
    return [Weights(*x) if has_biases else Weights(x[0], x[1], None, None, *x[2:]) for x in groups]


def _is_autocast_whole(cell: Cell, x: Tensor, weights: Weights) -> bool:
    """Where eager calls cuDNN or oneDNN, the states are narrow too, and not just the products."""
    if not torch.is_autocast_enabled(x.device.type) or x.dtype == torch.float64:
        return False
    if x.is_cuda:
        return bool(torch.backends.cudnn.enabled)
    has_library = torch._C._has_mkldnn and torch.backends.mkldnn.enabled
    return bool(has_library and x.is_cpu and cell is _lstm_cell and weights.projection is None)


def _layers(
    cell: Cell,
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


LAYERS = {
    "lstm": partial(_layers, _lstm_cell),
    "gru": partial(_layers, _gru_cell),
    "rnn_tanh": partial(_layers, partial(_plain_cell, torch.tanh)),
    "rnn_relu": partial(_layers, partial(_plain_cell, torch.relu)),
}
