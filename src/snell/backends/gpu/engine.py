"""Keeps a program's weights and state on a GPU."""

from abc import abstractmethod
from collections.abc import Mapping
from copy import copy
from typing import Any, Self

import numpy as np

from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer, Layout
from snell.compiler.link.executable import Entry, Executable, Named, Preparation
from snell.ir.dtypes import Array
from snell.ir.graph import Data, Op
from snell.runtime import arrays, calls, layouts
from snell.runtime.engine import CompiledEngine

Memory = Any  # the back end's own, with an `address` and `nbytes`


def require_room(executable: Executable, device: Any) -> None:
    """For a program's weights and state. It is checked before any kernel is compiled."""
    held = sum(x.nbytes.hi for x in executable.buffers.values())
    what = "the weights" + " and state" * (held > calls.weight_bytes(executable))
    with device.current():
        device.require(held, what)


class GpuEngine(CompiledEngine):
    pools: dict[object, Memory]  # for the values within a call, and those that pass through

    def __init__(self, executable: Executable, device: Any) -> None:
        self.executable, self.buffers = executable, executable.buffers
        self.device, self.stored = device, dict[Named, Memory]()  # all but states of zeros

    @abstractmethod
    def _forget_calls(self) -> None: ...

    @abstractmethod
    def _prepared(self, step: Preparation, inputs: Mapping[str, Array]) -> dict[str, Memory]:
        """Each of its outputs, in its weight's layout."""

    @abstractmethod
    def _set_up(self, entry: Entry) -> None:
        """Runs an entry that has no inputs and no outputs."""

    def _load_weights(self, weights: Mapping[str, Data]) -> None:
        self._forget_calls()
        with self.device.current():
            for step, inputs in calls.preparations(self.executable, weights):
                for output, memory in self._prepared(step, inputs).items():
                    self.stored[Named(Op.WEIGHT, step.outputs[output])] = memory
            self._forget_calls()
            for name in calls.plain_weights(self.executable, weights):
                key = Named(Op.WEIGHT, name)
                self.stored[key] = self._packed(key, np.asarray(weights[name]))
            if self.executable.setup:
                self._set_up(self.executable.setup)

    def _packed(self, key: Named, array: Array) -> Memory:
        buffer = self.buffers[key]
        if not is_plain(buffer):
            layouts.pack(buffer.layout, array, data := np.zeros(buffer.nbytes.hi, np.uint8))
        memory = self.device.allocate(buffer.nbytes.hi, str(key))
        self.device.upload(
            np.ascontiguousarray(array) if is_plain(buffer) else data, memory.address
        )
        self.device.synchronise()  # the caller may change its array
        return memory

    def _pool(self, key: object, nbytes: int, what: str) -> Memory:
        if key not in self.pools or self.pools[key].nbytes < nbytes:
            self.pools.pop(key, None)
            self.pools[key] = self.device.allocate(nbytes, what)
        return self.pools[key]

    def _held(self, key: Named) -> Memory:
        if key not in self.stored:
            self.stored[key] = self.device.zeros(self.buffers[key].nbytes.hi, str(key))
        return self.stored[key]

    def read(self, state: str) -> Array:
        return self._unpacked(Named(Op.STATE, state))

    def weight(self, name: str) -> Array:
        return self._unpacked(Named(Op.WEIGHT, name))

    def _unpacked(self, key: Named) -> Array:
        buffer = self.buffers[key]
        shape = [size.lo for size in buffer.shape]
        if key not in self.stored:
            return np.zeros(shape, buffer.dtype.numpy)
        with self.device.current():
            data = self.device.download(self.stored[key].address, buffer.nbytes.hi)
        return layouts.unpack(buffer.layout, data, shape, buffer.dtype)

    def write(self, state: str, value: Array) -> None:
        """A state of zeros takes no memory until a call needs it."""
        key = Named(Op.STATE, state)
        with self.device.current():
            if key not in self.stored:
                self.stored |= {} if arrays.is_zero(value) else {key: self._packed(key, value)}
            elif arrays.is_zero(value):
                self.device.clear(self.stored[key])
            else:
                fresh = self._packed(key, value)
                self.device.copy(fresh.address, self.stored[key].address, fresh.nbytes)

    def running(self, executable: Executable, code: Mapping[Kernel, Any]) -> Self:
        """One with other code, which shares its weights. Its state has yet to be written."""
        other = copy(self)
        other.executable, other.code = executable, code
        other.stored = {key: x for key, x in self.stored.items() if key.kind is Op.WEIGHT}
        other._forget_calls()
        return other

    def clone(self) -> Self:
        twin = copy(self)
        twin.stored = dict(self.stored)
        with self.device.current():
            for key, memory in self.stored.items():
                if key.kind is Op.STATE:
                    twin.stored[key] = self.device.allocate(memory.nbytes, f"a copy of {key}")
                    self.device.copy(memory.address, twin.stored[key].address, memory.nbytes)
        twin._forget_calls()
        return twin


def is_plain(buffer: Buffer) -> bool:
    return buffer.layout == Layout.ordered(range(len(buffer.shape)))
