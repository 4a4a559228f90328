"""A factor of a sum of products, as the values that it is made of and the views that spread them.

A matmul repeats each element of an operand for every row of the other, and a convolution for every
window too. So the values are rounded before those views, and the views are made again.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

from snell.ir.graph import Node, Op
from snell.ir.symbolic import as_expr, product
from snell.tensor.ops.views import with_size
from snell.tensor.tensor import Tensor


class _View(NamedTuple):
    node: Node
    dim: int  # that the summed dim lies along


@dataclass(frozen=True)
class Operand:
    """Along `dim`, the values hold one or more whole runs of the sum's `length`."""

    values: Tensor
    dim: int
    length: int
    views: tuple[_View, ...]  # from the values on

    @classmethod
    def of(cls, factor: Tensor, dim: int) -> Self:
        node, views, length = factor._node, list[_View](), factor.shape[dim]
        while (source_dim := _source_dim(node, dim, length)) is not None:
            if node.op is not Op.CAST:
                views.insert(0, _View(node, dim))
            node, dim = node.args[0], source_dim
        return cls(Tensor(node, factor.graph), dim, length, tuple(views))

    @property
    def source(self) -> tuple[Node, int, int]:
        """The same for all operands that have the same runs."""
        return self.values._node, self.dim, self.length

    @property
    def runs(self) -> Tensor:
        """The values in f32, with each run along a new last dim."""
        return self.values.float().unflatten(self.dim, (-1, self.length)).movedim(self.dim + 1, -1)

    def spread(self, runs: Tensor) -> Tensor:
        """Anything that is shaped as `runs` is, but for its last dim, under the factor's views."""
        x, length = runs.movedim(-1, self.dim + 1).flatten(self.dim, self.dim + 1), runs.shape[-1]
        for node, dim in self.views:
            size = as_expr(node.shape[dim].lo // self.length * length)
            shape = with_size(node.shape, dim, size)
            x = x._unary(node.op, *node.attrs, shape=shape, guards=node.guards)
        return x


class Product(NamedTuple):
    activation: Operand
    weight: Operand
    dims: tuple[int, ...]  # that are summed,
    longest: int  # and the one of them that the operands have their runs along
    rows: int | None  # products that each element of the weight is in, unless that is dynamic
    siblings: tuple[Operand, ...] = ()  # all the weights that the same activation is multiplied by


def _source_dim(node: Node, dim: int, length: int) -> int | None:
    """The dim of a view's source that has the same runs, if there is one."""
    match node.op:
        case Op.PERMUTE:
            return int(node.attrs[dim])
        case Op.EXPAND if node.args[0].shape[dim] == node.shape[dim]:
            return dim
        case Op.SLICE | Op.WINDOW if dim != node.attrs[0] and dim < len(node.args[0].shape):
            return dim
        case Op.CAST if _widens(node):
            return dim
        case Op.RESHAPE:
            stride, shape = product(node.shape[dim + 1 :]), node.args[0].shape
            whole = (n for n, size in enumerate(shape) if size.is_constant and size % length == 0)
            return next((n for n in whole if product(shape[n + 1 :]) == stride), None)
    return None


def _widens(cast: Node) -> bool:
    source = cast.args[0].dtype
    return source.is_float and source.bits < cast.dtype.bits and cast.attrs == (None,)
