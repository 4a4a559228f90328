"""Binds a list of kernels to memory, and submits them all at once."""

import itertools
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from snell.backends.webgpu.device import Device, Memory
from snell.backends.webgpu.shaders import Part, shader
from snell.errors import ResourceError, UnsupportedError
from snell.runtime.fault import Fault
from snell.schedulers.gpu.access import largest_index

ALIGNMENT = 256  # bytes, of a uniform's binding
LARGEST_INDEX = 2**31 - 2**20  # which leaves room for a tile's padding


class Job:
    """Each kernel comes with its slots. Set `memory` and `dims`, and run it."""

    def __init__(self, device: Device, launches: Sequence[Any], slots: int, dims: int) -> None:
        self.device, self.launches, self.dims = device, launches, [0] * dims
        self.memory: list[Any] = [None] * slots
        self.scratch_bytes = max((part.scratch_bytes for part, _ in launches), default=0)
        numbers = np.outer(range(len(launches)), np.arange(ALIGNMENT // 4) == 0).astype(np.uint32)
        self.numbers, self.faults = device.holding(numbers), device.allocate(32)
        self.sizes, self.bound = device.allocate(ALIGNMENT), dict[int, _Launch]()

    def prepare(self, scratch: Memory) -> None:
        for n, (part, slots) in enumerate(self.launches):
            memories = [self.memory[slot] for slot in slots] + [scratch] * bool(part.scratch_bytes)
            blocks = _blocks(part, tuple(self.dims))
            if n not in self.bound or self.bound[n].memories != memories:
                self.bound[n] = _Launch(self, n, part, memories)
            self.bound[n].blocks = blocks

    def run(self, scratch: Memory) -> None:
        """Only starts it."""
        self.begin(scratch)
        self.submit(range(len(self.launches)))

    def begin(self, scratch: Memory) -> None:
        self.prepare(scratch)
        self.device.upload(np.minimum(self.dims, LARGEST_INDEX).astype(np.int32), self.sizes)
        self.device.upload(np.zeros(self.faults.nbytes, np.uint8), self.faults)

    def submit(self, numbers: Iterable[int]) -> None:
        """Starts these launches. A pass ends only where something has to be copied."""
        chosen = (self.bound[n] for n in numbers)
        with self.device.commands() as encoder:
            for apart, launches in itertools.groupby(chosen, lambda x: x.guests and x):
                for guest, at, _ in apart.guests if apart else ():
                    encoder.copy_buffer_to_buffer(guest, 0, apart.host, at, guest.size)
                work = self.device.begin_pass(encoder)
                for launch in launches:
                    work.set_pipeline(launch.pipeline)
                    work.set_bind_group(0, launch.group)
                    work.dispatch_workgroups(launch.blocks)
                work.end()
                for guest, at, _ in (x for x in apart.guests if x[2]) if apart else ():
                    encoder.copy_buffer_to_buffer(apart.host, at, guest, 0, guest.size)

    def fault(self) -> Fault | None:
        """Waits for the run, and says which check failed in it."""
        words = self.device.download(self.faults, 20).view(np.int32)
        kind, launch, low, high, size = words.tolist()
        return Fault(kind, launch, high << 32 | low % 2**32, size) if kind else None


class _Launch:
    """A buffer that is larger than a binding takes several. If bindings run out, the smallest
    buffers are guests in one, which they are copied to, and if they are written, back from."""

    def __init__(self, job: Job, number: int, part: Part, memories: list[Memory]) -> None:
        device, self.memories, self.blocks = job.device, memories, 0
        named = dict(zip(part.names, memories, strict=True))
        own = {x: [name for name in named if named[name] is x] for x in memories}
        alone, starts, end = sorted(own, key=lambda x: -x.nbytes), dict[str, int](), 0
        self.guests: list[tuple[Any, int, bool]] = []
        while sum(len(x.pieces) for x in alone) + bool(starts) >= device.bindings:
            starts |= dict.fromkeys(own[memory := alone.pop()], end // 4)
            self.guests.append((memory.pieces[0], end, part.writes(own[memory])))
            if (end := end + sum(x.size for x in memory.pieces)) > device.piece:
                limit = f"{device.bindings} bindings of {device.piece:,} bytes"
                raise ResourceError(f"a kernel's buffers don't fit in {device.name}'s {limit}")
        groups = [(dict.fromkeys(own[x], 0), len(x.pieces)) for x in alone]
        if starts:
            groups, alone = [*groups, (starts, 1)], [*alone, device.allocate(end)]
            self.host = alone[-1].pieces[0]
        pipelines = device.pipelines.setdefault(part, {})
        if (key := str(groups)) not in pipelines:
            code, kinds = shader(part, groups, device.piece // 4, device.target)
            pipelines[key] = device.pipeline(code, kinds)
        layout, self.pipeline = pipelines[key]
        ordered = job.sizes, job.numbers, job.faults, *alone
        held = [{"buffer": x} for memory in ordered for x in memory.pieces]
        held[1] |= {"offset": number * ALIGNMENT, "size": 16}
        entries = [{"binding": n, "resource": x} for n, x in enumerate(held)]
        self.group = device.own.create_bind_group(layout=layout, entries=entries)


@lru_cache(maxsize=4096)
def _blocks(part: Part, dims: tuple[int, ...]) -> int:
    """That have a task at these sizes."""
    sizes = {dim: dims[int(dim.name[1:])] for dim in part.kernel.dims}
    if (largest := largest_index(part.kernel, sizes)) > LARGEST_INDEX:
        raise UnsupportedError(f"an index reaches {largest:,}, and webgpu's have 32 bits")
    return min(part.blocks, part.tasks.evaluate(sizes))
