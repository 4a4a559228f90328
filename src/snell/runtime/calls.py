"""What running an executable takes on any device: its bucket, arena, weights and faults."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from snell.compiler.link.executable import Assembly, Call, Entry, Executable, Named, Preparation
from snell.errors import CheckError, DeviceError, DivisionError, OutOfRangeError, SnellError
from snell.ir import checks
from snell.ir.dtypes import Array
from snell.ir.graph import Data, Op
from snell.ir.symbolic import Var
from snell.runtime.fault import BAD_INDEX, CUT_SHORT, Fault


def assembly_for(entry: Entry, dims: Sequence[int]) -> Assembly:
    return next(
        x
        for x in entry.assemblies
        if all(d.lo <= n <= d.hi for d, n in zip(x.dims, dims, strict=True))
    )


class Arena:
    """Where an assembly's transient values lie."""

    def __init__(self, assembly: Assembly) -> None:
        self.assembly, self.nbytes, self.offsets = assembly, 0, dict[int, int]()
        self.room: list[int] | None = None  # the largest dims that the offsets allow for
        self.base = 0

    def grow(self, dims: Sequence[int]) -> int:
        """Its size. Dims are rounded up to a power of two, so that it seldom changes."""
        if self.room is None or any(n > room for n, room in zip(dims, self.room, strict=True)):
            self.room = [
                min(1 << (n - 1).bit_length(), x.hi)
                for n, x in zip(dims, self.assembly.dims, strict=True)
            ]
            (self.offsets, self.nbytes), self.base = self.assembly.arena(self.room), 0
        return self.nbytes

    def moved(self, base: int) -> dict[int, int]:
        """The address of each slot, if they have changed."""
        before, self.base = self.base, base
        return {} if before == base else {n: base + offset for n, offset in self.offsets.items()}


def arena_bytes(entry: Entry) -> int:
    """At the largest sizes."""
    return max(x.arena([dim.hi for dim in x.dims])[1] for x in entry.assemblies)


def weight_bytes(executable: Executable) -> int:
    return sum(x.nbytes.hi for key, x in executable.buffers.items() if key.kind is Op.WEIGHT)


def preparations(
    executable: Executable, weights: Mapping[str, Data]
) -> Iterator[tuple[Preparation, dict[str, Array]]]:
    """One at a time and the largest first, so that copies in flight don't raise the peak."""
    for step in sorted(executable.preparations, key=lambda x: -_size(weights, x.inputs.values())):
        inputs = {
            x: np.require(weights[name], None, ["C", "A", "E"]) for x, name in step.inputs.items()
        }
        yield step, inputs
        inputs.clear()


def plain_weights(executable: Executable, weights: Mapping[str, Data]) -> list[str]:
    """Those that are used as they are, the largest first."""
    used = (name for name in weights if Named(Op.WEIGHT, name) in executable.buffers)
    return sorted(used, key=lambda name: -_size(weights, [name]))


def _size(weights: Mapping[str, Data], names: Iterable[str]) -> int:
    return sum(math.prod(weights[name].shape) for name in names)


def explained(fault: Fault, calls: Sequence[Call], sizes: Mapping[Var, int]) -> SnellError:
    if fault.kind == CUT_SHORT:
        return DeviceError(
            "this software adapter stops a thread after 65,535 steps of its loops, and a kernel"
            " needs more: use smaller sizes, a GPU, or the device cpu"
        )
    suspects, failed = [], []
    for origin, shape in calls[fault.launch].suspects:
        required, line = checks.parted(origin)
        if required is None:
            suspects.append((line, shape))
        elif fault.kind == BAD_INDEX and fault.index == checks.failing_index(required):
            failed.append(line)
            message = required
    error: type[SnellError]
    if failed:
        error, lines = CheckError, failed
    elif fault.kind == BAD_INDEX:
        lines = [x for x, shape in suspects if fault.size in (n.evaluate(sizes) for n in shape)]
        error = OutOfRangeError
        message = f"index {fault.index} is out of range for size {fault.size}"
    else:
        lines = [line for line, shape in suspects if not shape]
        error, message = DivisionError, "integer division by zero"
    return error(message + "\n  " + "\n  or ".join(dict.fromkeys(lines)))
