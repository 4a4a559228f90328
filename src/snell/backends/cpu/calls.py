"""The Python side of `c/runtime.c`: an assembly that is ready to run, at one size after another."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from ctypes import c_double, c_int64, c_void_p
from typing import Any

import numpy as np

from snell.backends.cpu import plans
from snell.backends.cpu.pace import Pace
from snell.backends.cpu.pool import Binary, NativeJob, scratch_bytes
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.link.executable import Assembly, Entry, Named
from snell.ir.dtypes import Array
from snell.runtime import memory

_FUNCTIONS = "tasks", "run", "operations"  # of a `Kernel`


class _Call(ctypes.Structure):
    """The first of its fields."""

    _fields_ = (("job", NativeJob), ("operations", c_double))


class Runtime:
    def __init__(self, binary: Binary) -> None:
        def function(name: str, result: Any, *parameters: Any) -> Any:
            return ctypes.PYFUNCTYPE(result, *parameters)((name, binary.library.native))

        self.binary = binary  # which keeps the library loaded
        self.bucket_of = function("bucket_of", c_int64, c_void_p, c_int64, c_void_p, c_int64)
        self.call_bytes = function("call_bytes", c_int64, c_void_p)
        self.call_start = function("call_start", c_void_p, c_void_p, c_void_p, c_void_p)
        self.call_size = function("call_size", c_int64, c_void_p, c_void_p)
        self.call_place = function("call_place", None, c_void_p, c_void_p)

    def assembly(self, entry: Entry, dims: Sequence[int]) -> Assembly:
        ranges = _words(plans.bucket_ranges(entry))
        bucket: int = self.bucket_of(ranges, len(entry.assemblies), _words(dims), len(dims))
        return entry.assemblies[bucket]


def _words(numbers: Sequence[int]) -> Any:
    return (c_int64 * len(numbers))(*numbers)


class BoundCall:
    """Fill in the `memory` of its inputs and outputs, `size` it, `place` it, and run it."""

    def __init__(
        self,
        runtime: Runtime,
        entry: Entry,
        assembly: Assembly,
        binaries: Mapping[Kernel, Binary],
        stored: Mapping[Named, Array],
    ) -> None:
        plan = plans.Plan(assembly, entry.dims)
        self.runtime, self.assembly = runtime, plan.assembly
        self.pace = Pace(any(loop.flag is not None for loop in assembly.loops))
        self._binaries = [binaries[x] for x in plan.kernels]  # which keep their libraries loaded
        functions = [binary.address(name) for binary in self._binaries for name in _FUNCTIONS]
        self._tables = np.array(plan.words, np.int64), np.array(functions, np.uintp)
        words, kernels = map(memory.address, self._tables)
        self._own = np.zeros(runtime.call_bytes(words), np.uint8)
        self._address = runtime.call_start(memory.address(self._own), words, kernels)
        self._fields = _Call.from_address(self._address)
        self.native: NativeJob = self._fields.job
        self.native.scratch_bytes = self.scratch_bytes = scratch_bytes(self._binaries)
        self.memory: Any = (c_void_p * len(assembly.slots)).from_address(self.native.memory)
        self.passed: list[tuple[int, Named]] = []
        for number, slot in enumerate(assembly.slots):
            if isinstance(slot, Named) and slot in stored:
                self.memory[number] = memory.address(stored[slot])
            elif isinstance(slot, Named):
                self.passed.append((number, slot))
        self.inputs = [(x.name, number) for number, x in self.passed if x.kind]
        self.outputs = {x.name: number for number, x in self.passed if not x.kind}
        self.placed: tuple[int, ...] | None = None  # the dims that its engine has it ready for

    def size(self, dims: Sequence[int]) -> int:
        """Gives the bytes that its arena needs."""
        nbytes: int = self.runtime.call_size(self._address, _words(dims))
        return nbytes

    def place(self, arena: int) -> None:
        self.runtime.call_place(self._address, arena)

    @property
    def operations(self) -> float:
        """Roughly how many scalar ones it makes, at its last size."""
        return float(self._fields.operations)

    @functools.cached_property
    def updated(self) -> set[Named]:
        return self.assembly.states_written()
