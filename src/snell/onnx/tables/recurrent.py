"""RNN, GRU and LSTM layers, as one scan over time for each direction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from snell.onnx.sizes.questions import fitted
from snell.onnx.tables.pointwise import ACTIVATIONS, widely
from snell.onnx.tables.registry import operator
from snell.tensor.loops.control import scan
from snell.tensor.tensor import Tensor, stack, where

Activation = Callable[[Tensor], Tensor]
State = list[Tensor]  # the hidden state, and then an LSTM's cell state
_OWN: dict[str, Callable[..., Tensor]] = {
    **{name.lower(): x for name, x in ACTIVATIONS.items()},
    "affine": lambda x, alpha=1.0, beta=0.0: x * alpha + beta,
    "scaledtanh": lambda x, alpha=1.0, beta=1.0: (x * beta).tanh() * alpha,
}
_PARAMETERS = {
    "affine": 2,
    "scaledtanh": 2,
    "hardsigmoid": 2,
    "leakyrelu": 1,
    "thresholdedrelu": 1,
    "elu": 1,
}


class Direction(NamedTuple):
    """A step's weights."""

    number: int
    times: Callable[[Tensor, slice], Tensor]  # the hidden state, by some of the gates' weights
    bias: Tensor | None  # of that product
    activations: Sequence[Activation]


Cell = Callable[[Tensor, State, Direction], State]


@dataclass(frozen=True)
class Layer:
    """The attributes that all three have."""

    hidden_size: int = 0
    direction: str = "forward"
    layout: int = 0
    clip: float | None = None
    activations: Sequence[str] = ()
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()

    def functions(self, defaults: Sequence[str]) -> list[list[Activation]]:
        """Those of each direction. Only the ones that have parameters use up any."""
        supplies = iter(self.activation_alpha), iter(self.activation_beta)
        count = 1 + (self.direction == "bidirectional")
        found = []
        for name in map(str.lower, self.activations or list(defaults) * count):
            given = (next(x, None) for x in supplies[: _PARAMETERS.get(name, 0)])
            named = {k: x for k, x in zip(("alpha", "beta"), given, strict=False) if x is not None}
            found.append(lambda x, f=_OWN[name], named=named: f(x, **named))
        return [found[n * len(defaults) : (n + 1) * len(defaults)] for n in range(count)]  # type: ignore[misc]

    def clipped(self, x: Tensor) -> Tensor:
        return x if self.clip is None else x.clamp(-self.clip, self.clip)

    def run(
        self,
        cell: Cell,
        defaults: Sequence[str],
        x: Tensor,
        products: tuple[Callable[[Tensor, int], Tensor], Callable[[Tensor, int, slice], Tensor]],
        bias: Tensor | None,
        lengths: Tensor | None,
        firsts: Sequence[Tensor | None],
    ) -> tuple[Tensor, ...]:
        """`products` multiply the input, and the hidden state, by a direction's weights."""
        dtype, x = x.dtype, widely(x.transpose(0, 1) if self.layout else x)
        outputs, lasts = [], []
        for n, activations in enumerate(self.functions(defaults)):
            biases = (None, None) if bias is None else widely(bias[n]).chunk(2)
            given = products[0](x, n)
            given = given if biases[0] is None else given + biases[0]
            own = Direction(n, lambda h, rows, n=n: products[1](h, n, rows), biases[1], activations)  # type: ignore[misc]
            state = [self._first(y, n, x) for y in firsts]
            is_reversed = n == 1 or self.direction == "reverse"
            last, output = _sweep(cell, own, given, state, lengths, is_reversed)
            outputs.append(output)
            lasts.append(last)
        y, finals = (
            stack(outputs, 1),
            [stack(list(own), self.layout) for own in zip(*lasts, strict=True)],
        )
        return tuple(
            own.to(dtype) for own in (y.permute(2, 0, 1, 3) if self.layout else y, *finals)
        )

    def _first(self, given: Tensor | None, direction: int, x: Tensor) -> Tensor:
        if given is None:
            return x.new_zeros(x._shape[1], self.hidden_size)
        return fitted(widely(given.select(self.layout, direction)), [x._shape[1], None])


def _sweep(
    cell: Cell,
    own: Direction,
    given: Tensor,
    first: State,
    lengths: Tensor | None,
    is_reversed: bool,
) -> tuple[State, Tensor]:
    """Past its length, a sequence keeps its state, and gives zeros."""

    def step(state: State, now: tuple[Tensor, Tensor]) -> tuple[State, Tensor]:
        after = cell(now[0], state, own)
        if lengths is None:
            return after, after[0]
        is_live = (now[1] < fitted(lengths, given._shape[1:2]))[:, None]
        return [where(is_live, *pair) for pair in zip(after, state, strict=True)], after[0].where(
            is_live, 0
        )

    return scan(step, first, (given, Tensor._iota(given._shape[0])), reverse=is_reversed)


def _plain(w: Tensor, r: Tensor) -> Any:
    return (
        lambda x, n: fitted(x, w._shape[-1:]) @ widely(w[n]).T,
        lambda h, n, rows: h @ widely(r[n, rows]).T,
    )


def _recurrence(h: Tensor, own: Direction, rows: slice = slice(None)) -> Tensor:
    product = own.times(h, rows)
    return product if own.bias is None else product + own.bias[rows]


@operator("RNN")
def _rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    layer = Layer(**attributes | {"hidden_size": r.shape[-1]})

    def cell(given: Tensor, state: State, own: Direction) -> State:
        return [own.activations[0](layer.clipped(given + _recurrence(state[0], own)))]

    return layer.run(cell, ["Tanh"], x, _plain(w, r), bias, lengths, [hidden])


@operator("GRU")
def _gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    layer = Layer(**attributes | {"hidden_size": r.shape[-1]})
    gates, rest = slice(2 * layer.hidden_size), slice(2 * layer.hidden_size, None)

    def cell(given: Tensor, state: State, own: Direction) -> State:
        (h,), (f, g) = state, own.activations
        update, reset = f(layer.clipped(given[:, gates] + _recurrence(h, own, gates))).chunk(2, -1)
        kept = (
            _recurrence(h, own, rest) * reset
            if linear_before_reset
            else _recurrence(h * reset, own, rest)
        )
        return [(1 - update) * g(layer.clipped(given[:, rest] + kept)) + update * h]

    return layer.run(cell, ["Sigmoid", "Tanh"], x, _plain(w, r), bias, lengths, [hidden])


def lstm(
    x: Tensor,
    products: Any,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    cells: Tensor | None = None,
    peepholes: Tensor | None = None,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    layer = Layer(**attributes)

    def cell(given: Tensor, state: State, own: Direction) -> State:
        (h, c), (f, g, last) = state, own.activations
        gates = (given + _recurrence(h, own)).chunk(4, -1)
        peeps = None if peepholes is None else widely(peepholes[own.number]).chunk(3)

        def gate(n: int, seen: Tensor) -> Tensor:
            return f(layer.clipped(gates[n] if peeps is None else gates[n] + peeps[n] * seen))

        taken = gate(0, c)
        c = (1 - taken if input_forget else gate(2, c)) * c + taken * g(layer.clipped(gates[3]))
        return [gate(1, c) * last(c), c]

    return layer.run(cell, ["Sigmoid", "Tanh", "Tanh"], x, products, bias, lengths, [hidden, cells])


@operator("LSTM")
def _lstm(x: Tensor, w: Tensor, r: Tensor, *rest: Any, **attributes: Any) -> tuple[Tensor, ...]:
    return lstm(x, _plain(w, r), *rest, **attributes | {"hidden_size": r.shape[-1]})
