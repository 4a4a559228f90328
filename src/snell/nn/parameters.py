"""What a model learns, as state of its graph, and the random numbers that it draws."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from snell import ArgumentError, Graph, ShapeError, Tensor
from snell.tensor import scopes
from snell.tensor.loops.subgraph import for_each_trip

DRAWS = 1 << 24  # the most that one call makes


class Parameters(Mapping[str, Tensor]):
    """Each parameter by its name. Graphs that are compiled together share those of one name.

    A first value follows from the seed and the name, unless `values` gives them all, as a PyTorch
    module's `state_dict` does. Dropout and batch norms look at `training`.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        seed: int = 0,
        values: Mapping[str, Any] | None = None,
        training: bool = True,
    ) -> None:
        self.graph, self.training = graph, training
        self._seed, self._values = seed, values
        self._tensors: dict[str, Tensor] = {}
        self._counter: Tensor | None = None
        self._draws = 0

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def uniform(self, name: str, shape: Sequence[int], fan_in: float) -> Tensor:
        """From -b to b, where b is one over the root of `fan_in`: PyTorch's default."""
        bound = 1 / math.sqrt(max(fan_in, 1))
        return self._add(name, shape, lambda rng: rng.uniform(-bound, bound, shape))

    def normal(self, name: str, shape: Sequence[int], std: float = 1.0) -> Tensor:
        return self._add(name, shape, lambda rng: rng.normal(0, std, shape))

    def full(self, name: str, shape: Sequence[int], value: float) -> Tensor:
        return self._add(name, shape, lambda _: np.full(shape, value))

    def buffer(self, name: str, shape: Sequence[int], value: float) -> Tensor:
        """State that no optimiser sees, such as a running mean."""
        self.full(name, shape, value)
        return self._tensors.pop(name)

    def seed(self) -> Tensor:
        """For `snell.rand` and its kin: another for each use, trip of a loop, and call."""
        if self._counter is None:
            self._counter = self.graph.state("random.counter", self._rng("").integers(1 << 62))
            with scopes.opened():  # the first use may be inside a loop
                self.graph.update(self._counter, self._counter + DRAWS)
        self._draws += 1
        return for_each_trip(self._counter + self._draws)

    def _rng(self, name: str) -> np.random.Generator:
        return np.random.default_rng([*hashlib.sha256(f"{self._seed} {name}".encode()).digest()])

    def _add(
        self, name: str, shape: Sequence[int], draw: Callable[[np.random.Generator], Any]
    ) -> Tensor:
        if self._values is not None and name not in self._values:
            raise ArgumentError(f"the values that were given have none for {name!r}")
        first = np.float32(draw(self._rng(name))) if self._values is None else self._values[name]
        self._tensors[name] = tensor = self.graph.state(name, first)
        if tensor.shape != tuple(shape):
            raise ShapeError(f"{name!r} has shape {tuple(shape)}, and its value has {tensor.shape}")
        return tensor
