"""What the compiler hands to the runtime. It holds no graph and no weights, so it can be cached."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from snell.compiler.decisions import Choices
from snell.compiler.estimates import typical_size
from snell.compiler.graph.pieces import Loop, trips
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer
from snell.compiler.link.arena import Transient, allocate
from snell.errors import CompilerError
from snell.ir.dtypes import DType
from snell.ir.graph import Op
from snell.ir.symbolic import Expr, Shape, Var


@dataclass(frozen=True)
class Named:
    """Memory that outlives a call."""

    kind: Op | None  # None for an output
    name: str

    def __str__(self) -> str:
        return f"{self.kind.name.lower() if self.kind else 'output'} {self.name!r}"


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    slots: tuple[int, ...]  # for each of its buffers
    suspects: tuple[tuple[str, Shape], ...]  # if it fails: user's lines, and the sizes they index
    region: int | None  # its place in the partition; None for a copy into a state
    nodes: frozenset[int]  # of that region, whose work it does
    rules: frozenset[str]  # of the algebra, that made it
    can_swap: bool  # a copy into a carry. Its slots may trade their memory after the trip instead


@dataclass(frozen=True)
class Assembly:
    """A function for one bucket of its dims. The calls in a wave don't depend on each other."""

    dims: tuple[Var, ...]  # the function's, each narrowed to the bucket
    waves: tuple[tuple[Call, ...], ...]
    slots: tuple[Named | Transient, ...]
    loops: tuple[Loop, ...] = ()

    def __str__(self) -> str:
        lines = []
        for number, wave in enumerate(self.waves):
            calls = " ".join(f"{call.kernel.key[:8]}{call.slots}" for call in wave)
            lines.append(f"wave {number}: {calls}")
        lines += map(str, self.loops)
        lines += [f"slot {number}: {slot}" for number, slot in enumerate(self.slots)]
        return "\n".join(lines)

    @property
    def calls(self) -> list[Call]:
        return [call for wave in self.waves for call in wave]

    def runs(self, size: Callable[[Expr], int] = typical_size) -> Counter[Kernel]:
        """About how often a call runs each kernel. `size` gives the value of a loop's count."""
        found = Counter[Kernel]()
        for number, wave in enumerate(self.waves):
            for call in wave:
                found[call.kernel] += trips(self.loops, number, size)
        return found

    def states_written(self, waves: int | None = None) -> set[Named]:
        """In so many of its first waves, or in all."""
        calls = (call for wave in self.waves[:waves] for call in wave)
        # What a kernel writes comes first among its buffers.
        slots = (self.slots[n] for x in calls for n in x.slots[: len(set(x.kernel.writes))])
        return {slot for slot in slots if isinstance(slot, Named) and slot.kind is Op.STATE}

    @property
    def slots_read(self) -> set[int]:
        return {x.slots[x.kernel.buffers.index(y)] for x in self.calls for y in x.kernel.reads}

    @property
    def transients(self) -> dict[int, Transient]:
        return {n: slot for n, slot in enumerate(self.slots) if isinstance(slot, Transient)}

    def arena(self, largest: Sequence[int]) -> tuple[dict[int, int], int]:
        """Each transient slot's offset, and the bytes in all, for dims up to `largest`."""
        return allocate(self.transients, dict(zip(self.dims, largest, strict=True)))

    def verify(self) -> None:
        """Raise if a wave's calls race, or if two values that are live together overlap."""
        dims = {dim: dim.hi for dim in self.dims}
        offsets, _ = allocate(self.transients, dims)
        for number, wave in enumerate(self.waves):
            users = Counter(slot for call in wave for slot in set(call.slots))
            written = [slot for call in wave for slot in call.slots[: len(call.kernel.writes)]]
            races = any(users[slot] > 1 for slot in written)
            live = {n: x for n, x in self.transients.items() if x.first <= number <= x.last}
            spans = [(offsets[n], offsets[n] + x.nbytes.evaluate(dims)) for n, x in live.items()]
            overlaps = any(
                end > start for (_, end), (start, _) in itertools.pairwise(sorted(spans))
            )
            if races or overlaps:
                raise CompilerError(f"wave {number} of this assembly is unsafe:\n{self}")


@dataclass(frozen=True)
class Entry:
    dims: tuple[Var, ...]
    outputs: Mapping[str, tuple[Shape, DType]]
    assemblies: tuple[Assembly, ...]  # one for each bucket


@dataclass(frozen=True)
class Preparation:
    """An entry that runs once, at load time, to make weights from other weights."""

    entry: Entry
    inputs: Mapping[str, str]  # the weight that each input is
    outputs: Mapping[str, str]  # and that each output becomes


@dataclass(frozen=True)
class Executable:
    entries: Mapping[str, Entry]
    preparations: tuple[Preparation, ...]
    setup: Entry | None  # it runs once the other weights are in place, and writes those it makes
    buffers: Mapping[Named, Buffer]  # the weights and state, with their layouts
    plans: Mapping[str, Choices]  # the recorded choices that each region was planned with
    substitutes: Mapping[str, Choices]  # those that were taken, where the recorded ones didn't fit
    tunable: tuple[Kernel, ...]  # the kernels that are worth a search
    rivals: Choices  # the label that was taken for each decision among rival graphs
    seconds: float = field(default=0, compare=False)  # that it took to make

    @property
    def all_entries(self) -> list[Entry]:
        """With those that run at load time, each once."""
        entries = *self.entries.values(), *(x.entry for x in self.preparations), self.setup
        return list({id(entry): entry for entry in entries if entry}.values())

    @property
    def kernels(self) -> list[Kernel]:
        calls = [call for entry in self.all_entries for x in entry.assemblies for call in x.calls]
        return list(dict.fromkeys(call.kernel for call in calls))
