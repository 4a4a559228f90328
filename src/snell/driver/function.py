"""A function from a list of arrays to a list of arrays, compiled when it is first run."""

import threading
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, TypeVar

from snell.driver import building
from snell.driver.program import Program
from snell.driver.settings import Settings
from snell.ir.digest import digest
from snell.ir.graph import Function
from snell.runtime import arrays, dlpack, forks

_T = TypeVar("_T")


def numbered(values: Iterable[_T]) -> dict[str, _T]:
    """A compiled function's inputs and outputs are named by their places."""
    return {str(n): value for n, value in enumerate(values)}


class CompiledFunction:
    """Its graph has fixed shapes and no state, and its weights are named by their values."""

    def __init__(self, title: str, function: Function, settings: Settings) -> None:
        self.title, self.function, self.settings = title, function, settings
        self._program: Program | None = None
        self._lock = forks.renewed(threading.Lock())

    def __repr__(self) -> str:
        return self.title

    @cached_property
    def name(self) -> str:
        """In any process, those of one name compute the same thing."""
        options = self.settings.device, float(self.settings.budget), self.settings.threads
        return digest(f"{building.fingerprint({'main': self.function})} {options}")

    @property
    def program(self) -> Program:
        with self._lock:
            self._program = self._program or building.build({"main": self.function}, self.settings)
            return self._program

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """The outputs are arrays of the inputs' kind."""
        example = next(filter(dlpack.is_on_gpu, inputs), inputs[0] if inputs else None)
        return [arrays.like(x, example) for x in self.run_arrays(inputs)]

    def run_arrays(self, inputs: Sequence[Any]) -> list[Any]:
        """The outputs are as the program gives them."""
        outputs = (self._program or self.program)._run("main", (), numbered(inputs))
        return [outputs[name] for name in self.function.outputs]
