"""Gives traced tensors one more dim in front, as if they had been made once for each of a batch.

There is a rule for each primitive and view. It takes the `Batching`, the old tensor, and then each
argument with the batch dim, or None for one that is the same throughout the batch.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from snell.ir.graph import ELEMENTWISE, Op
from snell.ir.symbolic import Size, as_expr
from snell.tensor.substitution import Substitution
from snell.tensor.tensor import Tensor

_Rule = TypeVar("_Rule", bound=Callable[..., Tensor])
RULES: dict[Op, Callable[..., Tensor]] = {}


class Batching(Substitution):
    """Each pair is a traced tensor, and `size` of its like stacked along a new first dim.

    To call it on a tensor gives that tensor for each of the batch.
    """

    def __init__(self, pairs: Iterable[tuple[Tensor, Tensor]], size: Size) -> None:
        super().__init__(pairs)
        self.size = as_expr(size)

    def _unchanged(self, tensor: Tensor) -> Tensor:
        return tensor._broadcast((self.size, *tensor._shape))

    def _applied(self, old: Tensor, args: Sequence[Tensor | None]) -> Tensor:
        return RULES[old._node.op](self, old, *args)

    def filled(self, old: Tensor, args: Sequence[Tensor | None]) -> list[Tensor]:
        """The arguments of `old`, each with the batch dim."""
        return [
            self._unchanged(Tensor(before, old.graph)) if new is None else new
            for before, new in zip(old._node.args, args, strict=True)
        ]

    def like(self, old: Tensor, args: Sequence[Tensor], attrs: Iterable[Any]) -> Tensor:
        node = old._node
        shape = (self.size, *node.shape)
        return Tensor._make(node.op, args, shape, node.dtype, attrs, node.guards)


def batches(*ops: Op) -> Callable[[_Rule], _Rule]:
    def enter(rule: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return enter


@batches(*ELEMENTWISE, Op.RESHAPE, Op.EXPAND, Op.EITHER)
def _same(batch: Batching, old: Tensor, *args: Tensor | None) -> Tensor:
    return batch.like(old, batch.filled(old, args), old._node.attrs)


@batches(Op.SUM_REDUCE, Op.MAX_REDUCE)
def _reduce(batch: Batching, old: Tensor, x: Tensor) -> Tensor:
    return batch.like(old, [x], [dim + 1 for dim in old._node.attrs])


@batches(Op.SCAN, Op.SLICE, Op.PAD, Op.WINDOW)
def _along_a_dim(batch: Batching, old: Tensor, x: Tensor) -> Tensor:
    dim, *rest = old._node.attrs
    return batch.like(old, [x], [dim + 1, *rest])


@batches(Op.PERMUTE)
def _permute(batch: Batching, old: Tensor, x: Tensor) -> Tensor:
    return batch.like(old, [x], [0, *(dim + 1 for dim in old._node.attrs)])


@batches(Op.GATHER)
def _gather(batch: Batching, old: Tensor, *args: Tensor | None) -> Tensor:
    source, *at = batch.filled(old, args)
    if args[0] is not None:
        return batch.like(old, [source, Tensor._positions(at[0]._shape, 0), *at], ())
    source = Tensor(old._node.args[0], old.graph)
    if not old._node.attrs:
        return batch.like(old, [source, *at], ())
    # A check of values fails once, if any of the batch does.
    (failing,) = old._node.attrs
    index = Tensor._select(at[0].eq(failing).any(), Tensor._const(failing, at[0].dtype), 0)
    return batch._unchanged(Tensor._make(Op.GATHER, [source, index], (), old.dtype, [failing]))


@batches(Op.SCATTER)
def _scatter(batch: Batching, old: Tensor, *args: Tensor | None) -> Tensor:
    base, values, *at = batch.filled(old, args)
    member = Tensor._positions(values._shape, 0)
    return batch.like(old, [base, values, member, *at], old._node.attrs)
