"""What a program asks of a device, and the `reference` device, which interprets the graph."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, Protocol, Self

import numpy as np

from snell.compiler.link.executable import Assembly, Executable
from snell.ir.dtypes import Array
from snell.ir.graph import Function, Node, Op
from snell.ir.reference import interpret
from snell.runtime.dlpack import Borrowed


class Engine(Protocol):
    """Its arguments are already checked, and only one thread uses it at a time."""

    def adopt(self, value: Any, what: str) -> Borrowed | None:
        """An input as it is, if it is already in the device's own memory."""

    def run(self, entry: str, inputs: Mapping[str, Any], dims: Sequence[int]) -> dict[str, Any]: ...
    def read(self, state: str) -> Array: ...
    def write(self, state: str, value: Array) -> None: ...
    def clone(self) -> Self: ...
    def weight(self, name: str) -> Array:
        """A weight that it holds, not to be changed. A compiled engine holds the folded ones."""


class Compiled(Engine, Protocol):
    executable: Executable

    @property
    def builder(self) -> Any: ...
    def launches(self, assembly: Assembly) -> int | None:
        """How many kernels a GPU is given, some of which do the work of several."""

    def is_current(self) -> bool:
        """Whether the records still give the kernels that it has."""


def named(functions: Mapping[str, Function], op: Op) -> dict[str, Node]:
    return {node.name: node for function in functions.values() for node in function.sources(op)}


class Interpreter:
    def __init__(self, functions: Mapping[str, Function]) -> None:
        self.functions, self.state = functions, dict[str, Array]()
        self.weights = {
            name: np.array(np.asarray(x.attrs[1]))
            for name, x in named(functions, Op.WEIGHT).items()
        }

    def adopt(self, value: Any, what: str) -> None:
        return None

    def run(self, entry: str, inputs: Mapping[str, Array], dims: Sequence[int]) -> dict[str, Array]:
        function = self.functions[entry]
        sizes = dict(zip(function.dims, dims, strict=True))
        values = interpret(function, {**self.weights, **self.state, **inputs}, sizes)
        self.state |= {state.name: np.array(values[new]) for state, new in function.updates.items()}
        return {name: np.array(values[node], order="C") for name, node in function.outputs.items()}

    def read(self, state: str) -> Array:
        return self.state[state].copy()

    def weight(self, name: str) -> Array:
        return self.weights[name]

    def write(self, state: str, value: Array) -> None:
        self.state[state] = np.array(value)

    def clone(self) -> Self:
        twin = copy(self)
        twin.state = dict(self.state)
        return twin
