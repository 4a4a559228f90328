"""The records of a model. Each value has one name in the whole of it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from snell.ir import checks
from snell.ir.dtypes import Array

ABSENT = ""  # the name of an optional input or output that is left out
# Operators of snell's own, whose domain no file can name
CONSTANT, CALL, COPY, TRIP = (f"\n{x}" for x in ("constant", "call", "copy", "trip"))


@dataclass(frozen=True, eq=False)
class Stored:
    """An initialiser, or a tensor in an attribute."""

    name: str
    array: Array


@dataclass(frozen=True)
class Port:
    """What a graph declares of an input or an output."""

    name: str
    type: str  # as ONNX writes it, such as "seq(tensor(float))"
    element: int  # of a tensor, or of those in a sequence
    shape: tuple[int | str | None, ...] | None


@dataclass(frozen=True, eq=False)
class Operation:
    """A node of the file."""

    kind: str  # the operator, after its domain unless that is ONNX's own
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    captures: tuple[str, ...] = ()  # what its subgraphs read from outside
    opsets: Mapping[str, int] = field(default_factory=dict)
    name: str = ""
    file: str = ""
    number: int = 0  # among the nodes of the file's main graph, from 1
    proto: Any = None

    @property
    def reads(self) -> list[str]:
        return [x for x in (*self.inputs, *self.captures) if x]

    @property
    def key(self) -> str:
        """Tells it from every other that is run."""
        return next(filter(None, self.outputs))

    @property
    def question(self) -> str:
        """The name under which it asks for sizes. Each trip of a loop has its own."""
        return f"{self.key} {self.attributes.get('trip', '')}?"

    @property
    def domain(self) -> str:
        return self.kind.rpartition(".")[0]

    @property
    def operator(self) -> str:
        return self.kind.rpartition(".")[2]

    @property
    def opset(self) -> int:
        return self.opsets.get(self.domain, 0)

    @property
    def bodies(self) -> list[Body]:
        return [x for x in self.attributes.values() if isinstance(x, Body)]

    @property
    def title(self) -> str:
        return f"node {self.name!r:.200}" if self.name else f"node {self.number}"

    @property
    def origin(self) -> str:
        """In the form of a line of source, which a saved program keeps."""
        what = checks.one_line(f"{self.operator} {self.name.strip('/')}")[:200]
        return f"at <{checks.one_line(self.file)}>:{self.number}, in {what}".translate(_NO_SLASHES)

    def helper(self, kind: str, inputs: Sequence[str], output: str, **attributes: Any) -> Operation:
        """Another, that does a part of this one's work."""
        return replace(
            self, kind=kind, inputs=tuple(inputs), outputs=(output,), captures=()
        ).having(attributes)

    def having(self, attributes: Mapping[str, Any]) -> Operation:
        return replace(self, attributes=attributes)


_NO_SLASHES = str.maketrans("/\\", "..")


@dataclass(frozen=True, eq=False)
class Body:
    """A graph, a subgraph or a function. Each operation comes after those that it reads."""

    inputs: tuple[str, ...]
    operations: tuple[Operation, ...]
    outputs: tuple[str, ...]
    captures: tuple[str, ...] = ()  # its own names for those of its operation, in their order
    elements: tuple[int, ...] = ()  # that are declared for its outputs

    def walk(self) -> Iterator[Operation]:
        for operation in self.operations:
            yield operation
            yield from (x for body in operation.bodies for x in body.walk())

    def inlined(
        self, caller: Operation, inputs: Sequence[str], outputs: Sequence[str], prefix: str
    ) -> list[Operation]:
        """Its operations between these values. The values within get the prefix."""
        padded = [*inputs, *[ABSENT] * len(self.inputs)]
        given = dict(zip(self.inputs, padded, strict=False))
        given |= dict(zip(self.captures, caller.captures, strict=False))

        def renamed(names: Sequence[str]) -> tuple[str, ...]:
            return tuple(x and given.get(x, f"{prefix} > {x}") for x in names)

        own = [
            replace(
                x,
                inputs=renamed(x.inputs),
                outputs=renamed(x.outputs),
                captures=renamed(x.captures),
            )
            for x in self.operations
        ]
        results = zip(renamed(self.outputs), outputs, strict=False)
        return own + [caller.helper(COPY, [inner], outer) for inner, outer in results if outer]


@dataclass(frozen=True, eq=False)
class Model:
    title: str  # its path, for messages
    body: Body
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    defaults: tuple[Port, ...]  # inputs that have an initialiser
    about: Mapping[str, Any]  # its producer, and the like
