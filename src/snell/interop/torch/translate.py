"""From ATen nodes to tensors, one node at a time. Each result is held to what PyTorch traced."""

import functools
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import fx
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from snell.errors import SnellError, UnsupportedError
from snell.interop.torch import symbols, tables
from snell.interop.torch.draws import Draw
from snell.interop.torch.kinds import blank, element_type, resident
from snell.interop.torch.loops import control
from snell.ir import dtypes
from snell.ir.symbolic import as_expr
from snell.tensor.base import ORIGIN, at_least
from snell.tensor.complex.parts import is_complex
from snell.tensor.loops.subgraph import for_each_trip
from snell.tensor.random import GOLDEN
from snell.tensor.tensor import Tensor

# What says where a result lives. That is the compiler's business, and the traced value's.
PLACEMENT = "device", "layout", "pin_memory", "memory_format", "non_blocking", "requires_grad"
aten = torch.ops.aten
CHECKS = {
    aten._assert_async,
    aten._assert_scalar,
    aten._assert_tensor_metadata,
    aten.sym_constrain_range,
    aten.sym_constrain_range_for_size,
}
_FRAME = re.compile(r'File "(.*)", line (\d+), in (\S+)')


class RefusalError(UnsupportedError):
    def __init__(self, node: fx.Node, cause: str) -> None:
        self.node, self.name = node, operator_name(node)
        super().__init__(f"snell can't compile {self.name}: {cause}\n  {origin(node)}")


def operator_name(node: fx.Node) -> str:
    """As the user's program called it, before it was decomposed."""
    target = node.meta.get("original_aten") or node.target
    return str(getattr(target, "overloadpacket", getattr(target, "__name__", target)))


def origin(node: fx.Node) -> str:
    """The innermost line that isn't PyTorch's own, if there is one."""
    return _innermost(node.meta.get("stack_trace") or "") or f"in {operator_name(node)}"


@functools.lru_cache(maxsize=1024)  # each of a model's layers has the same few
def _innermost(stack_trace: str) -> str | None:
    frames = _FRAME.findall(stack_trace)
    frames = [x for x in frames if not Path(x[0]).is_relative_to(torch.__path__[0])] or frames
    return "at {}:{}, in {}".format(*frames[-1]) if frames else None


def traced(node: fx.Node) -> Any:
    return node.meta.get("val")


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return bool(getattr(node.target, "is_view", False))


