"""Reads and writes at positions that are data. A negative index counts from the end."""

from typing import Any

from snell.ir import dtypes
from snell.ir.graph import Combiner
from snell.ir.symbolic import Expr, as_expr
from snell.onnx.sizes.questions import dims, fitted, known, size
from snell.onnx.tables.registry import operator
from snell.onnx.tables.views import axis_of
from snell.tensor.loops.control import scan
from snell.tensor.tensor import Tensor, where


def from_end(index: Tensor, size: Expr) -> Tensor:
    """What is too negative is left as it is, for the message."""
    wide = index.long()
    return where((wide < 0) & (wide >= -size), wide + size, wide)


@operator("Gather", moves=True)
def gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    dim = axis_of(axis, x.ndim)
    if indices.numel() == 1 and (found := known(indices)):
        at, length = as_expr(found[0]), x._shape[dim]
        at = at if dims().at_most(0, at, usually=at.hi > 0) else at + length
        if at.hi >= 0 and at.lo < length.hi:
            shape = (*x._shape[:dim], *indices._shape, *x._shape[dim + 1 :])
            return x.narrow(dim, at, 1).reshape(shape)
    return x._gather(x._advanced_places({dim: indices}))


def _element_places(x: Tensor, indices: Tensor, axis: int) -> list[Tensor]:
    dim = axis_of(axis, x.ndim)
    own = from_end(indices, x._shape[dim])
    return [own if n == dim else Tensor._positions(own._shape, n) for n in range(indices.ndim)]


def _tuple_places(x: Tensor, indices: Tensor, batch_dims: int = 0) -> list[Tensor]:
    """The last dim of the indices holds a position in each of some leading dims."""
    count = dims().fixed(indices._shape[-1])
    rest = batch_dims + count
    shape = (*indices._shape[:-1], *x._shape[rest:])
    given = [from_end(indices[..., n], x._shape[batch_dims + n]) for n in range(count)]
    return [
        *(Tensor._positions(shape, n) for n in range(batch_dims)),
        *(Tensor._along(index, shape, 0) for index in given),
        *(Tensor._positions(shape, indices.ndim - 1 + n) for n in range(x.ndim - rest)),
    ]


@operator("GatherElements", moves=True)
def _gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return x.gather_nd(_element_places(x, indices, axis))


@operator("GatherND", moves=True)
def _gather_tuples(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    return x.gather_nd(_tuple_places(x, indices, batch_dims))


def _scattered(x: Tensor, places: list[Tensor], updates: Tensor, reduction: str) -> Tensor:
    updates = fitted(updates, places[0]._shape).expand(places[0]._shape)
    match reduction:
        case "none":
            return x._scatter(places, updates, None)
        case "add" | "max":
            return x._scatter(places, updates, Combiner.SUM if reduction == "add" else Combiner.MAX)
        case "min":
            return _scattered(x._reversed(), places, updates._reversed(), "max")._reversed()
        case "mean":
            wide = (
                dtypes.f64
                if x.dtype.is_float
                else dtypes.u64
                if x.dtype.kind == "uint"
                else dtypes.i64
            )
            sums = _scattered(x.to(wide), places, updates.to(wide), "add")
            counts = _scattered(
                Tensor._const(1, wide, x._shape), places, Tensor._const(1, wide), "add"
            )
            return (sums / counts if x.dtype.is_float else sums // counts).to(x.dtype)
        case "mul":
            return _multiplied(x, places, updates)
    raise NotImplementedError(f"it has no reduction {reduction!r}")


def _multiplied(x: Tensor, places: list[Tensor], updates: Tensor) -> Tensor:
    """A scatter can't multiply, so the writes are the steps of a loop."""

    def step(held: Tensor, write: Any) -> tuple[Tensor, None]:
        *at, factor = write
        return held.scatter_nd(at, held.gather_nd(at) * factor), None

    result: Tensor = scan(step, x, [y.flatten() for y in (*places, updates)])[0]
    return result


@operator("ScatterElements Scatter")
def _scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return _scattered(x, x._places_in(_element_places(x, indices, axis)), updates, reduction)


@operator("ScatterND")
def _scatter_tuples(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    return _scattered(x, _tuple_places(x, indices), updates, reduction)


@operator("TensorScatter")
def _append(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    dim, shape = axis_of(axis, cache.ndim), update._shape
    places = [Tensor._positions(shape, n) for n in range(cache.ndim)]
    if starts is not None:
        places[dim] = places[dim] + Tensor._along(fitted(starts, shape[:1]), shape, 0)
    if mode == "circular":
        places[dim] = places[dim] % cache._shape[dim]
    return cache.scatter_nd(places, update)


@operator("OneHot")
def _one_hot(indices: Tensor, depth: Tensor, values: Tensor, axis: int = -1) -> Tensor:
    count = size(depth.long())
    is_on = from_end(indices, count).unsqueeze(-1) == Tensor._iota(count)
    return where(is_on, values[1], values[0]).movedim(-1, axis)
