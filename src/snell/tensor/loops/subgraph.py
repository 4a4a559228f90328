"""A function that has been traced once, and can then be applied to other tensors."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from snell.ir import dtypes
from snell.ir.graph import SOURCES, Node, Op
from snell.tensor import scopes
from snell.tensor.base import ORIGIN, Definition, _Twin
from snell.tensor.random import GOLDEN
from snell.tensor.substitution import Substitution, placeholder
from snell.tensor.surface import aliases
from snell.tensor.tensor import Tensor


@dataclass(frozen=True)
class Outcome:
    """The definition of a loop's result. One with no place stands for the checks in its body."""

    loop: Any  # a record
    place: int | None

    def __call__(self, _: Tensor) -> Definition:
        return Definition(Op.RESULT, self.loop.args, (self.loop, self.place))


def outcome(node: Node) -> Outcome | None:
    definition = node.definition if isinstance(node, _Twin) else None
    return definition if isinstance(definition, Outcome) else None


def computed_from(node: Node) -> Sequence[Node]:
    return (node.original,) if isinstance(node, _Twin) and node.original else node.args


def made_from(node: Node) -> Sequence[Node]:
    """As the user sees it, to whom a loop is one operation."""
    found = outcome(node)
    return [x._node for x in found.loop.args] if found else computed_from(node)


def made_since(
    start: int,
    roots: Iterable[Node],
    sources: Callable[[Node], Sequence[Node]],
    known: Container[Node] = (),
) -> list[Node]:
    """The nodes on the way to the roots that are newer than `start`, oldest first."""
    found, pending = set[Node](), list(roots)
    while pending:
        node = pending.pop()
        is_source = node.op in SOURCES and not isinstance(node, _Twin)
        if node.serial > start and not is_source and node not in found and node not in known:
            found.add(node)
            pending += sources(node)
    return sorted(found, key=lambda node: node.serial)


def now() -> int:
    """A serial that is higher than any so far."""
    return Tensor._tensor(0).serial


def for_each_trip(seed: Tensor) -> Tensor:
    """A seed that is another in each trip of the loops that are being traced, if there are any."""
    for scope in (x for x in scopes.OPEN.get() if x.repeats):
        if scope.trip is None:
            scope.trip = placeholder((), Tensor._tensor(0))
        seed = seed * dtypes.i64.convert(GOLDEN) + scope.trip
    return seed


class Subgraph:
    """All that `function` makes belongs to it, and whatever else it reads is one of its `captures`.

    `forms` has a shape for each parameter, and a tensor of its dtype.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Tensor]],
        forms: Iterable[tuple[Sequence[Any], Tensor]],
        graph: Any,
        repeats: bool = False,
    ) -> None:
        self.start, scope = now(), scopes.Scope(repeats)
        self.params = [placeholder(shape, Tensor(like._node, graph)) for shape, like in forms]
        with scopes.opened(*scopes.OPEN.get(), scope), aliases.fenced("a loop or a branch"):
            self.outputs = [x._copy() for x in function(*self.params)]
        self.trip: Tensor | None = scope.trip  # whoever binds the others must add this one
        self.graph: Any = graph or next((x.graph for x in self.outputs if x.graph), None)
        self.checks: list[Node] = []
        self.marks: list[int] = []  # the serials at which its phases begin
        if owner := self.graph:
            self.checks = [x for x in owner._checks if x.serial > self.start]
            self.marks = [x for x in owner._phases if x > self.start]
            owner._checks[:] = [x for x in owner._checks if x.serial <= self.start]
            owner._phases[:] = [x for x in owner._phases if x <= self.start]

    @property
    def roots(self) -> list[Node]:
        return [*(x._node for x in self.outputs), *self.checks]

    @cached_property
    def nodes(self) -> list[Node]:
        return made_since(self.start, self.roots, made_from)

    @cached_property
    def captures(self) -> list[Tensor]:
        own = {*self.nodes, *(x._node for x in self.params)}
        read = [*(arg for node in self.nodes for arg in made_from(node)), *self.roots]
        return [Tensor(x, self.graph) for x in dict.fromkeys(read) if x not in own]

    def __call__(self, *args: Tensor) -> list[Tensor]:
        """Its outputs, from a tensor for each parameter and then one for each capture."""
        replay = _Replay(zip([*self.params, *self.captures], args, strict=True), self.start)
        graph: Any = self.graph or next((x.graph for x in args if x.graph), None)
        marks = list(self.marks)
        for node in self.nodes:
            while marks and marks[0] < node.serial:
                graph.phase()
                del marks[0]
            replay(Tensor(node, self.graph))
        for check in (x for x in self.checks if not outcome(x)):  # a loop enters its own
            graph._checks.append(replay(Tensor(check, graph))._node)
        return [replay(x) for x in self.outputs]


def fresh(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The same values as new tensors. A gradient for these counts nothing that they came from."""

    def again(x: Tensor) -> Tensor:
        return x._as_if(lambda: x)

    return list(map(again, tensors))


class _Replay(Substitution):
    """Makes all that is newer than `start` again, so that it belongs to the scope that is open."""

    def __init__(self, pairs: Iterable[tuple[Tensor, Tensor]], start: int) -> None:
        super().__init__(pairs)
        self._start, self._loops = start, dict[Any, Any]()

    def unseen(self, tensors: Iterable[Tensor]) -> list[Node]:
        return made_since(self._start, (x._node for x in tensors), made_from, self._new)

    def _remade(self, old: Tensor) -> Tensor:
        node = old._node
        token = ORIGIN.set(node.origin)
        try:
            if found := outcome(node):
                if found.loop not in self._loops:
                    self._loops[found.loop] = found.loop.again(list(map(self, found.loop.args)))
                results: list[Tensor] = self._loops[found.loop].results
                return old if found.place is None else results[found.place]
            if isinstance(node, _Twin) and node.original:
                new = self(Tensor(node.original, old.graph))
                return new._defined(node.definition and (lambda _: self._definition(old)))
            return self._applied(old, [self._new.get(arg) for arg in node.args])
        finally:
            ORIGIN.reset(token)