def is_check(node: fx.Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in CHECKS


def is_assertion(node: fx.Node) -> bool:
    """A check of a tensor's value, which a program can make."""
    return node.target is aten._assert_async.msg


def root(node: fx.Node) -> fx.Node:
    """The value whose memory a view shows."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def _involves_complex(node: fx.Node) -> bool:
    values = (*map(traced, (node, *node.all_input_nodes)), node.args, tuple(node.kwargs.values()))
    return any(map(is_complex, tree_leaves(values)))


def memory_order(sizes: Sequence[int], strides: Sequence[int]) -> tuple[list[int], bool]:
    """The dims from the slowest to the fastest, and whether they fill their memory exactly."""
    moving = [dim for dim, size in enumerate(sizes) if size > 1]
    ranked = sorted(moving, key=lambda dim: -strides[dim])
    order, step, is_dense = [*range(len(sizes))], 1, True
    for place, dim in reversed(list(zip(moving, ranked, strict=True))):
        order[place], is_dense, step = dim, is_dense and strides[dim] == step, step * sizes[dim]
    return order, is_dense or 0 in sizes


class Translator:
    """`sizes` gives each symbol as a number or a dim. `outside` makes what is only read here.

    `require` takes each assertion's condition and message. A trial has no use for them.
    """

    def __init__(
        self,
        sizes: Mapping[symbols.Symbol, Any],
        outside: Callable[[fx.Node], Tensor],
        seed: Callable[[], Tensor],
        require: Callable[[Tensor, str], None] = lambda *_: None,
        may_fall_back: bool = False,
    ) -> None:
        self.sizes, self.outside, self.seed, self.require = sizes, outside, seed, require
        self.values: dict[fx.Node, Any] = {}
        self.may_fall_back, self.draws = may_fall_back, 0

    def __getitem__(self, node: fx.Node) -> Any:
        if symbols.is_number(traced(node)):
            return symbols.value(traced(node), self.sizes)
        if node not in self.values:
            self.values[node] = self.outside(node)
        return self.values[node]

    def shape(self, value: torch.Tensor) -> list[Any]:
        return [symbols.value(x, self.sizes) for x in value.shape]

    def add(self, node: fx.Node) -> None:
        if node.target is operator.getitem:
            self.values[node] = self[node.all_input_nodes[0]][node.args[1]]
            return
        token = ORIGIN.set(origin(node))
        try:
            if is_assertion(node):
                condition, message = map(self._argument, node.args)
                self.require(condition.bool(), message)
                return
            result, expected = self._apply(node), traced(node)
            if isinstance(expected, torch.Tensor):
                self.values[node] = self._conformed(result, expected)
            else:
                used: set[Any] = {user.args[1] for user in node.users}
                self.values[node] = {n: self._result(node, result[n], expected[n]) for n in used}
        except (SnellError, NotImplementedError, TypeError) as error:
            raise RefusalError(node, str(error).partition("\n")[0]) from error
        finally:
            ORIGIN.reset(token)

    def _apply(self, node: fx.Node) -> Any:
        op, operands = node.target, node.args
        if isinstance(op, Draw):
            op, operands = op.op, operands[1:]
        if higher := control.find(op):
            return higher(*fx.node.map_aggregate(operands, self._operand), **node.kwargs)
        has_complex = _involves_complex(node)
        op = op if tables.find(op) else control.as_view(op)
        if (entry := tables.find(op, has_complex)) is None:
            raise NotImplementedError(f"it has no {op}" + " for complex numbers" * has_complex)
        given = {name: x for name, x in node.kwargs.items() if name not in PLACEMENT}
        args, kwargs = fx.node.map_aggregate((operands, given), self._argument)
        extras = {name: getattr(self, f"_{name}")(node) for name in entry.extras}
        return entry.function(*args, **kwargs, **extras)

    def _operand(self, value: Any) -> Any:
        """Of a higher-order operator."""
        if not isinstance(value, fx.Node):
            return value
        if control.is_graph(value):
            return functools.partial(self._inner, value)
        if isinstance(test := traced(value), torch.SymBool) and value not in self.values:
            return Tensor._tensor(symbols.slack(test.node.expr, self.sizes)) >= 0
        return self[value]

    def _inner(self, graph: fx.Node, *args: Any) -> list[Any]:
        def seed() -> Tensor:
            self.draws += 1
            return for_each_trip((self.seed() + self.draws) * dtypes.i64.convert(GOLDEN**2))

        body = _Body(self.sizes, _constant, seed, self.require, self.may_fall_back)
        return body.run(control.attribute(graph).graph, args)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return element_type(value)
        return self[value] if isinstance(value, fx.Node) else symbols.value(value, self.sizes)

    def _result(self, node: fx.Node, result: Any, expected: Any) -> Any:
        """One of several."""
        return (
            None
            if expected is None and control.find(node.target)
            else self._conformed(result, expected)
        )

    def _conformed(self, result: Tensor | None, expected: torch.Tensor) -> Tensor:
        """A size that is spelled otherwise takes PyTorch's spelling, and each call checks that."""
        if result is None:
            raise NotImplementedError("it doesn't compute all of its results")
        if not isinstance(expected, torch.Tensor):
            raise NotImplementedError("one of its results is a number that depends on data")
        shape = self.shape(expected)
        problem = f"its result would have shape {result.shape}, not {tuple(shape)}"
        if result.ndim != len(shape):
            raise NotImplementedError(problem)
        for dim, (ours, theirs) in enumerate(zip(result.shape, shape, strict=True)):
            if ours != theirs:
                guards = at_least(ours, theirs, problem) + at_least(theirs, ours, problem)
                result = result._slice(dim, as_expr(0), as_expr(theirs), 1, guards)
        return result.to(element_type(expected))

    # What a table's function may ask for by name

    def _like(self, node: fx.Node) -> Any:
        """Zeros in the place of the result."""
        found = traced(node)
        blanks = [
            None if x is None else blank(self.shape(x), x)
            for x in ([found] if isinstance(found, torch.Tensor) else found)
        ]
        return blanks[0] if isinstance(found, torch.Tensor) else blanks

    def _seed(self, node: fx.Node) -> Tensor:
        """They lie far apart, so that one call's second isn't the first of the next seed."""
        if isinstance(node.target, Draw):
            seed: Tensor = self[node.all_input_nodes[0]]
            return seed + dtypes.i64.convert(node.target.number * GOLDEN)
        self.draws += 1
        return self.seed() + dtypes.i64.convert(self.draws * GOLDEN)

    def _may_fall_back(self, _: fx.Node) -> bool:
        return self.may_fall_back

    def _longest(self, node: fx.Node) -> float:
        given = (x for x in map(traced, node.all_input_nodes) if isinstance(x, torch.Tensor))
        sides = (size for x in given if x.ndim > 1 for size in x.shape[-2:])
        return max((math.inf if symbols.free(x) else int(x) for x in sides), default=0)

    def _is_contiguous(self, node: fx.Node) -> bool:
        return bool(traced(node.all_input_nodes[0]).is_contiguous())

    def _memory(self, node: fx.Node) -> tables.Memory:
        """What lies behind its first argument."""
        first = node.all_input_nodes[0]
        base, own = traced(root(first)), traced(first)
        start, offset = (symbols.value(x.storage_offset(), self.sizes) for x in (base, own))
        strides = [symbols.value(x, self.sizes) for x in base.stride()]
        order, is_dense = memory_order(self.shape(base), strides)
        if not is_dense or start != 0 or own.dtype != base.dtype:
            raise NotImplementedError("the tensor doesn't fill its memory")
        return tables.Memory(self[root(first)], order, offset)


def _constant(node: fx.Node) -> Any:
    with _disable_current_modes():  # those of the trace, which take no real tensor
        return resident(Tensor._tensor, control.attribute(node))


class _Body(Translator):
    """Of a loop or a branch. There, a number that depends on data is held in a tensor."""

    def run(self, graph: fx.Graph, args: Sequence[Any]) -> list[Any]:
        self.values |= zip(graph.find_nodes(op="placeholder"), args, strict=True)
        for node in (x for x in graph.nodes if x.op == "call_function"):
            if is_check(node) and not is_assertion(node):
                continue  # it is about sizes, or about an index, which the program checks itself
            if not symbols.is_number(traced(node)):
                self.add(node)
            elif symbols.free(traced(node)).keys() - self.sizes.keys():
                self.values[node] = self._number(node)
        results = tree_leaves(graph.output_node().args, lambda x: x is None)
        return [self[x] if isinstance(x, fx.Node) else x for x in results]

    def __getitem__(self, node: fx.Node) -> Any:
        return self.values[node] if node in self.values else super().__getitem__(node)

    def _number(self, node: fx.Node) -> Any:
        args: Any = fx.node.map_arg(node.args, self.__getitem__)
        if node.target in (aten.item.default, aten._local_scalar_dense.default):
            return args[0].reshape(())
        if getattr(node.target, "__module__", None) != "_operator":
            raise RefusalError(node, "its result is a number that depends on data")
        return cast(Any, node.target)(*args)

    def _apply(self, node: fx.Node) -> Any:
        if node.target is aten.select.int:
            x, dim, at = map(self._argument, node.args)
            if isinstance(at, Tensor):
                return x[(*[slice(None)] * (dim % x.ndim), at)]
        return super()._apply(node)

    def _result(self, node: fx.Node, result: Any, expected: Any) -> Any:
        return result if symbols.is_number(expected) else super()._result(node, result, expected)

    def shape(self, value: torch.Tensor) -> list[Any]:
        if symbols.free(list(value.shape)).keys() - self.sizes.keys():
            raise NotImplementedError("its shape depends on data")
        return super().shape(value)
