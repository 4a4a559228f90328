"""A stage is the part of a model that can run once some arrays are there, as one graph.

Most models have one. Where a size depends on data, the stage ends, and the next one takes that size
as a dim. A stage holds for all calls that pass its `accepts`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from snell.errors import ShapeError
from snell.ir.dtypes import Array, DType
from snell.ir.graph import Guard, Node, Op
from snell.ir.symbolic import Expr, Shape, Var, as_expr
from snell.onnx import values
from snell.onnx.files.model import Operation
from snell.onnx.sizes.dims import Dims, Revisions
from snell.onnx.sizes.evaluation import UNKNOWN, Evaluator, Real, is_small
from snell.onnx.translation import Translation
from snell.onnx.values import Value
from snell.tensor import closing
from snell.tensor.graph import Graph
from snell.tensor.tensor import Tensor

MOST_ATTEMPTS = 24
LARGEST_VALUE = 1 << 40  # bytes, which leaves a product's terms room within 64-bit addresses
FEW_STEPS = 16  # a size up to this has kernels of its own
LEAST_MAXIMUM = 1 << 16  # of a dim that nothing bounds


@dataclass(frozen=True, eq=False)
class Held:
    """An array that is there before the stage runs: an input, or an earlier stage's result."""

    name: str
    shape: Shape
    dtype: DType
    partly: Array | None = None  # those of its elements that are known
    is_steady: bool = False  # whether its values may be taken for constants, and not for dims


class Reading(NamedTuple):
    """A size that a call takes from an array: from its shape, or from one of its elements."""

    array: str
    is_shape: bool
    place: int
    size: Expr


@dataclass
class Start:
    """What a stage begins with."""

    operations: Sequence[Operation]
    wanted: Sequence[str]  # the model's outputs
    scope: Callable[[Dims], dict[str, Value]]  # with a `Held` for each array
    examples: Mapping[Var, int] = field(default_factory=dict)  # of the dims of earlier stages
    largest: int = LARGEST_VALUE
    number: int = 1


def usual_maximum(example: int) -> int:
    maximum = LEAST_MAXIMUM
    while maximum < 4 * example:
        maximum *= 16
    return maximum


def translate(start: Start, arrays: Mapping[str, Array] | None) -> Stage:
    """Without arrays, the dims have no real examples."""
    revisions = Revisions()
    for attempt in range(1, MOST_ATTEMPTS + 1):
        before = revisions.count
        stage = Stage(start, arrays or {}, Dims(revisions, arrays is not None, start.examples))
        try:
            stage.build()
        except ShapeError:
            if revisions.count == before:
                stage.fix_suspects()
            if revisions.count == before or attempt == MOST_ATTEMPTS:
                raise
        if revisions.count == before:
            break
    return stage


