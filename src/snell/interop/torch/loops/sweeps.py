"""A recurrent layer's loop over time, and its gradient, as operators that a trace keeps whole.

A step is written in the methods that both libraries' tensors have. snell compiles each operator as
a `scan`, and where PyTorch has to run one, it is a Python loop.
"""

# mypy: allow-untyped-calls, allow-untyped-decorators

from collections.abc import Callable, Sequence
from functools import partial
from operator import methodcaller
from typing import Any

import torch

from snell import autograd
from snell.tensor.loops.control import scan
from snell.tensor.loops.subgraph import fresh
from snell.tensor.tensor import Tensor, cat, zeros

State = Sequence[Any]  # the hidden state, and then an LSTM's cell state


def _lstm_cell(given: Any, held: Any, state: State) -> State:
    admit, keep, new, show = (held + given).chunk(4, -1)
    cell = keep.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell


def _gru_cell(given: Any, held: Any, state: State) -> State:
    reset, keep, new = given.chunk(3, -1)
    held_reset, held_keep, held_new = held.chunk(3, -1)
    new = (new + held_new * (held_reset + reset).sigmoid()).tanh()
    return [(state[0] - new) * (held_keep + keep).sigmoid() + new]


def _plain_cell(activation: Callable[[Any], Any], given: Any, held: Any, _: State) -> State:
    return [activation(held + given)]


# Each gives the next state, from the input's and the hidden state's gates.
CELLS: dict[str, Callable[[Any, Any, State], State]] = {
    "lstm": _lstm_cell,
    "gru": _gru_cell,
    "rnn_tanh": partial(_plain_cell, methodcaller("tanh")),
    "rnn_relu": partial(_plain_cell, methodcaller("relu")),
}


def step(cell: str, given: Any, state: State, weight: Any, bias: Any, projection: Any) -> list[Any]:
    held = state[0].to(weight.dtype) @ weight.T
    hidden, *rest = CELLS[cell](given, held if bias is None else held + bias, state)
    return [hidden if projection is None else hidden.to(weight.dtype) @ projection.T, *rest]


def _in_python(
    cell: str, is_reversed: bool, given: torch.Tensor, state: State, *weights: Any
) -> list[torch.Tensor]:
    order, states = -1 if is_reversed else 1, []
    for gates in given.unbind()[::order]:
        state = step(cell, gates, state, *weights)
        states.append(state)
    return [*(x.contiguous() for x in state), *map(torch.stack, zip(*states[::order], strict=True))]


@torch.library.custom_op("snell::sweep", mutates_args=())
def sweep(
    cell: str,
    is_reversed: bool,
    given: torch.Tensor,
    state: list[torch.Tensor],
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    projection: torch.Tensor | None,
) -> list[torch.Tensor]:
    """The last state, and then each of its parts after every step."""
    return _in_python(cell, is_reversed, given, state, weight, bias, projection)


@torch.library.custom_op("snell::sweep_backward", mutates_args=())
def _sweep_backward(
    cell: str,
    is_reversed: bool,
    given: torch.Tensor,
    state: list[torch.Tensor],
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    projection: torch.Tensor | None,
    stacks: list[torch.Tensor],
    cotangents: list[torch.Tensor],
) -> list[torch.Tensor]:
    """For the gates, the state and the weights, from the last state's and the hidden states'."""
    weights = weight, bias, projection

    def forward(given: torch.Tensor, *rest: torch.Tensor) -> list[torch.Tensor]:
        own = _filled(weights, rest[len(state) :])
        return _in_python(cell, is_reversed, given, rest[: len(state)], *own)[: len(cotangents)]

    pull = torch.func.vjp(forward, given, *state, *_present(weights))[1]
    return [x.clone(memory_format=torch.contiguous_format) for x in pull(cotangents)]


def _present(values: Sequence[Any]) -> list[Any]:
    return [x for x in values if x is not None]


def _filled(like: Sequence[Any], present: Sequence[Any]) -> list[Any]:
    rest = iter(present)
    return [None if x is None else next(rest) for x in like]


@sweep.register_fake
def _sweep_results(_: str, __: bool, given: Any, state: State, *weights: Any) -> list[Any]:
    stacks = (x.new_empty(given.shape[0], *x.shape) for x in state)
    return [*(x.new_empty(x.shape) for x in state), *stacks]


@_sweep_backward.register_fake
def _backward_results(_: str, __: bool, given: Any, state: State, *rest: Any) -> list[Any]:
    return [x.new_empty(x.shape) for x in (given, *state, *_present(rest[:-2]))]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    ctx.cell, ctx.is_reversed, given, state, *weights = inputs
    ctx.save_for_backward(given, *weights, *state, *output[len(state) :])


def _backward(ctx: Any, cotangents: Sequence[torch.Tensor]) -> tuple[Any, ...]:
    given, *weights = ctx.saved_tensors[:4]
    count = len(cotangents) // 2
    state, stacks = list(ctx.saved_tensors[4:-count]), list(ctx.saved_tensors[-count:])
    arguments = given, state, *weights, stacks, list(cotangents[: count + 1])
    first, *rest = _sweep_backward(ctx.cell, ctx.is_reversed, *arguments)
    return None, None, first, rest[:count], *_filled(weights, rest[count:])


sweep.register_autograd(_backward, setup_context=_save)


def as_scan(cell: str, is_reversed: bool, given: Tensor, state: State, *weights: Any) -> list[Any]:
    def forward(before: State, gates: Tensor) -> tuple[State, State]:
        after = step(cell, gates, before, *weights)
        return after, after

    last, stacks = scan(forward, list(state), given, reverse=is_reversed)
    return [*last, *stacks]


def backward_as_scan(
    cell: str, is_reversed: bool, given: Tensor, state: State, *rest: Any
) -> list[Tensor]:
    *weights, stacks, (*of_last, of_hidden) = rest
    count, length = len(state), given.shape[0]

    def found_by_each_step(first: Tensor, stack: Tensor) -> Tensor:
        if is_reversed:
            return cat([stack, first[None]]).narrow(0, 1, length)
        return cat([first[None], stack]).narrow(0, 0, length)

    def backward(carry: Any, x: Any) -> tuple[Any, Tensor]:
        (of_state, totals), (gates, before, of_output) = carry, x
        inputs = fresh([gates, *before, *_present(weights)])
        after = step(cell, inputs[0], inputs[1 : count + 1], *_filled(weights, inputs[count + 1 :]))
        of_gates, *found = autograd.vjp(after, inputs, [of_state[0] + of_output, *of_state[1:]])
        sums = [total + term for total, term in zip(totals, found[count:], strict=True)]
        return (found[:count], sums), of_gates

    init = of_last, [zeros(x.shape, dtype=x.dtype) for x in _present(weights)]
    xs = given, list(map(found_by_each_step, state, stacks)), of_hidden
    (of_state, of_weights), of_given = scan(backward, init, xs, reverse=not is_reversed)
    return [of_given, *of_state, *of_weights]
