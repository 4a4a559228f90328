"""`vmap`: traces a function on one member of a batch, and then gives it the whole batch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from snell.errors import ArgumentError, GraphError
from snell.runtime import arrays
from snell.tensor.base import fail
from snell.tensor.batching import Batching
from snell.tensor.substitution import placeholder
from snell.tensor.surface import aliases
from snell.tensor.tensor import Tensor


def vmap(func: Callable[..., Any], in_dims: Any = 0, out_dims: Any = 0) -> Callable[..., Any]:
    """As `torch.vmap`: `func` of each slice of its arguments, with the results stacked.

    A dim may be None for what isn't mapped. One dim stands for all that a tuple, a list or a dict
    holds. Keyword arguments aren't mapped.
    """

    @functools.wraps(func)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        pairs: list[tuple[Tensor, Tensor]] = []

        def member(value: Any, dim: int | None) -> Any:
            if dim is None:
                return value
            whole = _batch_first(value, dim)
            pairs.append((placeholder(whole.shape[1:], whole), whole))
            return pairs[-1][0]

        members = _with_dims(member, args, in_dims, "in_dims")
        batch = Batching(pairs, _size([whole for _, whole in pairs]))
        with aliases.fenced("a function under vmap", batches=True):
            results = func(*members, **kwargs)
        tensors: list[Tensor] = []
        _with_dims(lambda x, _: tensors.append(Tensor._tensor(x)), results, out_dims, "out_dims")
        for graph in {x.graph for x in (*tensors, *(whole for _, whole in pairs))} - {None}:
            _batch_the_graph(graph, batch, tensors, pairs[0][0].serial)
        return _with_dims(functools.partial(_stacked, batch), results, out_dims, "out_dims")

    return mapped


def _with_dims(leaf: Callable[[Any, int | None], Any], tree: Any, dims: Any, name: str) -> Any:
    """The same tuples, lists and dicts, with `leaf` of everything else and its dim."""
    if dims is None or type(dims) is int:
        if isinstance(tree, dict):
            dims = dict.fromkeys(tree, dims)
        elif isinstance(tree, list | tuple):
            dims = [dims] * len(tree)
        else:
            return leaf(tree, dims)
    match tree, dims:
        case dict(), dict() if tree.keys() == dims.keys():
            return {key: _with_dims(leaf, x, dims[key], name) for key, x in tree.items()}
        case list() | tuple(), list() | tuple() if len(tree) == len(dims):
            items = [_with_dims(leaf, x, dim, name) for x, dim in zip(tree, dims, strict=True)]
            return getattr(type(tree), "_make", type(tree))(items)
        case Tensor(), (only,) if name == "out_dims":
            return _with_dims(leaf, tree, only, name)
    fail(
        f"vmap's {name} are an int, None, or a tuple, list or dict of those with the structure of"
        f" the values, and {dims!r} doesn't fit {tree!r}",
        ArgumentError,
    )


def _batch_first(value: Any, dim: int) -> Tensor:
    if not isinstance(value, Tensor) and not arrays.is_array(value):
        kind = type(value).__name__
        fail(f"vmap maps over tensors, and not {kind}: give it None in in_dims", ArgumentError)
    whole = Tensor._tensor(value)
    if not whole.ndim:
        fail("vmap can't map over a scalar: give it None in in_dims")
    return whole.movedim(dim, 0)


def _size(wholes: Sequence[Tensor]) -> Any:
    sizes = list(dict.fromkeys(x._shape[0] for x in wholes))
    if not sizes:
        fail("vmap needs at least one tensor to map over", ArgumentError)
    if len(sizes) > 1:
        fail(f"vmap needs one size along the mapped dims, and got {sizes[0]} and {sizes[1]}")
    return sizes[0]


def _stacked(batch: Batching, value: Any, dim: int | None) -> Any:
    tensor = Tensor._tensor(value)
    if dim is not None:
        return batch(tensor).movedim(0, dim)
    if batch.changed(tensor) is not None:
        fail("out_dims has None for a result that differs across the batch", ArgumentError)
    return value


def _batch_the_graph(graph: Any, batch: Batching, results: Sequence[Tensor], start: int) -> None:
    """What the function told its graph, it told it of one member."""
    marks = [mark for mark in graph._phases if mark > start]
    del graph._phases[len(graph._phases) - len(marks) :]
    for mark in marks:  # a backward pass is to stay later than its forward pass
        for node in batch.unseen(results):
            if node.serial < mark:
                batch.changed(Tensor(node, graph))
        graph.phase()
    for place, check in enumerate(graph._checks):
        if (new := batch.changed(Tensor(check, graph))) is not None:
            graph._checks[place] = new._node
    for node in (*graph._outputs.values(), *graph._updates.values()):
        if batch.changed(Tensor(node, graph)) is not None:
            fail(
                "a function under vmap can't update a state or name an output with a value of one"
                " member of the batch: return that value",
                GraphError,
            )