class Stage:
    def __init__(self, start: Start, arrays: Mapping[str, Array], dims: Dims) -> None:
        self.start, self.dims, self.graph = start, dims, Graph()
        self.readings: list[Reading] = []
        self.constants: dict[str, Array] = {}  # the arrays that it is specialised on
        self.held: dict[Node, Held] = {}
        self.scope: dict[str, Value] = {}  # at its end
        self.guards: list[Guard] = []
        self._arrays = arrays
        self._evaluator = Evaluator(dims, self._values_of)
        self.translation = Translation(self.graph, self._evaluator, self.scope, start.largest)

    def build(self) -> None:
        inputs: dict[Held, Tensor] = {}

        def entered(x: Held | Tensor) -> Tensor:
            if isinstance(x, Held) and x not in inputs:
                inputs[x] = self._input(x)
            return inputs[x] if isinstance(x, Held) else x

        for name, value in self.start.scope(self.dims).items():
            self.scope[name] = values.mapped(entered, value)
        self.translation.run(self.start.operations, self.scope)
        asked = {name: x for name, (_, x) in self.translation.questions.items()}
        needed = dict.fromkeys([*self.start.wanted, *self._read_later()])
        self.scope = {name: self.scope[name] for name in needed if name in self.scope} | asked
        nodes = closing.ancestry(x._node for x in values.leaves(list(self.scope.values())))
        own = [guard for node in nodes for guard in node.guards]
        self.dims.adopt(own)
        self.guards = [x for x in (*self.dims.guards, *own) if x.slack.lo < 0]
        self.graph._dims = {dim.name: dim for dim in self.dims.examples}
        for guard in self.guards if self.dims.are_examples_real else ():
            if self.dims.example(guard.slack) < 0:
                self.translation.suspects = [Tensor._iota(x.expr) for x in guard.slack.leaves]
                raise ShapeError(guard.message)
        self._arrays = {}

    def _read_later(self) -> Iterator[str]:
        """An operation that waits for its second question asks the first again."""
        for operation in self.translation.waiting:
            yield from operation.reads
        for operation, _ in self.translation.questions.values():
            yield from (x for x in self.scope if x.startswith(operation.question))

    def fix_suspects(self) -> None:
        """What can't be translated for any sizes may well be for those of this call."""
        if self.dims.are_examples_real:
            for x in self.translation.suspects:
                sizes = self._evaluator.peek(x._node)
                for size in (*x._shape, *(() if sizes is None else sizes.flat)):
                    if isinstance(size, Expr):
                        self.dims.fixed(size)

    def _input(self, held: Held) -> Tensor:
        tensor = self.graph.input(held.name, held.shape, held.dtype)
        self.held[tensor._node] = held
        self.readings += [Reading(held.name, True, n, x) for n, x in enumerate(held.shape)]
        if held.partly is not None:
            self._evaluator.suppose(tensor._node, held.partly)
        return tensor

    def _values_of(self, node: Node) -> Array | None:
        held = self.held.get(node)
        if held is None or held.name not in self._arrays:
            return None
        array = self._arrays[held.name]
        for size in held.shape:
            self.dims.fixed(size)
        if held.is_steady or not held.dtype.is_integer:
            self.constants[held.name] = array.copy()
            return self.constants[held.name]
        found = np.full(array.shape, UNKNOWN, object) if held.partly is None else held.partly
        found = found.astype(object)
        for place, value in enumerate(array.ravel().tolist()):
            if found.flat[place] is UNKNOWN:
                size = self._size(f"{held.name}[{place}]", value)
                self.readings.append(Reading(held.name, False, place, size))
                found.flat[place] = size if size.leaves else size.lo
        return found

    def _size(self, name: str, example: int) -> Expr:
        """Only the bucket that it falls in is compiled."""
        if not 1 < example < LARGEST_VALUE // 64:
            return as_expr(example)
        if example <= FEW_STEPS:
            return self.dims.new(name, 2, FEW_STEPS, example)
        return self.dims.new(name, FEW_STEPS + 1, usual_maximum(example), example, example)

    def accepts(
        self, arrays: Mapping[str, Array], sizes: Mapping[Var, int]
    ) -> dict[Var, int] | None:
        """The sizes of all dims so far, or None if it wasn't made for these arrays."""
        found = dict(sizes)
        for name, constant in self.constants.items():
            if arrays[name].tobytes() != constant.tobytes():
                return None
        for name, is_shape, place, size in self.readings:
            array = arrays[name]
            value = array.shape[place] if is_shape else int(array.flat[place])
            if isinstance(dim := size.atom, Var) and dim not in found:
                if not dim.lo <= value <= dim.hi:
                    return None
                found[dim] = value
            elif size.evaluate(found) != value:
                return None
        return found if all(x.slack.evaluate(found) >= 0 for x in self.guards) else None

    def close(self) -> dict[str, Value]:
        """Names the graph's outputs. Gives the scope that is left, in which only what depends on
        no input is still a tensor, and not even that if there is no next stage."""
        is_last, made = not self.translation.waiting, dict[Node, Held]()
        asked = {x._node for _, x in self.translation.questions.values()}

        def left(x: Tensor) -> Held | Tensor:
            node = x._node
            if node in self.held:
                return self.held[node]
            if x.graph is None and not is_last and node not in asked:
                return x
            if node not in made:
                name = f"result {len(made)} of stage {self.start.number}"
                made[node] = Held(name, node.shape, node.dtype, self._partly(node))
                self.graph.output(name, x)
            return made[node]

        scope = {name: values.mapped(left, x) for name, x in self.scope.items()}
        graph = self.graph
        nodes = closing.ancestry([*graph._outputs.values(), *graph._updates.values()])
        used = {x.name for x in nodes if x.op is Op.INPUT}
        sources = graph._sources.items()
        graph._sources = {name: x for name, x in sources if name in used or x.op is not Op.INPUT}
        return scope

    def _partly(self, node: Node) -> Array | None:
        found = self._evaluator.peek(node) if is_small(node) and node.dtype.is_integer else None
        return None if found is None or any(isinstance(x, Real) for x in found.flat) else found
