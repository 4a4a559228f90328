"""`scan`, `while_loop` and `cond`, as JAX has them."""

from collections.abc import Callable, Sequence
from typing import Any

from snell.errors import ArgumentError, DTypeError
from snell.ir import dtypes
from snell.ir.symbolic import Expr
from snell.tensor.base import fail, valid_shape
from snell.tensor.floats import LiveFloat
from snell.tensor.loops import trees
from snell.tensor.loops.records import Cond, Scan, While, graph_of
from snell.tensor.loops.recurrences.forms import in_rival_forms
from snell.tensor.loops.subgraph import Subgraph
from snell.tensor.ops.arithmetic import result_type
from snell.tensor.surface import aliases
from snell.tensor.surface.boundary import new_tensor
from snell.tensor.tensor import Tensor


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: Any = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """The last carry and the stacked `y` of `carry, y = step(carry, x)`, for each `x` in `xs`.

    Each of those is a tensor, None, or a tuple, a list or a dict of them. `xs` are sliced along
    their first dim, and without any, `length` gives the number of steps. With `reverse` the steps
    go from the last to the first, and each `y` still lands beside its `x`.
    """
    sequences = [Tensor._tensor(x)._copy() for x in trees.leaves(xs)]
    count, carried = _length(sequences, length), len(trees.leaves(init))
    given: list[Any] = []

    def flat(*params: Tensor) -> list[Any]:
        result = step(_own(init, params), trees.filled(xs, params[carried:]))
        if not isinstance(result, tuple | list) or len(result) != 2:
            fail(f"scan's step must give a pair (carry, y), and gave {result!r}", ArgumentError)
        given[:] = result
        return [*_carries(result[0], init, params), *map(Tensor._tensor, trees.leaves(result[1]))]

    traced, first = _settled(lambda own: Scan.traced(flat, own, sequences), init)
    results = in_rival_forms(traced, first, sequences, count, bool(reverse))
    return _results(init, results), _results(given[1], results[carried:])


def while_loop(test: Callable[[Any], Any], body: Callable[[Any], Any], init: Any) -> Any:
    """Starts with `init`, and does `carry = body(carry)` for as long as `test(carry)` is true."""

    def asked(*carries: Tensor) -> list[Tensor]:
        return [_truth(test(trees.filled(init, carries)), "while_loop's test")]

    def flat(*carries: Tensor) -> list[Tensor]:
        return _carries(body(_own(init, carries)), init, carries)

    def step(_: Tensor, *carries: Tensor) -> list[Tensor]:
        after = advance(*carries, *advance.captures)
        return [*question(*after, *question.captures), *after]

    advance, first = _settled(lambda own: While.traced(flat, own), init)
    if advance.trip is not None:  # it becomes one more carry
        advance.params.append(advance.trip)
        advance.outputs.append(advance.trip + 1)
        first.append(Tensor._tensor(0))
    question = Subgraph(asked, [(x.shape, x) for x in first], graph_of(*first) or advance.graph)
    loop = While(step, [*question(*first, *question.captures), *first])
    return _results(init, loop.results[1:])


def cond(p: Any, yes: Callable[..., Any], no: Callable[..., Any], *operands: Any) -> Any:
    """`yes(*operands)` if `p` is true, and else `no(*operands)`. A call runs only one of them."""
    test, given = _truth(p, "cond's predicate"), []
    tensors = trees.filled(operands, map(Tensor._tensor, trees.leaves(operands)))

    def traced(branch: Callable[..., Any]) -> Subgraph:
        def flat() -> list[Tensor]:
            given.append(branch(*tensors))
            if (found := trees.matched(given[-1], given[0])) is None:
                fail(f"cond's branches give different structures: {given[0]!r} and {given[1]!r}")
            values.append(found)
            return [Tensor._tensor(x) for x in found]

        return Subgraph(flat, (), graph_of(test, *trees.leaves(tensors)))

    values: list[list[Any]] = []
    branches = traced(yes), traced(no)
    for place, pair in enumerate(zip(*(x.outputs for x in branches), strict=True)):
        own = [x[place] if _is_number(x[place]) else y for x, y in zip(values, pair, strict=True)]
        for branch, value in zip(branches, own, strict=True):
            if _is_number(value):
                branch.outputs[place] = Tensor._tensor(value, result_type(own))
        a, b = (x.outputs[place] for x in branches)
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            fail(f"cond's branches must agree in shape and dtype, and give {a} and {b}")
    return _results(given[0], Cond(test, *branches).results)


def _own(init: Any, carries: Sequence[Tensor]) -> Any:
    """A step may write its carries in place, and the first ones stay as they were."""
    return trees.filled(init, map(aliases.writable, carries))


def _results(tree: Any, tensors: Sequence[Tensor]) -> Any:
    """As tensors of the user's own, since the record keeps these."""
    return trees.filled(tree, map(new_tensor, tensors))


def _length(xs: Sequence[Tensor], given: Any) -> Expr:
    if any(not x.ndim for x in xs):
        fail("scan slices its inputs along their first dim, and one of them is a scalar")
    lengths = [x._shape[0] for x in xs]
    if given is not None:
        lengths += valid_shape([given])[0]
    if not lengths:
        fail("scan needs xs to slice, or else a length", ArgumentError)
    if len(set(lengths)) > 1:
        found = " and ".join(map(str, dict.fromkeys(lengths)))
        fail(f"scan's inputs must have one length, and have {found}")
    return lengths[0]


def _is_number(value: Any) -> bool:
    return type(value) in (bool, int, float, LiveFloat, Expr)


def _truth(value: Any, what: str) -> Tensor:
    found = Tensor._tensor(value)
    if found.numel() != 1:
        fail(f"{what} must be one value, and has shape {found.shape}: use any() or all()")
    if found.dtype.is_float:
        fail(f"{what} must be a bool or an integer, not {found.dtype}", DTypeError)
    return found.reshape(()).to(dtypes.boolean)._copy()


def _carries(carry: Any, init: Any, params: Sequence[Tensor]) -> list[Tensor]:
    """A number takes the dtype of the carry that it follows, as it would in arithmetic."""
    found = trees.matched(carry, init)
    if found is None:
        before = trees.filled(init, params)
        fail(f"a loop's carry must keep its structure, and goes from {before!r} to {carry!r}")
    return [
        Tensor._tensor(x, result_type([x, param]) if _is_number(x) else None)
        for x, param in zip(found, params, strict=False)
    ]


def _settled(trace: Callable[[list[Tensor]], Subgraph], init: Any) -> tuple[Subgraph, list[Tensor]]:
    """The body and the first carries. A number among those takes the dtype that the body gives."""
    given = trees.leaves(init)
    first = [Tensor._tensor(x)._copy() for x in given]
    for _ in range(len(given) + 1):
        traced, before = trace(first), [x.dtype for x in first]
        for place, (value, after) in enumerate(zip(given, traced.outputs, strict=False)):
            if _is_number(value):
                first[place] = Tensor._tensor(value, result_type([value, after]))
        if [x.dtype for x in first] == before:
            break
    for a, b in zip(first, traced.outputs, strict=False):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            fail(f"a loop's carry must keep its shape and dtype, and goes from {a} to {b}")
    return traced, first
