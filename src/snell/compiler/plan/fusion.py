"""Decides which definitions are stored, and which are computed inside their readers.

This is all of fusion. A definition that moves into a reader becomes part of its term, and
`stages` then makes a tile of whatever would be computed twice. Definitions are taken from last to
first, so each one's readers are already whole kernels, and the estimate decides.
"""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

from snell.compiler.algebra.forms import Form
from snell.compiler.graph.regions import DWARFS, HUGE
from snell.compiler.kernel import online, terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import RESIDENT, Role, decodes
from snell.compiler.kernel.terms import Load, Reduce
from snell.compiler.plan.split_k import divide
from snell.errors import CompilerError
from snell.schedulers.cpu.repack import long_strides, repack
from snell.schedulers.hardware import Hardware
from snell.schedulers.workload import SHARED_CACHE, typical_size, workload

LARGEST_KERNEL = 500  # terms
DEEPEST_KERNEL = 7  # reductions that each need the one before. More are slow to compile
# The forms that may be taken untimed. The estimate misses the cache that one pass saves.
TRUSTED = {"as written": 1, "less work": 1, "one pass": 0.75}
HUGE_COST = 16  # cycles for each byte of a value that dwarfs the region's own
WORTH_DIVIDING = 100_000  # cycles
LEAST_OPERAND = 32 << 10  # bytes
NEAR = 1.3  # a choice that the estimate rejects by less than this is a rival, worth timing
LOOKAHEAD = 8  # producers to take in, when a first step is uphill,
CLEAR_WIN = 0.6  # and what that must come to: the kernels that it replaces aren't fused yet


class Action(StrEnum):
    STORE = "store"
    INLINE = "inline"  # into every reader
    MERGE = "merge"  # into its first reader, which also stores it for the others


@dataclass(frozen=True)
class Plan:
    kernels: tuple[Kernel, ...]
    choices: Mapping[str, str]  # the option taken where the estimate could hardly tell
    space: Mapping[str, Sequence[str]]  # and its rivals, the best first

    def __str__(self) -> str:
        return "\n".join(map(str, self.kernels))

    def verify(self) -> None:
        """Raise unless each kernel is well formed, and reads only what has been written."""
        pending = {buffer for kernel in self.kernels for buffer in kernel.writes}
        for kernel in self.kernels:
            kernel.verify()
            pending.difference_update(kernel.writes)
            if any(x in pending for x in kernel.reads):
                raise CompilerError(f"a kernel reads a value before it is written:\n{kernel}")


def plan(forms: Mapping[str, Form], hardware: Hardware, wishes: Mapping[str, str] = {}) -> Plan:
    """The best plan by the estimate, among those that grant the wishes where they can."""
    planners = {name: _Planner(form, hardware, wishes) for name, form in forms.items()}
    ranked = [wishes["form"]] if wishes.get("form") in forms else [x for x in forms if x in TRUSTED]
    if len(ranked) > 1:
        ranked.sort(key=lambda x: planners[x].total * TRUSTED[x])
    planner = planners[ranked[0]]
    kernels = tuple(planner.kernels)
    planner.decide("form", list(dict.fromkeys([*ranked, *forms])))
    names = sorted(planner.choices, key=lambda name: name != "form")
    return Plan(kernels, {name: planner.choices[name] for name in names}, planner.space)


