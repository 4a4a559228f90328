"""Takes the kernels that make weights from other weights out of each call, to run at load time."""

from collections.abc import Iterable
from dataclasses import replace

from snell.compiler.kernel.layout import Buffer
from snell.compiler.link.executable import Assembly, Call, Entry, Named
from snell.compiler.link.launches import Launch, Value
from snell.ir.digest import digest
from snell.ir.graph import Node, Op


class Setup:
    """Of a whole program. Buckets and entry points that make the same weight share it."""

    def __init__(self) -> None:
        self.launches: dict[str, Launch] = {}  # by the name of the weight that each makes

    def take_from(self, launches: Iterable[Launch]) -> list[Launch]:
        """Gives those that are left for each call."""
        made: dict[Value, Value] = {}
        rest = []
        for launch in launches:
            launch = replace(launch, values=tuple(made.get(x, x) for x in launch.values))
            if launch.kernel.is_setup:
                made[launch.values[0]] = self._weight(launch)
            else:
                rest.append(launch)
        return rest

    def _weight(self, launch: Launch) -> Value:
        sources = [x.name for x in launch.reads if isinstance(x, Node)]
        name, (buffer,) = "made " + digest(f"{launch.kernel.key} {sources}"), launch.kernel.writes
        weight = Node(Op.WEIGHT, (), buffer.shape, buffer.dtype, (name, None))
        own = Launch(launch.kernel, (weight, *launch.reads), None)
        return self.launches.setdefault(name, own).values[0]

    @property
    def buffers(self) -> dict[Named, Buffer]:
        return {Named(Op.WEIGHT, name): x.kernel.writes[0] for name, x in self.launches.items()}

    def entry(self) -> Entry | None:
        slots: dict[Named, int] = {}
        waves = []
        for launch in self.launches.values():
            weights = (Named(Op.WEIGHT, x.name) for x in launch.values if isinstance(x, Node))
            own = tuple(slots.setdefault(x, len(slots)) for x in weights)
            kernel = launch.kernel
            waves.append((Call(kernel, own, (), None, kernel.nodes, kernel.rules, False),))
        return Entry((), {}, (Assembly((), tuple(waves), tuple(slots)),)) if waves else None
