"""Reads and writes at positions that are data."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from snell.interop.torch.tables.registry import give_way, maps, methods, table
from snell.ir import dtypes
from snell.ir.graph import Node, Op
from snell.tensor.base import as_shape
from snell.tensor.tensor import Tensor, arange, full, zeros

methods("masked_scatter")


def _any_rank(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """PyTorch lets a scalar stand for a vector of one, and an empty index have any shape."""

    def apply(
        x: Tensor,
        dim: int,
        index: Tensor,
        *rest: Any,
        like: Tensor,
        may_fall_back: bool,
        **named: Any,
    ) -> Tensor:
        if "prod" in (y for y in rest if isinstance(y, str)) or named.get("reduce") == "multiply":
            give_way(may_fall_back)
        if index.numel() == 0:
            return x if rest else like
        x, index, *others = (
            y[None] if isinstance(y, Tensor) and not y.ndim else y for y in (x, index, *rest)
        )
        return function(x, dim, index, *others, **named).reshape(like.shape)

    return apply


def reduced_at(
    method: Callable[..., Tensor],
    x: Tensor,
    dim: int,
    index: Tensor,
    values: Any,
    reduce: str,
    *,
    include_self: bool = True,
) -> Tensor:
    """A scatter can't multiply. So it adds logarithms, in f64, and counts the signs."""
    if reduce != "prod":
        return method(x, dim, index, values, reduce, include_self=include_self)
    if dtypes.widened(x.dtype) != dtypes.f32:
        raise NotImplementedError(f"it can't multiply {x.dtype} exactly in a scatter")
    new = values if isinstance(values, Tensor) else full(index.shape, values, dtype=x.dtype)

    def total(measure: Callable[[Tensor], Tensor]) -> Tensor:
        return method(measure(x), dim, index, measure(new), "sum", include_self=include_self)

    size, signs = total(lambda y: abs(y.double()).log2()).exp2(), total(lambda y: y.signbit().int())
    return size._negated_if((signs & 1).bool())


def _scatter(x: Tensor, dim: int, index: Tensor, src: Any, *, reduce: str | None = None) -> Tensor:
    if reduce is None:
        return x.scatter(dim, index, src)
    kind = {"add": "sum", "multiply": "prod"}[reduce]
    return reduced_at(Tensor.scatter_reduce, x, dim, index, src, kind)


ALONG: dict[str, Callable[..., Tensor]] = {
    "gather": lambda x, dim, index, sparse_grad=False: x.gather(dim, index),
    "index_select": Tensor.index_select,
    "index_copy": Tensor.index_copy,
    "index_fill": lambda x, dim, at, y: x.index_fill(
        dim, at, y.reshape(()) if isinstance(y, Tensor) else y
    ),
    "index_add": lambda x, dim, at, y, alpha=1: x.index_add(
        dim, at, y if alpha == 1 else y * alpha
    ),
    "index_reduce": partial(reduced_at, Tensor.index_reduce),
    "scatter": _scatter,
    "scatter_add": Tensor.scatter_add,
    "scatter_reduce": partial(reduced_at, Tensor.scatter_reduce),
}
table({name: _any_rank(function) for name, function in ALONG.items()})


@maps("embedding")
def _embedding(weight: Tensor, index: Tensor, *_: Any, like: Tensor) -> Tensor:
    """Unlike a subscript, a negative index is out of range."""
    shape = like._shape
    return weight._gather([Tensor._along(index, shape, 0), Tensor._positions(shape, index.ndim)])


def _below(x: Tensor, limit: Any) -> Tensor:
    """The same whole numbers, checked as indices when the program runs."""
    return arange(limit)._gather([x])


