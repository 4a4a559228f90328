"""A program that is on a device: its entry points and its state."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from typing import Any, Self

import numpy as np

from snell.errors import ArgumentError, ShapeError
from snell.ir.dtypes import Array
from snell.ir.graph import Function, Op
from snell.runtime import cancellation, forks
from snell.runtime.engine import Engine, named
from snell.runtime.signature import Signature, checked


class LoadedProgram:
    """All that calls need. Users get its subclass `Program`, which can also save and explain."""

    def __init__(self, functions: Mapping[str, Function], engine: Engine, device: str) -> None:
        self.device = device
        self._signatures = {name: Signature(function) for name, function in functions.items()}
        self._states = named(functions, Op.STATE)
        self._engine, self._lock = engine, self._new_lock()
        self._exposed = {name: engine.exposed_states(name) for name in functions if self._states}
        self.reset()

    def _new_lock(self) -> threading.Lock:
        return (forks.awaited if self._states else forks.renewed)(threading.Lock())

    def __call__(self, /, *positional: Any, **arguments: Any) -> dict[str, Array]:
        if len(self._signatures) > 1:
            raise ArgumentError(
                f"pick one of the entry points {list(self._signatures)}: program[name](...)"
            )
        return self._run(next(iter(self._signatures)), positional, arguments)

    def __getitem__(self, entry: str) -> Callable[..., dict[str, Array]]:
        if entry not in self._signatures:
            raise ArgumentError(f"there is no entry point {entry!r}, only {list(self._signatures)}")
        return functools.partial(self._call, entry)

    def _call(self, entry: str, /, *positional: Any, **arguments: Any) -> dict[str, Array]:
        return self._run(entry, positional, arguments)

    def _run(
        self, entry: str, positional: Sequence[Any], arguments: Mapping[str, Any]
    ) -> dict[str, Array]:
        signature = self._signatures[entry]
        if positional:
            raise ArgumentError(f"inputs are passed by name: {list(signature.inputs)}")
        inputs, dims = signature.bind(arguments, self._engine.adopt)
        if self._states:
            forks.give_way()
        with self._lock:
            if self._exposed.get(entry) and cancellation.keeps_state():
                return self._run_or_restore(entry, inputs, dims)
            return self._engine.run(entry, inputs, dims)

    def _run_or_restore(
        self, entry: str, inputs: Mapping[str, Any], dims: Sequence[int]
    ) -> dict[str, Array]:
        before = {name: self._engine.read(name) for name in self._exposed[entry]}
        try:
            return self._engine.run(entry, inputs, dims)
        except BaseException:
            for name, value in before.items():
                self._engine.write(name, value)
            raise

    @property
    def state(self) -> State:
        """`program.state[name]` gives a copy of a state's value. Assign to it to set the value."""
        return State(self)

    def reset(self) -> None:
        """Give each state its first value again."""
        with self._lock:
            for name, node in self._states.items():
                self._engine.write(name, np.asarray(node.attrs[1]))

    def clone(self) -> Self:
        """A program that shares this one's weights and code, with a copy of its present state."""
        twin = copy(self)
        with self._lock:
            twin._engine, twin._lock = self._engine.clone(), self._new_lock()
        return twin


class UnknownStateError(ArgumentError, KeyError):
    __str__ = ArgumentError.__str__


class State(Mapping[str, Array]):
    def __init__(self, program: LoadedProgram) -> None:
        self._program, self._nodes = program, program._states

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)

    def _require(self, name: str) -> None:
        if name not in self._nodes:
            raise UnknownStateError(f"there is no state {name!r}, only {list(self._nodes)}")

    def __getitem__(self, name: str) -> Array:
        self._require(name)
        with self._program._lock:
            return self._program._engine.read(name)

    def __setitem__(self, name: str, value: Any) -> None:
        self._require(name)
        node = self._nodes[name]
        array = checked(value, node, f"state {name!r}")
        if array.shape != node.shape:
            raise ShapeError(f"state {name!r} has shape {node.shape}, and got {array.shape}")
        with self._program._lock:
            self._program._engine.write(name, array)
