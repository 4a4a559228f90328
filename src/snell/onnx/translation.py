"""Runs the table over a list of operations, as far as sizes are known.

What needs a size that depends on data is left for later, with all that follows from it.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from snell.errors import ModelError, SnellError, UnsupportedError
from snell.ir import dtypes
from snell.ir.dtypes import Array
from snell.ir.graph import Node, Op
from snell.ir.symbolic import Expr, product
from snell.onnx import elements, tables, values
from snell.onnx.elements import Narrow
from snell.onnx.files.model import ABSENT, Body, Operation
from snell.onnx.sizes.evaluation import Evaluator, is_settled
from snell.onnx.sizes.questions import RUNNING, UnsettledError
from snell.onnx.tables.registry import Inlined, Row
from snell.onnx.values import Value
from snell.tensor.base import ORIGIN
from snell.tensor.graph import Graph
from snell.tensor.tensor import Tensor, stack

Scope = MutableMapping[str, Value]


class Translation:
    """`answers` has the tensors that earlier stages computed, for questions of those names.
    `largest` is the most bytes that a value should have, at the maxima of the dims."""

    def __init__(
        self,
        graph: Graph,
        evaluator: Evaluator,
        answers: Mapping[str, Value],
        largest: int,
    ) -> None:
        self.graph, self.evaluator, self.dims = graph, evaluator, evaluator.dims
        self.answers, self.largest = answers, largest
        self.waiting: list[Operation] = []
        self.questions: dict[str, tuple[Operation, Tensor]] = {}
        self.suspects: list[Tensor] = []  # the operands of an operation that has failed
        self.notes: dict[Any, Any] = {}
        self.at_end: list[Callable[[Graph], None]] = []
        self._asking = ""
        self._asked = 0
        self._exact: dict[Node, Tensor] = {}  # for a result in f16, what it was rounded from
        self._done: dict[object, Sequence[Value]] = {}

    def run(self, operations: Iterable[Operation], scope: Scope) -> None:
        token = RUNNING.set(self)
        try:
            queue = deque(operations)
            while queue:
                operation = queue.popleft()
                try:
                    if all(name in scope for name in operation.reads):
                        queue.extendleft(reversed(self._apply(operation, scope)))
                        continue
                except UnsettledError as question:
                    self.questions[question.name] = operation, question.tensor
                self.waiting.append(operation)
            for finish in self.at_end:
                finish(self.graph)
        finally:
            RUNNING.reset(token)

    def call(self, body: Body, args: Sequence[Value], captures: Sequence[Value]) -> list[Value]:
        scope = dict(zip((*body.inputs, *body.captures), (*args, *captures), strict=True))
        outer, self._done, self._asking = (self._done, self._asking, self._asked), {}, ""
        try:
            queue = deque(body.operations)
            while queue:
                queue.extendleft(reversed(self._apply(queue.popleft(), scope, is_inner=True)))
        finally:
            self._done, self._asking, self._asked = outer
        return [scope[name] for name in body.outputs]

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        restore = self.dims.checkpoint()
        try:
            yield
        except UnsettledError:
            raise
        except Exception:
            restore()
            self.evaluator.forget_guards()
            raise

    def settled(self, x: Tensor) -> Array:
        self._asked += 1
        name = f"{self._asking}{self._asked}"
        if self._asking and name in self.answers:
            x = self.answers[name]
        found = self.evaluator.force(x._node)
        if found is None or not is_settled(found):
            raise UnsettledError(name, x)
        return found

    def _apply(self, operation: Operation, scope: Scope, is_inner: bool = False) -> Inlined:
        """Gives the operations that stand for it, unless it has been translated itself."""
        if not any(operation.outputs):
            return Inlined()
        args = [scope[name] if name else None for name in operation.inputs]
        captures = [scope[name] for name in operation.captures]
        self._asking, self._asked = "" if is_inner else operation.question, 0
        with self._blaming(operation, args):
            row = tables.find(operation)
            if row is None:
                return tables.expanded(operation, args)
            key = _key(operation, args) if row.is_pure else object()
            if key not in self._done:
                result = self._by_row(row, operation, args, captures)
                if isinstance(result, Inlined):
                    return result
                self._done[key] = [values.mapped(self._tidied, x) for x in result]
            results = self._done[key]
            if len(results) < len(operation.outputs) and any(operation.outputs[len(results) :]):
                raise NotImplementedError(f"snell gives only its first {len(results)} outputs")
        scope.update(x for x in zip(operation.outputs, results, strict=False) if x[0] != ABSENT)
        return Inlined()

    def _by_row(
        self, row: Row, operation: Operation, args: list[Value], captures: list[Value]
    ) -> Inlined | tuple[Value, ...]:
        extras: dict[str, Callable[[], Any]] = {
            "opset": lambda: operation.opset,
            "outputs": lambda: len(operation.outputs),
            "types": lambda: [x if x is None else elements.of(x) for x in args],
            "operation": lambda: operation,
            "captures": lambda: captures,
        }
        named = {name: extras[name]() for name in row.extras}
        given = args if row.keeps_types else list(map(values.widened, args))
        is_half = row.is_wide and getattr(given[0], "dtype", None) == dtypes.f16
        given = list(map(self._unrounded, given)) if is_half else given
        result = row.function(*tables.without_trailing(given), **operation.attributes, **named)
        if isinstance(result, Inlined):
            return result
        results = result if isinstance(result, tuple) else (result,)
        if is_half:
            return tuple(map(self._rounded, results))
        if row.moves and isinstance(args[0], Narrow):
            return tuple(Narrow(x, args[0].element) for x in results)
        return results

    def _unrounded(self, x: Value) -> Value:
        """As in ONNX Runtime, a chain of arithmetic in f16 is rounded only where it ends."""
        if x is None or x.dtype != dtypes.f16:
            return x
        return self._exact[x._node] if x._node in self._exact else x.float()

    def _rounded(self, x: Tensor) -> Tensor:
        if x.dtype != dtypes.f32:
            return x
        half = x.half()
        self._exact[half._node] = x
        return half

    def _tidied(self, x: Tensor) -> Tensor:
        """Shape arithmetic is done now, so that the compiler sees only its results."""
        node = x._node
        if any(size.leaves for size in node.shape):
            self.dims.limit(product(node.shape) * x.dtype.itemsize, self.largest)
        if x.graph is not None or node.op in (Op.CONST, Op.WEIGHT) or node in self.notes:
            return x
        found = self.evaluator.peek(node)
        if found is None or x.dtype.is_field:
            return x
        if found.dtype != object:
            tidy = values.widened(elements.constant(found, "")) if found.size <= 1 else None
            return Tensor._tensor(found) if tidy is None else tidy
        if not all(isinstance(y, int | Expr) for y in found.flat) or not x.dtype.is_integer:
            return x
        return self.of_sizes(found, x)

    def of_sizes(self, sizes: Array, like: Tensor) -> Tensor:
        parts = [Tensor._tensor(size, like.dtype) for size in sizes.flat]
        tensor: Tensor = stack(parts).reshape(like._shape)
        self.evaluator.remember(tensor._node, sizes)
        return tensor

    @contextlib.contextmanager
    def _blaming(self, operation: Operation, args: Sequence[Value]) -> Iterator[None]:
        token = ORIGIN.set(operation.origin)
        try:
            with np.errstate(all="ignore"):
                yield
        except (UnsettledError, MemoryError):
            raise
        except Exception as error:
            self.suspects = values.leaves(list(args))
            if isinstance(error, SnellError) and "\n  at <" in str(error):
                raise
            raise _blamed(error, operation) from error
        finally:
            ORIGIN.reset(token)


def _blamed(error: Exception, operation: Operation) -> SnellError:
    if isinstance(error, SnellError):
        return type(error)(f"{error}\n  {operation.origin}")
    if isinstance(error, NotImplementedError):
        return UnsupportedError(f"{operation.title}, {operation.operator}: {error}")
    problem = f"{type(error).__name__}: {error}"
    return ModelError(f"{operation.title} is ill-formed ({problem})\n  {operation.origin}")


def _key(operation: Operation, args: Sequence[Value]) -> object:
    """Exporters repeat themselves, and each repeat of a question would be another dim."""

    def identity(x: Tensor) -> object:
        node: Node = x._node
        if node.op is Op.CONST:
            return repr(node.attrs), node.shape, node.dtype
        return node.name if node.op is Op.WEIGHT else node

    forms = [
        (x.element if isinstance(x, Narrow) else type(x), *map(identity, values.leaves(x)))
        for x in args
    ]
    attributes = [x if x.__hash__ else repr(x) for x in operation.attributes.values()]
    own = operation.kind, operation.opset, len(operation.outputs), *operation.attributes
    return own, tuple(map(_exactly, attributes)), tuple(forms)


def _exactly(attribute: object) -> object:
    return repr(attribute) if isinstance(attribute, float) else attribute  # 0.0 equals -0.0
