"""Lets a result overwrite an argument that nothing needs any more.

That is how a state is updated in place, and how a copy costs nothing. A state whose old value is
still needed when its new one is made gets a copy at the end instead.
"""

from collections.abc import Sequence
from dataclasses import replace

from snell.compiler.graph.regions import Partition
from snell.compiler.kernel import terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer
from snell.compiler.link.launches import Launch, Value
from snell.compiler.roles import Role
from snell.ir import dtypes
from snell.ir.graph import SOURCES, Node


def in_place(parts: Partition, launches: Sequence[Launch]) -> list[Launch]:
    """The launches that are still needed, with each value as the one whose memory it takes."""
    aliases = _Aliases(parts, launches)
    for number, launch in enumerate(launches):
        aliases.overwrite_an_argument(number, launch)
    aliases.protect_states()
    copies = aliases.land_updates()
    needed = []
    for launch in launches:
        homes = tuple(map(aliases.home, launch.values))
        copies_onto_itself = launch.kernel.is_copy and len(set(homes)) == 1
        if not copies_onto_itself:
            needed.append(replace(launch, values=homes))
    return needed + [replace(x, values=tuple(map(aliases.home, x.values))) for x in copies]


class _Aliases:
    def __init__(self, parts: Partition, launches: Sequence[Launch]) -> None:
        self.parts, self.launches = parts, launches
        self.results = set[Value](parts.function.results)
        self.overwrites: dict[Value, Value] = {}
        self.first_write: dict[Value, int] = {}
        self.last_use: dict[Value, int] = {}
        for number, launch in enumerate(launches):
            for value in launch.writes:
                self.first_write.setdefault(value, number)
            self.last_use |= dict.fromkeys(launch.values, number)

    def home(self, value: Value) -> Value:
        while value in self.overwrites:
            value = self.overwrites[value]
        return value

    def overwrite_an_argument(self, number: int, launch: Launch) -> None:
        """Only a new version of a state does so, or a copy that isn't a result."""
        new = launch.values[0]
        state = self.parts.states.get(new) if isinstance(new, Node) else None
        is_spare_copy = launch.kernel.is_copy and new not in self.results
        if self.first_write[new] != number or not (state or is_spare_copy):
            return
        arguments = launch.values_of(launch.kernel.overwritable)
        dead = [x for x in arguments if self.last_use[x] == number and x not in self.results]
        computed = [x for x in dead if not (isinstance(x, Node) and x.op in SOURCES)]
        if state in dead:
            self.overwrites[new] = state
        elif computed:
            self.overwrites[new] = computed[-1]

    def protect_states(self) -> None:
        """A state is only overwritten on the way to its update."""
        updates = self.parts.function.updates
        for new, old in list(self.overwrites.items()):
            if not isinstance(old, Node) or self.parts.states.get(old) is not old:
                continue
            if self.home(updates.get(old)) is not old:
                del self.overwrites[new]

    def land_updates(self) -> list[Launch]:
        """Have each update computed in its state, or else give the copy that takes it there."""
        copies = []
        for state, update in self.parts.function.updates.items():
            earliest = self.home(update)
            if update not in self.first_write or earliest is state:
                continue
            if self.last_use.get(state, -1) < self.first_write[earliest]:
                self.overwrites[earliest] = state
            else:
                writer = self.launches[self.first_write[update]]
                buffer = writer.kernel.buffers[writer.values.index(update)]
                copies.append(Launch(_byte_copy(buffer), (state, update), None))
        return copies


def _byte_copy(like: Buffer) -> Kernel:
    axis = terms.Axis("i", like.nbytes)
    target, source = (Buffer.plain(name, [like.nbytes], dtypes.u8, Role.STATE) for name in "yx")
    return Kernel((axis,), (terms.store(target, [axis.expr], terms.load(source, [axis.expr])),))
