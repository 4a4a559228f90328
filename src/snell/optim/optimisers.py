"""Update rules, with PyTorch's arithmetic. What they remember is state of the same graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

import numpy as np

import snell
from snell import ArgumentError, GraphError, Op, ShapeError, Tensor
from snell.optim.schedules import Schedule

Rate = float | Tensor | Schedule
Decay = float | Callable[[str, Tensor], float]  # for all parameters, or by name and tensor


def clip_grad_norm(
    grads: Mapping[str, Tensor], max_norm: float
) -> tuple[dict[str, Tensor], Tensor]:
    """The gradients, scaled to be no longer together than that; and how long they were."""
    _require("max_norm", max_norm)
    norm = sum((_wide(x).square().sum() for x in grads.values()), snell.zeros(())).sqrt()
    scale = (max_norm / (norm + 1e-6)).clamp_max(1)
    return {name: x * scale for name, x in grads.items()}, norm


def _wide(x: Tensor) -> Tensor:
    return x if x.dtype == snell.f64 else x.float()


def _require(name: str, value: float, below: float = np.inf) -> None:
    if not (0 <= value < below or value == below == np.inf):
        raise ArgumentError(f"{name} must be at least 0 and less than {below}, not {value}")


class Optimiser(ABC):
    """A subclass gives `change`. The names of its states begin with `name`."""

    def __init__(
        self, parameters: Mapping[str, Tensor], lr: Rate, weight_decay: Decay, name: str
    ) -> None:
        if not parameters:
            raise ArgumentError("there are no parameters: make the model before its optimiser")
        for own, x in parameters.items():
            if not (made := x.definition) or made.op is not Op.STATE:
                raise GraphError(f"parameter {own!r} must be a tensor that Graph.state returned")
        for setting, value in (("lr", lr), ("weight_decay", weight_decay)):
            _require(setting, value if isinstance(value, int | float) else 0)
        self.parameters, self.name, self._decay = parameters, name, weight_decay
        self._graph: snell.Graph = next(iter(parameters.values())).graph
        self.steps = self._graph.state(f"{name}.step", np.int64(0))  # taken before this call
        self.lr = snell.full((), lr(self.steps) if callable(lr) else lr, dtype=snell.f64)

    def minimise(self, loss: Tensor, *, max_norm: float | None = None) -> None:
        """Each call of the program takes one step down the loss."""
        grads = snell.autograd.grad(loss, self.parameters)
        self.step(grads if max_norm is None else clip_grad_norm(grads, max_norm)[0])

    def step(self, grads: Mapping[str, Tensor]) -> None:
        """As `minimise`, with these gradients. A parameter that has none stays as it is."""
        for name, grad in grads.items():
            if name not in self.parameters:
                raise ArgumentError(f"there is a gradient for {name!r}, and no such parameter")
            if (x := self.parameters[name]).shape != grad.shape:
                raise ShapeError(f"{name!r} has shape {x.shape}, and its gradient {grad.shape}")
            decay = self._decay(name, x) if callable(self._decay) else self._decay
            new = self.change(name, _wide(x), grad.type_as(_wide(x)), decay)
            self._graph.update(x, new.type_as(x))
        self._graph.update(self.steps, self.steps + 1)

    def remember(self, name: str, like: Tensor, advance: Callable[[Tensor], Tensor]) -> Tensor:
        """The new value of a state that starts as zeros."""
        zeros = np.broadcast_to(np.zeros((), like.dtype.numpy), like.shape)
        old = self._graph.state(f"{self.name}.{name}", zeros)
        self._graph.update(old, new := advance(old))
        return new

    @abstractmethod
    def change(self, name: str, x: Tensor, grad: Tensor, weight_decay: float) -> Tensor:
        """A parameter's new value."""


class SGD(Optimiser):
    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        lr: Rate = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: Decay = 0.0,
        nesterov: bool = False,
        name: str = "optimiser",
    ) -> None:
        _require("momentum", momentum)
        super().__init__(parameters, lr, weight_decay, name)
        self.momentum, self.nesterov = momentum, nesterov

    def change(self, name: str, x: Tensor, grad: Tensor, weight_decay: float) -> Tensor:
        slope = grad + x * weight_decay if weight_decay else grad
        if self.momentum:
            speed = self.remember(f"{name}.momentum", x, lambda old: old * self.momentum + slope)
            slope = slope + speed * self.momentum if self.nesterov else speed
        return x - slope * self.lr.type_as(x)


class AdamW(Optimiser):
    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: Decay = 1e-2,
        *,
        name: str = "optimiser",
    ) -> None:
        for beta in betas:
            _require("each beta", beta, 1)
        _require("eps", eps)
        super().__init__(parameters, lr, weight_decay, name)
        self.betas, self.eps = betas, eps
        # The averages start at zero, and have only reached these shares of their weight.
        first, second = (1 - beta ** (self.steps + 1).double() for beta in betas)
        self._stride: Tensor = self.lr / first
        self._unbias: Tensor = second.rsqrt()

    def change(self, name: str, x: Tensor, grad: Tensor, weight_decay: float) -> Tensor:
        a, b = self.betas
        mean = self.remember(f"{name}.exp_avg", x, lambda old: old * a + grad * (1 - a))
        power = self.remember(f"{name}.exp_avg_sq", x, lambda old: old * b + grad * grad * (1 - b))
        shrunk = x * (1 - self.lr * weight_decay).type_as(x) if weight_decay else x
        size = power.sqrt() * self._unbias.type_as(x) + self.eps
        return shrunk - mean / size * self._stride.type_as(x)