@maps("_embedding_bag_forward_only")
def _embedding_bag(
    weight: Tensor,
    index: Tensor,
    offsets: Tensor,
    scaled: bool = False,
    mode: int = 0,
    sparse: bool = False,
    factors: Tensor | None = None,
    has_last: bool = False,
    padding: int = -1,
    *,
    like: list[Tensor],
) -> Sequence[Tensor | None]:
    (count, width), size = like[0].shape, index.shape[0]
    if 0 in (count, size):
        return like[0], None, None, None
    bags = _Bags(offsets, count, size, width)
    rows = weight._gather([bags.of(index), Tensor._positions(bags.shape, 2)])
    rows = rows if factors is None else rows * bags.of(factors)
    is_held, held = bags.holds(), bags.lengths[:, None]
    if padding >= 0:
        is_held = is_held & bags.of(index).ne(padding)
        held = (bags.holds() & bags.of(index).ne(padding))[..., :1].sum(1)
    if mode == 2:
        return rows.where(is_held, -math.inf).amax(1).where(held > 0, 0), None, None, None
    total = rows.where(is_held, 0).sum(1, dtype=dtypes.widened(weight.dtype))
    return total / held.maximum(1) if mode == 1 else total, None, None, None


class _Bags:
    """Of the shape (bags, steps, features). Unless all are known to have one length, each has a
    step for every index, and a mask ends its loop after those that it holds."""

    def __init__(self, offsets: Tensor, count: Any, size: Any, width: Any) -> None:
        each = _spacing(offsets._node)
        self.is_even = each is not None and each * count == size
        self.shape = as_shape([count, each if self.is_even else size, width])
        if self.is_even:
            self.lengths = full([count], each)
            return
        offsets = _below(offsets, size + 1) + _below(offsets[:1].sum(), 1)
        self.starts, ends = offsets[:count], offsets.pad((0, 1), value=-1)[1 : count + 1]
        self.lengths = ends.where(ends >= 0, size) - self.starts

    def holds(self) -> Tensor:
        if self.is_even:
            return full(self.shape, True)
        return Tensor._positions(self.shape, 1) < Tensor._along(self.lengths, self.shape, 0)

    def of(self, x: Tensor) -> Tensor:
        """What a list has at each step."""
        count, steps, _ = self.shape
        if self.is_even:
            return x.reshape(count, steps, 1).expand(self.shape)
        longer = zeros(2 * steps, dtype=x.dtype).index_copy(0, arange(steps), x)
        windows = longer._unary(Op.WINDOW, 0, 1, shape=(steps + 1, steps))
        return windows._gather(
            [Tensor._along(self.starts, self.shape, 0), Tensor._positions(self.shape, 1)]
        )


def _spacing(node: Node) -> int | None:
    """The step of an `arange` that starts at zero."""
    match node.op, node.args:
        case Op.IOTA, _ if node.attrs == (0,):
            return 1
        case Op.CAST, (x,):
            return _spacing(x)
        case Op.ADD, (x, Node(op=Op.CONST, attrs=(0,))):
            return _spacing(x)
        case Op.MUL, (x, Node(op=Op.CONST, attrs=(int(step),))):
            return step if _spacing(x) == 1 else None
    return None


@maps("masked_scatter_backward")
def _masked_scatter_backward(grad: Tensor, mask: Tensor, _: Any, *, like: Tensor) -> Tensor:
    chosen, spare = mask.expand(grad.shape).flatten(), like.flatten().pad((1, 0))
    return spare.index_copy(0, chosen.cumsum(0) * chosen, grad.flatten())[1:].reshape(like.shape)


def _numeric(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Bytes are an old spelling of a mask."""
    return [x.bool() if x is not None and x.dtype == dtypes.u8 else x for x in indices]


@maps("index.Tensor _unsafe_index")
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    given = {n: x._index(at) for n, at in enumerate(_numeric(indices)) if at is not None}
    return x._gather(x._advanced_places(given))


@maps("index_put _unsafe_index_put")
def _index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    return x.index_put(_numeric(indices), values, accumulate)


@maps("take")
def _take(x: Tensor, index: Tensor, *, like: Tensor) -> Tensor:
    return like if index.numel() == 0 else x.flatten()[index]


@maps("put")
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    if index.numel() == 0:
        return x
    return x.flatten().index_put([index.flatten()], source.flatten(), accumulate).reshape(x.shape)


@maps("repeat_interleave.Tensor")
def _repeats(counts: Tensor, *, output_size: Any = None) -> Tensor:
    if output_size is None:
        raise NotImplementedError("its shape depends on data, unless it is given an output_size")
    owners = counts.cumsum(0).searchsorted(arange(output_size), right=True)
    return _below(owners, counts.shape[0]) + _below(counts.sum() - output_size, 1)
