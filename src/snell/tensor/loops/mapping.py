"""`vmap`: traces a function on one member of a batch, and then gives it the whole batch."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from snell.errors import ArgumentError, GraphError
from snell.ir.graph import Node, Op
from snell.ir.symbolic import Size
from snell.runtime import arrays
from snell.tensor.base import fail
from snell.tensor.batching import Batching
from snell.tensor.complex.parts import is_complex
from snell.tensor.loops import trees
from snell.tensor.loops.records import Cond, Record, Scan, While
from snell.tensor.loops.subgraph import Subgraph, made_from, outcome
from snell.tensor.substitution import placeholder
from snell.tensor.surface import aliases
from snell.tensor.surface.boundary import new_tensor
from snell.tensor.tensor import Tensor, arange, where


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
        batch = Mapping(pairs, _size([whole for _, whole in pairs]))
        with aliases.fenced("a function under vmap", batches=True):
            results = func(*members, **kwargs)
        tensors = [Tensor._tensor(x) for x in trees.leaves(results)]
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
        elif is_complex(tree) and dims is not None:
            return trees.filled(tree, [leaf(part, dims) for part in trees.leaves(tree)])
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
    return whole._copy().movedim(dim, 0)


def _size(wholes: Sequence[Tensor]) -> Any:
    sizes = list(dict.fromkeys(x._shape[0] for x in wholes))
    if not sizes:
        fail("vmap needs at least one tensor to map over", ArgumentError)
    if len(sizes) > 1:
        fail(f"vmap needs one size along the mapped dims, and got {sizes[0]} and {sizes[1]}")
    return sizes[0]


def _stacked(batch: Batching, value: Any, dim: int | None) -> Any:
    if dim is not None and value is not None:
        return new_tensor(batch(Tensor._tensor(value)).movedim(0, dim))
    if any(batch.changed(Tensor._tensor(x)) is not None for x in trees.leaves(value)):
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
    for check in [x for x in graph._checks if x.serial > start]:
        if (new := batch.changed(Tensor(check, graph))) is not None:
            graph._checks.remove(check)
            graph._checks += [] if outcome(check) else [new._node]  # a loop enters its own
    for node in (*graph._outputs.values(), *graph._updates.values()):
        if batch.changed(Tensor(node, graph)) is not None:
            fail(
                "a function under vmap can't update a state or name an output with a value of one"
                " member of the batch: return that value",
                GraphError,
            )


# Loops and branches. `mapped` says which of some tensors have the batch dim.


class Mapping(Batching):
    """Batches a loop or a branch too, by mapping its body."""

    def __init__(self, pairs: Iterable[tuple[Tensor, Tensor]], size: Size) -> None:
        super().__init__(pairs, size)
        self._loops: dict[Record, list[Tensor]] = {}

    def _sources(self, node: Node) -> Sequence[Node]:
        return made_from(node)

    def _twin(self, old: Tensor, args: Sequence[Tensor | None]) -> Tensor | None:
        if not (found := outcome(old._node)):
            return super()._twin(old, args)
        loop = found.loop
        if loop not in self._loops:
            given = [x if new is None else new for x, new in zip(loop.args, args, strict=True)]
            rules: dict[type, Any] = {Scan: self._scan, While: self._while, Cond: self._cond}
            self._loops[loop] = rules[type(loop)](loop, given, [x is not None for x in args])
        return old if found.place is None else self._loops[loop][found.place]

    def _widened(
        self, args: Sequence[Tensor], had: Sequence[bool], mapped: Sequence[bool] = ()
    ) -> list[Tensor]:
        """With the batch dim on those that are to be `mapped`, or by default on all."""
        rows = zip(args, had, mapped or [True] * len(args), strict=True)
        return [self._unchanged(x) if now and not before else x for x, before, now in rows]

    def _scan(self, loop: Scan, args: list[Tensor], given: list[bool]) -> list[Tensor]:
        carried = len(loop.init)
        mapped, outputs = _spread(loop.step, given, carried)
        init, xs, captures = loop.parted(self._widened(args, given, mapped))
        xs = _transposed(xs, mapped[carried:])
        step = _mapped(loop.step, mapped, outputs)
        new = Scan(lambda *own: step(*own, *captures), init, xs, loop.length, loop.reverse)
        stacks = _transposed(new.results[carried:], [*outputs[carried:], *mapped[:carried]])
        return self._widened([*new.last, *stacks], [*outputs, *mapped[:carried]])

    def _while(self, loop: While, args: list[Tensor], given: list[bool]) -> list[Tensor]:
        """If the test differs across the batch, the loop runs until every member has finished."""
        carried = len(loop.init)
        mapped, _ = _spread(loop.step, given, carried)
        mapped[:carried] = [mapped[0] or x for x in mapped[:carried]]
        args = self._widened(args, given, mapped)
        init, captures = args[:carried], args[carried:]
        step = _mapped(loop.step, mapped, mapped[:carried])
        if not mapped[0]:
            results = While(lambda *own: step(*own, *captures), init).results
            return self._widened(results, mapped[:carried])

        def unfinished(_: Tensor, *carries: Tensor) -> list[Tensor]:
            after = step(*_only(carries[0], [*carries, *captures], mapped))
            after = [_chosen(carries[0], *pair) for pair in zip(after, carries, strict=True)]
            return [after[0].any(), *after]

        return list(While(unfinished, [init[0].any(), *init]).results[1:])

    def _cond(self, branch: Cond, args: list[Tensor], mapped: list[bool]) -> list[Tensor]:
        """If the test differs across the batch, each branch runs if any member takes it."""
        (test, *captures), (is_mapped, *own) = args, mapped
        reached = zip(*(_spread(x, own, 0)[1] for x in branch.subgraphs), strict=True)
        outputs = [is_mapped or any(pair) for pair in reached]

        def taken(side: Subgraph, takers: Tensor) -> list[Tensor]:
            given = _only(takers, captures, own) if is_mapped else captures
            if any(own):
                return _mapped(side, own, outputs)(*given)
            return [self._unchanged(x) for x in side(*given)]

        def alone(side: Subgraph, takers: Tensor) -> list[Tensor]:
            def unused() -> list[Tensor]:
                return [Tensor._const(0, x.dtype, (self.size, *x._shape)) for x in side.outputs]

            return Cond(takers.any(), lambda: taken(side, takers), unused).results

        yes, no = branch.subgraphs
        if is_mapped:
            pairs = zip(alone(yes, test), alone(no, ~test), strict=True)
            return [_chosen(test, *pair) for pair in pairs]
        results = Cond(test, lambda: taken(yes, test), lambda: taken(no, test)).results
        return self._widened(results, outputs)


def _spread(body: Subgraph, given: Sequence[bool], carried: int) -> tuple[list[bool], list[bool]]:
    """Which of a body's arguments and outputs are mapped, once its carries have gone round."""
    mapped, params = list(given), [*body.params, *body.captures]
    while True:
        reached = {x._node for x, is_mapped in zip(params, mapped, strict=True) if is_mapped}
        for node in body.nodes:
            if not reached.isdisjoint(made_from(node)):
                reached.add(node)
        outputs = [x._node in reached for x in body.outputs]
        outputs[:carried] = [a or b for a, b in zip(outputs[:carried], mapped, strict=False)]
        if outputs[:carried] == mapped[:carried]:
            return mapped, outputs
        mapped[:carried] = outputs[:carried]


def _mapped(
    body: Subgraph, mapped: Sequence[bool], outputs: Sequence[bool]
) -> Callable[..., list[Tensor]]:
    in_dims, out_dims = ([0 if x else None for x in own] for own in (mapped, outputs))
    return vmap(lambda *args: body(*args), in_dims, out_dims)


def _transposed(tensors: Sequence[Tensor], mapped: Sequence[bool]) -> list[Tensor]:
    """The batch and the steps change places."""
    return [x.transpose(0, 1) if both else x for x, both in zip(tensors, mapped, strict=False)]


def _chosen(test: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    return where(Tensor._along(test, yes._shape, 0), yes, no)


def _only(takers: Tensor, args: Sequence[Tensor], mapped: Sequence[bool]) -> list[Tensor]:
    """The other members get the arguments of one of the takers, so that they raise nothing."""
    members = arange(takers.shape[0])
    one = where(takers, members, 0)._reduce(Op.MAX_REDUCE, 0, False).expand_as(members)
    return [
        _chosen(takers, x, x.detach().index_select(0, one)) if is_mapped else x
        for x, is_mapped in zip(args, mapped, strict=True)
    ]
