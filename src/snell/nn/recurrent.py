"""One step of a recurrent layer. A sequence is a Python loop, which the graph holds unrolled."""

from dataclasses import dataclass
from typing import ClassVar, Self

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

    def _blank(self, driven: Tensor) -> Tensor:
        return snell.zeros(*driven.shape[:-1], driven.shape[-1] // self.gates)


class LSTMCell(_Cell):
    gates = 4

    def __call__(self, x: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        driven = self.from_input(x)
        hidden, cell = hx or [self._blank(driven)] * 2
        admit, keep, news, show = (driven + self.from_hidden(hidden)).chunk(4, -1)
        cell = keep.sigmoid() * cell + admit.sigmoid() * news.tanh()
        return show.sigmoid() * cell.tanh(), cell


class GRUCell(_Cell):
    gates = 3

    def __call__(self, x: Tensor, hx: Tensor | None = None) -> Tensor:
        driven = self.from_input(x)
        hidden = self._blank(driven) if hx is None else hx
        given, held = driven.chunk(3, -1), self.from_hidden(hidden).chunk(3, -1)
        recall, keep = (given[0] + held[0]).sigmoid(), (given[1] + held[1]).sigmoid()
        news = (given[2] + recall * held[2]).tanh()
        return news + keep * (hidden - news)
