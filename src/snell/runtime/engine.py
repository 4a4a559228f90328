"""What a program asks of a device, and the `reference` device, which interprets the graph."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, Self

import numpy as np

from snell.compiler.kernel.kernel import Kernel
from snell.compiler.link.executable import Assembly, Executable
from snell.ir.dtypes import Array
from snell.ir.graph import Function, Node, Op
from snell.ir.reference import interpret
from snell.ir.rivals import resolved
from snell.runtime import cancellation
from snell.runtime.dlpack import Borrowed


class Engine(ABC):
    """Its arguments are already checked, and only one thread uses it at a time."""

    def adopt(self, value: Any, what: str) -> Borrowed | None:
        """An input as it is, if it is already in the device's own memory."""
        return None

    @abstractmethod
    def run(self, entry: str, inputs: Mapping[str, Any], dims: Sequence[int]) -> dict[str, Any]:
        """Updates the state, and gives new arrays. `dims` are in the order of the entry's."""

    def exposed_states(self, entry: str) -> set[str]:
        """Those that a call may have written when it is stopped between the steps of a loop."""
        return set()

    @abstractmethod
    def read(self, state: str) -> Array:
        """A copy of a state's value."""

    @abstractmethod
    def write(self, state: str, value: Array) -> None:
        """Each state is written before the first call."""

    @abstractmethod
    def clone(self) -> Self:
        """One that shares its weights and code, with a copy of its state."""

    @abstractmethod
    def weight(self, name: str) -> Array:
        """A weight that it holds, not to be changed. A compiled engine holds the folded ones."""


class CompiledEngine(Engine):
    executable: Executable
    code: Mapping[Kernel, Any]  # what its builder made of each kernel
    swaps = False  # whether it leaves out the calls that `can_swap`

    def exposed_states(self, entry: str) -> set[str]:
        looping = (x for x in self.executable.entries[entry].assemblies if x.loops)
        ends = ((x, max(loop.span.stop for loop in x.loops)) for x in looping)
        return {state.name for assembly, end in ends for state in assembly.states_written(end)}

    def launches(self, assembly: Assembly) -> int | None:
        """How many kernels a GPU is given, if some of them do the work of several."""
        return None


def named(functions: Mapping[str, Function], op: Op) -> dict[str, Node]:
    return {node.name: node for function in functions.values() for node in function.sources(op)}


class Interpreter(Engine):
    def __init__(self, functions: Mapping[str, Function]) -> None:
        self.functions = {name: resolved(function, {}) for name, function in functions.items()}
        self.state = dict[str, Array]()
        self.weights = {
            name: np.array(np.asarray(x.attrs[1]))
            for name, x in named(functions, Op.WEIGHT).items()
        }

    def run(self, entry: str, inputs: Mapping[str, Array], dims: Sequence[int]) -> dict[str, Array]:
        function = self.functions[entry]
        sizes = dict(zip(function.dims, dims, strict=True))
        values = interpret(
            function, {**self.weights, **self.state, **inputs}, sizes, cancellation.check
        )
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