class _Planner:
    def __init__(self, form: Form, hardware: Hardware, wishes: Mapping[str, str]) -> None:
        self.form, self.hardware, self.wishes = form, hardware, dict(wishes)
        self.choices: dict[str, str] = {}
        self.space: dict[str, Sequence[str]] = {}
        fixed = (b.nbytes.hi for x in form for b in x.buffers if b.role is not Role.TEMPORARY)
        self.huge = max(HUGE, DWARFS * max(fixed, default=0))

    def decide(self, name: str, likely: Sequence[str], legal: Container[str] = ()) -> str:
        wish = self.wishes.get(name, "")
        choice = wish if wish in likely or wish in legal else likely[0]
        if len(options := list(dict.fromkeys([*likely, choice]))) > 1:
            self.choices[name], self.space[name] = str(choice), list(map(str, options))
        return choice

    @cached_property
    def fused(self) -> list[Kernel]:
        kernels = list(self.form)
        for position in reversed(range(len(kernels))):
            if len(options := dict(self.options(kernels, position))) > 1:
                likely = self.choose(kernels, position, options)
                name = kernels[position].writes[0].name
                kernels = options[Action(self.decide(name, likely, options))]
        return kernels

    @cached_property
    def kernels(self) -> list[Kernel]:
        return [x for whole in self.fused for y in self.divided(whole) for x in self.repacked(y)]

    def repacked(self, kernel: Kernel) -> list[Kernel]:
        if not (walks := list(long_strides(workload(kernel, self.hardware)))):
            return [kernel]
        likely = ["in place", "copied"][:: -1 if any(x.collides for x in walks) else 1]
        choice = self.decide(f"operands of {kernel.writes[0].name}", likely)
        return repack(kernel, walks) if choice == "copied" else [kernel]

    def divided(self, kernel: Kernel) -> list[Kernel]:
        """A kernel with too few elements to keep the threads busy shares out a reduction."""
        work = workload(kernel, self.hardware)
        is_slight = work.serial < WORTH_DIVIDING and not self.hardware.scheduler
        likely = ["1"] if is_slight else list(map(str, work.parts))
        parts = int(self.decide(f"parts of {kernel.writes[0].name}", likely))
        return divide(kernel, parts) or [kernel]

    def cost(self, kernels: list[Kernel], besides: list[Kernel]) -> float:
        changed = set(kernels).difference(besides)
        if any(len(x.terms) > LARGEST_KERNEL or x.depth > DEEPEST_KERNEL for x in changed):
            return math.inf
        stored = (b for kernel in changed for b in kernel.writes if b.nbytes.hi > self.huge)
        cycles = math.fsum(workload(kernel, self.hardware).cycles for kernel in changed)
        return cycles + sum(typical_size(b.nbytes) * HUGE_COST for b in stored)

    @property
    def total(self) -> float:
        """Dividing never counts as a loss: the estimate misses that a mask may hide most parts."""
        both, wave = (self.kernels, self.fused), self.hardware.wave_cycles
        return min(self.cost(x, []) + wave * _waves(x) for x in both)

    def ratio(self, before: list[Kernel], after: list[Kernel]) -> float:
        wave = self.hardware.wave_cycles
        wait = wave and wave * (_waves(after) - _waves(before))
        new = self.cost(after, before) + max(wait, 0)
        return new / (self.cost(before, after) + max(-wait, 0)) if new < math.inf else new

    def choose(
        self, kernels: list[Kernel], position: int, options: dict[Action, list[Kernel]]
    ) -> list[Action]:
        ratios = {a: self.ratio(kernels, k) if a != Action.STORE else 1 for a, k in options.items()}
        if Action.INLINE in ratios and self.is_operand(kernels[position], kernels[position + 1 :]):
            ratios[Action.INLINE] = max(ratios[Action.INLINE], 1.1)
        if ratios.get(Action.INLINE, math.inf) < math.inf and decodes(kernels[position].reads):
            ratios[Action.INLINE] = min(ratios[Action.INLINE], 0.9)  # weights stay small
        best = min(reversed(ratios), key=ratios.__getitem__)
        if best is Action.STORE and ratios.get(Action.INLINE, math.inf) < 4:
            best = Action.INLINE if self.pays_later(kernels, options, position) else best
        return [best, *(a for a in ratios if a != best and ratios[a] < ratios[best] * NEAR)]

    def is_operand(self, source: Kernel, readers: list[Kernel]) -> bool:
        """Whether it is a large activation that sums read again and again. The estimate misses
        that each task would make it anew, and that its producer could have made it for nothing."""
        buffer, size = source.writes[0], typical_size(source.writes[0].nbytes)
        own = (typical_size(x.nbytes) for x in source.reads if x.role not in RESIDENT)
        steps = (
            workload(kernel, self.hardware).volume(x.free.union(x.axes))
            for kernel in readers
            for x in kernel.terms
            if isinstance(x, Reduce) and not online.is_lane(x)
            if any(read.buffer == buffer for read in terms.loads([x]))
        )
        fits = LEAST_OPERAND <= size <= min(3 * max(own, default=0), self.huge)
        often = 16 * size / buffer.dtype.itemsize
        return fits and not _reduces(source) and max(steps, default=0) >= often

    def pays_later(
        self, before: list[Kernel], options: dict[Action, list[Kernel]], position: int
    ) -> bool:
        """Whether inlining wins once the values that only this reader needs are inlined too,
        and not merely because those would gain from being fused with each other."""
        kernels, apart, taken = options[Action.INLINE], before, dict[str, str]()
        for earlier in reversed(range(position)):
            grown = set(kernels).difference(before)
            buffer = kernels[earlier].writes[0]
            if len(grown) > 1 or len(taken) == LOOKAHEAD or self.ratio(before, kernels) > 4:
                break
            readers = {kernel for kernel in kernels if buffer in kernel.reads}
            fused = readers == grown and dict(self.options(kernels, earlier)).get(Action.INLINE)
            weights = (x.nbytes.hi for x in kernels[earlier].reads if x.role is Role.WEIGHT)
            if fused and sum(weights) <= SHARED_CACHE:  # else each few rows would read them anew
                kernels, taken[buffer.name] = fused, Action.INLINE
                apart = dict(self.options(apart, earlier)).get(Action.INLINE, apart)
                if self.ratio(before, kernels) < CLEAR_WIN and self.ratio(apart, kernels) < 2:
                    self.wishes = taken | self.wishes
                    return True
        return False

    def options(
        self, kernels: list[Kernel], position: int
    ) -> Iterator[tuple[Action, list[Kernel]]]:
        yield Action.STORE, kernels
        source, rest = kernels[position], kernels[position + 1 :]
        buffer = source.writes[0]
        users = [kernel for kernel in rest if buffer in kernel.reads]
        if not source.is_definition or sum(buffer in kernel.writes for kernel in kernels) > 1:
            return
        if _reduces(source):
            # A reduction would get no register tile in a kernel that must keep its order, nor at
            # an index that divides. Only a huge one is worth that.
            reads = (x for user in users for x in terms.loads(user.stores) if x.buffer == buffer)
            divides = any(at.compounds for x in reads for at in x.index)
            if (divides or any(user.ordered for user in users)) and buffer.nbytes.hi <= self.huge:
                return
        if buffer.role is Role.TEMPORARY:
            fused = [kernel.inlining(source) if kernel in users else kernel for kernel in rest]
            yield Action.INLINE, kernels[:position] + fused
        shared = len(users) > 1 or (users and buffer.role is Role.SHARED)
        if shared and buffer.role is not Role.STATE and (merged := _merge(source, users[0])):
            yield Action.MERGE, kernels[:position] + [merged if k is users[0] else k for k in rest]


def _reduces(kernel: Kernel) -> bool:
    return any(isinstance(x, Reduce) for x in kernel.terms)


def _waves(kernels: Sequence[Kernel]) -> int:
    """The longest chain of kernels that each wait for the one before."""
    ready: dict[object, int] = {}
    for kernel in kernels:
        ready |= dict.fromkeys(kernel.writes, max(ready.get(x, 0) for x in kernel.buffers) + 1)
    return max(ready.values(), default=0)


def _merge(source: Kernel, reader: Kernel) -> Kernel | None:
    """The reader, also storing the source, if its own axes visit each of the source's elements."""
    buffer = source.writes[0]
    if not reader.is_definition or any(axis.extent.lo < 1 for axis in reader.axes):
        return None
    for read in reader.terms:
        if isinstance(read, Load) and read.buffer == buffer and len(read.free) == len(source.axes):
            own = [x.atom for x, size in zip(read.index, buffer.shape, strict=True) if size != 1]
            matched = [x.extent for atom in own for x in reader.axes if atom == x]
            if matched == [axis.extent for axis in source.axes]:
                fused = reader.inlining(source)
                extra = terms.store(buffer, read.index, source.value_at(read))
                return replace(fused, stores=(*fused.stores, extra))
    return None
