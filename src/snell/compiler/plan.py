"""Decides which definitions are stored, and which are computed inside their readers.

This is all of fusion. A definition that moves into a reader becomes part of its term, and
`stages` then makes a tile of whatever would be computed twice. Definitions are taken from last to
first, so each one's readers are already whole kernels, and the estimate decides.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from snell.compiler import terms
from snell.compiler.estimate import Workload
from snell.compiler.hardware import Hardware
from snell.compiler.kernel import Kernel, as_stores
from snell.compiler.layout import Role
from snell.compiler.terms import Axis, Load, Reduce, Term
from snell.errors import CompilerError

LARGEST_KERNEL = 400  # terms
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
    actions: tuple[tuple[str, Action], ...]  # by buffer
    rivals: tuple[tuple[str, Action], ...] = ()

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


def plan(
    definitions: Sequence[Kernel], hardware: Hardware, forced: Mapping[str, str] | None = None
) -> Plan:
    """The best plan by the estimate, among those that take the `forced` actions where they can."""
    planner = _Planner(hardware, dict(forced or {}))
    kernels, actions, rivals = list(definitions), [], []
    for position in reversed(range(len(definitions))):
        name = kernels[position].writes[0].name
        options = dict(_options(kernels, position))
        choice = planner.forced.get(name)
        if choice not in options and len(options) > 1:
            choice, near = planner.choose(kernels, position, options)
            rivals += [(name, action) for action in near]
        action = Action(choice) if choice in options else Action.STORE
        kernels = options[action]
        actions.append((name, action))
    return Plan(tuple(kernels), tuple(actions), tuple(rivals))


class _Planner:
    def __init__(self, hardware: Hardware, forced: dict[str, str]) -> None:
        self.hardware, self.forced = hardware, forced
        self.known: dict[Kernel, float] = {}

    def cost(self, kernels: list[Kernel], besides: list[Kernel]) -> float:
        changed = set(kernels).difference(besides)
        for kernel in changed - self.known.keys():
            too_large = len(kernel.terms) > LARGEST_KERNEL
            self.known[kernel] = math.inf if too_large else Workload(kernel, self.hardware).cycles
        return math.fsum(self.known[kernel] for kernel in changed)

    def ratio(self, before: list[Kernel], after: list[Kernel]) -> float:
        new = self.cost(after, before)
        return new / self.cost(before, after) if new < math.inf else new

    def choose(
        self, kernels: list[Kernel], position: int, options: dict[Action, list[Kernel]]
    ) -> tuple[Action, list[Action]]:
        ratios = {a: self.ratio(kernels, k) if a != Action.STORE else 1 for a, k in options.items()}
        best = min(reversed(ratios), key=ratios.__getitem__)
        if best is Action.STORE and ratios.get(Action.INLINE, math.inf) < 4:
            best = Action.INLINE if self.pays_later(kernels, options, position) else best
        return best, [a for a in ratios if a != best and ratios[a] < ratios[best] * NEAR]

    def pays_later(
        self, before: list[Kernel], options: dict[Action, list[Kernel]], position: int
    ) -> bool:
        """Whether inlining wins once the values that only this reader needs are inlined too."""
        kernels, taken = options[Action.INLINE], dict[str, str]()
        for earlier in reversed(range(position)):
            grown = set(kernels).difference(before)
            buffer = kernels[earlier].writes[0]
            if len(grown) > 1 or len(taken) == LOOKAHEAD or self.ratio(before, kernels) > 4:
                break
            readers = {kernel for kernel in kernels if buffer in kernel.reads}
            if readers == grown and (fused := dict(_options(kernels, earlier)).get(Action.INLINE)):
                kernels, taken[buffer.name] = fused, Action.INLINE
                if self.ratio(before, kernels) < CLEAR_WIN:
                    self.forced = taken | self.forced
                    return True
        return False


def _options(kernels: list[Kernel], position: int) -> Iterator[tuple[Action, list[Kernel]]]:
    yield Action.STORE, kernels
    source, rest = kernels[position], kernels[position + 1 :]
    buffer = source.writes[0]
    users = [kernel for kernel in rest if buffer in kernel.reads]
    if not source.is_definition or sum(buffer in kernel.writes for kernel in kernels) > 1:
        return
    if any(isinstance(x, Reduce) for x in source.terms):
        # A reduction would get no register tile in a kernel that must keep its order, nor at an
        # index that divides.
        reads = (x for user in users for x in terms.loads(user.stores) if x.buffer == buffer)
        if any(user.ordered for user in users) or any(
            at.compounds for x in reads for at in x.index
        ):
            return
    if buffer.role is Role.TEMPORARY:
        fused = [_inline(source, kernel) if kernel in users else kernel for kernel in rest]
        yield Action.INLINE, kernels[:position] + fused
    shared = len(users) > 1 or (users and buffer.role is Role.SHARED)
    if shared and buffer.role is not Role.STATE and (merged := _merge(source, users[0])):
        yield Action.MERGE, kernels[:position] + [merged if k is users[0] else k for k in rest]


def _value_at(source: Kernel, read: Load) -> Term:
    (definition,) = source.stores
    pairs = zip(definition.index, read.index, strict=True)
    places = {own.atom: at for own, at in pairs if isinstance(own.atom, Axis)}
    return terms.substitute(definition.value, places)


def _inline(source: Kernel, reader: Kernel) -> Kernel:
    def visit(term: Term) -> Term:
        if isinstance(term, Load) and term.buffer == source.writes[0]:
            return _value_at(source, term)
        return term

    stores = as_stores(terms.transform(reader.stores, visit))
    return Kernel(reader.axes, stores, reader.nodes | source.nodes, reader.rules | source.rules)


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
                fused = _inline(source, reader)
                extra = terms.store(buffer, read.index, _value_at(source, read))
                return replace(fused, stores=(*fused.stores, extra))
    return None
