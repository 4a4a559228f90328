"""The `cpu` device: loads weights into their layouts, and runs compiled kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple, Self

import numpy as np

from snell.backends.cpu.calls import BoundCall, Runtime
from snell.backends.cpu.pace import Pace
from snell.backends.cpu.pool import Binary, Pool, Team
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.link.executable import Entry, Executable, Named
from snell.ir.dtypes import Array
from snell.ir.graph import Data, Op
from snell.ir.symbolic import Shape
from snell.runtime import calls, cancellation, forks, layouts, memory
from snell.runtime.arrays import is_zero
from snell.runtime.engine import CompiledEngine
from snell.store import weight_cache
from snell.store.cache import Cache
from snell.store.weight_cache import Origin

MOST_READY = 1024
SPARE_ROOM = 2  # an arena that grows takes one part in so many more than it needs
# Operations in a call that borrows a team. It then has to wait for every member to turn up.
WORTH_A_TEAM = 1 << 22


class CpuEngine(CompiledEngine):
    swaps = True

    def __init__(
        self, executable: Executable, code: Mapping[Kernel, Binary], pool: Binary, threads: int
    ) -> None:
        self.executable, self.buffers, self.code = executable, executable.buffers, code
        self.pool, self.runtime, self.threads = pool, Runtime(pool), threads
        self.team: Team | None = None  # to borrow, if it has as many threads
        self.stored: dict[Named, Array] = {}
        self.blank: set[Named] = set()  # states that are known to be all zeros
        self._forget_calls()
        forks.in_child(self, CpuEngine._after_fork)

    def load_weights(
        self, weights: Mapping[str, Data], origin: Origin | None, cache: Cache, compiler: str
    ) -> None:
        own = {key.name: x for key, x in self.buffers.items() if key.kind is Op.WEIGHT}
        fill = functools.partial(self._pack, weights)
        found = weight_cache.load(own, fill, origin, cache, compiler)
        self.stored = {Named(Op.WEIGHT, name): data for name, data in found.items()}

    def _forget_calls(self) -> None:
        self.calls: dict[int, BoundCall] = {}
        self.ready: dict[tuple[int, tuple[int, ...]], _Ready] = {}
        self.arena = self.scratch = np.empty(0, np.uint8)
        self.scratch_address = 0

    def _after_fork(self) -> None:
        self._forget_calls()  # another thread may have been changing them
        self.team = None  # OpenMP would wait for threads that the child doesn't have

    def _pack(self, weights: Mapping[str, Data], into: Mapping[str, Array]) -> None:
        def keep(name: str, array: Array) -> None:
            layouts.pack(self.buffers[Named(Op.WEIGHT, name)].layout, array, into[name])

        for step, inputs in calls.preparations(self.executable, weights):
            results = self._run(step.entry, inputs, ())
            inputs.clear()
            for output, name in step.outputs.items():
                keep(name, results.pop(output))
        self._forget_calls()
        for name in calls.plain_weights(self.executable, weights):
            keep(name, np.asarray(weights[name]))
        if self.executable.setup:
            self.stored = {Named(Op.WEIGHT, name): data for name, data in into.items()}
            self._run(self.executable.setup, {}, ())
            self._forget_calls()

    def run(self, entry: str, inputs: Mapping[str, Array], dims: Sequence[int]) -> dict[str, Array]:
        self.blank.clear()
        return self._run(self.executable.entries[entry], inputs, tuple(dims))

    def _run(
        self, entry: Entry, inputs: Mapping[str, Array], dims: tuple[int, ...]
    ) -> dict[str, Array]:
        ready = self.ready.get((id(entry), dims)) or self._prepare(entry, dims)
        call, outputs = ready.call, {}
        if call.placed != dims:
            self._place(call, dims)
        for name, slot in call.inputs:
            call.memory[slot] = memory.address(inputs[name])
        for name, place, shape, dtype, nbytes in ready.outputs:
            outputs[name], address = memory.new_array(shape, dtype, nbytes)
            if place is not None:
                call.memory[place] = address
        team = self.team if ready.operations >= WORTH_A_TEAM else None
        pool = Pool.shared(self.pool, self.threads, team)
        if ready.is_brief:
            fault = pool.run(call, self.scratch_address, cancellation.check)
        else:
            fault = call.pace.run(pool, call, self.scratch_address, ready.operations, ready.updated)
        if fault:
            launches = call.assembly.calls
            raise calls.explained(fault, launches, dict(zip(entry.dims, dims, strict=True)))
        return outputs

    def _place(self, call: BoundCall, dims: tuple[int, ...]) -> None:
        call.placed = None
        if (nbytes := call.size(dims)) > len(self.arena):
            for other in self.calls.values():
                other.placed = None
            self.arena = memory.reserve(nbytes + nbytes // SPARE_ROOM, dense=True)
        call.place(memory.address(self.arena))
        if call.scratch_bytes * self.threads > len(self.scratch):
            self.scratch = memory.reserve(call.scratch_bytes * self.threads)
            self.scratch_address = memory.address(self.scratch)
        call.placed = dims

    def _prepare(self, entry: Entry, dims: tuple[int, ...]) -> _Ready:
        assembly = self.runtime.assembly(entry, dims)
        if (call := self.calls.get(id(assembly))) is None:
            call = BoundCall(self.runtime, entry, assembly, self.code, self.stored)
            self.calls[id(assembly)] = call
        if len(self.ready) == MOST_READY:
            self.ready.clear()
        self._place(call, dims)
        sizes, outputs = dict(zip(entry.dims, dims, strict=True)), []
        shapes: dict[Shape, tuple[int, ...]] = {}  # few of them differ
        for name, (symbolic, dtype) in entry.outputs.items():
            if (shape := shapes.get(symbolic)) is None:
                shape = shapes[symbolic] = tuple(size.evaluate(sizes) for size in symbolic)
            nbytes = math.prod(shape) * dtype.itemsize
            outputs.append((name, call.outputs.get(name), shape, dtype.numpy, nbytes))
        is_brief = Pace.is_brief(call.operations)
        updated = [] if is_brief else [self.stored[x] for x in call.updated]
        ready = _Ready(call, outputs, call.operations, is_brief, updated)
        return self.ready.setdefault((id(entry), dims), ready)

    def read(self, state: str) -> Array:
        return self._unpacked(Named(Op.STATE, state))

    def weight(self, name: str) -> Array:
        return self._unpacked(Named(Op.WEIGHT, name))

    def _unpacked(self, key: Named) -> Array:
        buffer = self.buffers[key]
        return layouts.unpack(
            buffer.layout, self.stored[key], [size.lo for size in buffer.shape], buffer.dtype
        )

    def write(self, state: str, value: Array) -> None:
        buffer = self.buffers[key := Named(Op.STATE, state)]
        data = memory.reserve(buffer.nbytes.hi)
        if is_zero(value):
            self.blank.add(key)
        else:
            self.blank.discard(key)
            layouts.pack(buffer.layout, value, data)
        self.stored[key] = data
        self.calls.clear()
        self.ready.clear()

    def clone(self) -> Self:
        twin = copy(self)
        twin.stored = {
            key: self._copy(key) if key.kind is Op.STATE else x for key, x in self.stored.items()
        }
        twin.blank = set(self.blank)
        twin._forget_calls()
        return forks.in_child(twin, CpuEngine._after_fork)

    def _copy(self, key: Named) -> Array:
        data = self.stored[key]
        return memory.reserve(len(data)) if key in self.blank else memory.sparse_copy(data)


class _Ready(NamedTuple):
    """All that is the same for each call of an entry at some dims."""

    call: BoundCall
    outputs: list[tuple[str, int | None, tuple[int, ...], np.dtype[Any], int]]  # last, the bytes
    operations: float
    is_brief: bool
    updated: list[Array]  # the states that have to be put back if it is cancelled
