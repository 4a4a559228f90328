"""Recurrent cells. A call takes one step, and `scan` takes one for each element of a sequence."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import snell
from snell import Tensor
from snell.nn.layers import Linear
from snell.nn.parameters import Parameters


@dataclass(frozen=True, eq=False)
class _Cell:
    from_input: Linear  # to every gate, in PyTorch's order
    from_hidden: Linear
    gates: ClassVar[int]

    @classmethod
    def new(
        cls, p: Parameters, name: str, input_size: int, hidden_size: int, bias: bool = True
    ) -> Self:
        def linear(suffix: str, size: int) -> Linear:
            rows = cls.gates * hidden_size
            weight = p.uniform(f"{name}.weight_{suffix}", (rows, size), hidden_size)
            offset = p.uniform(f"{name}.bias_{suffix}", [rows], hidden_size) if bias else None
            return Linear(weight, offset)

        return cls(linear("ih", input_size), linear("hh", hidden_size))

    def __call__(self, x: Tensor, hx: Any = None) -> Any:
        raise NotImplementedError

    def scan(self, xs: Tensor, hx: Any = None, reverse: bool = False) -> tuple[Tensor, Any]:
        """Every hidden state, and the last state, as a layer of PyTorch's gives. Time is dim 0."""

        def step(state: Any, x: Tensor) -> tuple[Any, Tensor]:
            state = self(x, state)
            return state, state[0] if isinstance(state, tuple) else state

        first = self._first(self.from_input(xs).sum(0)) if hx is None else hx
        last, hidden = snell.scan(step, first, xs, reverse=reverse)
        return hidden, last

    def _first(self, driven: Tensor) -> Any:
        """Zeros, for gates like these."""
        return snell.zeros(*driven.shape[:-1], driven.shape[-1] // self.gates, dtype=driven.dtype)


class LSTMCell(_Cell):
    gates = 4

    def __call__(self, x: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        driven = self.from_input(x)
        hidden, cell = hx or self._first(driven)
        admit, keep, news, show = (driven + self.from_hidden(hidden)).chunk(4, -1)
        cell = keep.sigmoid() * cell + admit.sigmoid() * news.tanh()
        return show.sigmoid() * cell.tanh(), cell

    def _first(self, driven: Tensor) -> Any:
        return (super()._first(driven),) * 2


class GRUCell(_Cell):
    gates = 3

    def __call__(self, x: Tensor, hx: Tensor | None = None) -> Tensor:
        driven = self.from_input(x)
        hidden = self._first(driven) if hx is None else hx
        given, held = driven.chunk(3, -1), self.from_hidden(hidden).chunk(3, -1)
        recall, keep = (given[0] + held[0]).sigmoid(), (given[1] + held[1]).sigmoid()
        news = (given[2] + recall * held[2]).tanh()
        return news + keep * (hidden - news)
