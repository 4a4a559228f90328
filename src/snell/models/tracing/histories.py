"""Records what a model reads from its KV cache, in the forms that let the compiler skip work."""

import math
from typing import Any

import numpy as np
import torch
from torch import fx

import snell
from snell import Tensor
from snell.interop.torch.translate import traced
from snell.ir.graph import ELEMENTWISE, REDUCTIONS, SOURCES, Node, Op
from snell.ir.symbolic import Var, product
from snell.models.traced.trace import History, Product, hole_of, remade
from snell.models.tracing.recording import Recorder
from snell.tensor import closing

aten = torch.ops.aten
_LOWEST = float(np.finfo(np.float32).min)
_ALONG_A_DIM = Op.SLICE, Op.PAD, Op.WINDOW, Op.SCAN


class StepRecorder(Recorder):
    count = 0  # of histories

    def taken_over(self, node: fx.Node) -> Tensor | None:
        args: Any = node.args
        if node.target is torch.ops.snell.history.default:
            return self._history(self[args[0]], args[2] or None, self.shape(traced(node))[1], node)
        if node.target is aten.where.self:
            return self._masked(*(self[x] for x in args))
        if node.target is aten.add.Tensor and not node.kwargs and _are_tensors(args):
            visible = self._visible(self[args[1]]._node)
            return None if visible is None else snell.where(visible, self[args[0]], -math.inf)
        if node.target is aten.bmm.default:
            for operand in args:
                self.values[operand] = self._cached_after_products(self[operand], node)
            if _spans(self[args[1]]._node) and (group := _sharing(self[args[1]]._node)) > 1:
                left, right = (self[x].unflatten(0, (-1, group)) for x in args)
                grouped: Tensor = left @ right[:, :1]
                return grouped.flatten(0, 1)
        return super().taken_over(node)

    def _history(self, new: Tensor, window: int | None, span: Any, node: fx.Node) -> Tensor:
        self.count += 1
        hole = History(f"history.{self.count}", window)
        return self.hole(hole, [new], node, (new.shape[0], span, new.shape[2]))

    def _masked(self, test: Tensor, *choices: Tensor) -> Tensor | None:
        """transformers hides a position with the lowest float, and the compiler skips -inf."""
        if not (_spans(test._node) and any(map(_is_lowest, choices))):
            return None
        first, second = (-math.inf if _is_lowest(x) else x for x in choices)
        shape = sum(choices, test)._shape
        return Tensor._tensor(first).where(test, second).expand(shape)

    def _visible(self, mask: Node) -> Tensor | None:
        """Where a mask that is added to scores is zero, if it is -inf elsewhere. Choosing between
        a score and -inf takes no memory for the mask."""
        if mask.op in (Op.RESHAPE, Op.EXPAND, Op.PERMUTE, Op.SLICE):
            if (inner := self._visible(mask.args[0])) is None:
                return None
            return Tensor._make(mask.op, [inner], mask.shape, inner.dtype, mask.attrs)
        if mask.op is not Op.SELECT:
            return None
        test, choices = Tensor(mask.args[0], self.graph), tuple(map(_constant, mask.args[1:]))
        if choices == (-math.inf, 0):
            return ~test
        return test if choices == (0, -math.inf) else None

    def _cached_after_products(self, operand: Tensor, node: fx.Node) -> Tensor:
        """A model may cache a latent, and expand that of every position again for each token.
        Then the expansion is cached in its place."""
        spans = [dim for dim, size in enumerate(operand._shape) if size.leaves]
        if spans not in ([1], [2]) or not isinstance(span := operand._shape[spans[0]].atom, Var):
            return operand
        if (nodes := _for_each_position(operand._node, span)) is None:
            return operand
        holes = [hole_of(x) for x in nodes]
        windows = {x.window for x in holes if isinstance(x, History)}
        if len(windows) != 1 or not any(isinstance(x, Product) for x in holes):
            return operand
        own: dict[Node, Tensor] = {}
        for x, hole in zip(nodes, holes, strict=True):
            args = [own[arg] if arg in own else Tensor(arg, self.graph) for arg in x.args]
            own[x] = args[0] if isinstance(hole, History) else remade(x, args, {span: 1})
        new = own[operand._node].movedim(spans[0], 1)
        return self._history(new, windows.pop(), span.expr, node).movedim(1, spans[0])


def _are_tensors(args: Any) -> bool:
    return all(isinstance(x, fx.Node) and isinstance(traced(x), torch.Tensor) for x in args)


def _constant(node: Node) -> float | None:
    while node.op in (Op.RESHAPE, Op.EXPAND, Op.CAST):
        node = node.args[0]
    return node.attrs[0] if node.op is Op.CONST else None


def _is_lowest(x: Tensor) -> bool:
    return _constant(x._node) == _LOWEST


def _spans(node: Node) -> list[int]:
    return [dim for dim, size in enumerate(node.shape) if size.leaves]


def _sharing(matrices: Node) -> int:
    """How many neighbours in a stack are copies of one, as the keys are that several heads share.
    With a dim of their own, those heads read them together."""
    node, count = matrices, matrices.shape[0]
    while node.op in (Op.RESHAPE, Op.PERMUTE, Op.EXPAND):
        ends = (n for n in range(len(node.shape)) if product(node.shape[: n + 1]) == count)
        last, source = next(ends, None), node.args[0]  # of the dims that make up the stack
        if last is None:
            break
        if node.op is Op.PERMUTE and list(node.attrs[: last + 1]) != [*range(last + 1)]:
            break
        if node.op is Op.EXPAND and source.shape[last] != node.shape[last]:
            return node.shape[last].lo if source.shape[:last] == node.shape[:last] else 1
        node = source
    return 1


def _for_each_position(result: Node, span: Var) -> list[Node] | None:
    """The nodes that span the positions and lead to a result, oldest first, if each position of it
    is the same function of what was cached there, and of nothing else but weights."""
    found, pending = {result}, [result]
    while pending:
        node = pending.pop()
        if isinstance(hole_of(node), History):
            continue
        if not _keeps_positions_apart(node, span):
            return None
        for arg in (x for x in node.args if x not in found):
            if _spans(arg):
                found.add(arg)
                pending.append(arg)
            elif any(x.op is Op.INPUT for x in closing.ancestry([arg])):
                return None
    return sorted(found, key=lambda node: node.serial)


def _keeps_positions_apart(node: Node, span: Var) -> bool:
    if [node.shape[dim] for dim in _spans(node)] != [span.expr]:
        return False
    (place,), source = _spans(node), node.args[0] if node.args else node
    if node.op is Op.RESHAPE:
        before = [product(source.shape[:dim]) for dim in _spans(source)]
        return before == [product(node.shape[:place])]
    if node.op in REDUCTIONS:
        return set(_spans(source)).isdisjoint(node.attrs)
    if node.op in _ALONG_A_DIM:
        return bool(node.attrs[0] != place) and _spans(source) == [place]
    if node.op in SOURCES:
        return isinstance(hole_of(node), Product) and place < len(node.shape) - 1
    return node.op in ELEMENTWISE or node.op in (Op.CONST, Op.EXPAND, Op.PERMUTE)
