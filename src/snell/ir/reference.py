"""What each primitive means, in plain NumPy. Everything compiled is tested against this."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from snell.errors import CheckError, DivisionError, OutOfRangeError
from snell.ir import dtypes
from snell.ir.dtypes import Array, DType
from snell.ir.graph import (
    CONTROL,
    ELEMENTWISE,
    REDUCTIONS,
    Combiner,
    Function,
    Node,
    Op,
    Rounding,
    needed,
)
from snell.ir.symbolic import Expr, Var

UFUNCS: dict[Combiner, np.ufunc]
UFUNCS = {Combiner.SUM: np.add, Combiner.MAX: np.maximum, Combiner.PRODUCT: np.multiply}
_ROUNDINGS = {Rounding.EVEN: np.rint, Rounding.FLOOR: np.floor, Rounding.TRUNC: np.trunc}
_FUNCTIONS: dict[Op, Callable[..., Array]] = {
    Op.LOG2: np.log2,
    Op.EXP2: np.exp2,
    Op.SQRT: np.sqrt,
    Op.RECIP: np.reciprocal,
    Op.ADD: np.add,
    Op.MUL: np.multiply,
    Op.DIV: np.divide,
    Op.MOD: np.fmod,
    Op.AND: np.bitwise_and,
    Op.SELECT: np.where,
}


def interpret(
    function: Function,
    sources: Mapping[str, Array],
    dims: Mapping[Var, int],
    poll: Callable[[], None] = lambda: None,
) -> dict[Node, Array]:
    """The value of each output and each update, given the arrays of inputs, weights and state.

    `poll` is called before each trip of a loop, and may raise to end it.
    """

    def run(body: Function, args: Sequence[Array]) -> list[Array]:
        poll()
        given = {node.name: x for node, x in zip(body.sources(Op.INPUT), args, strict=True)}
        found = interpret(body, given, dims, poll)
        return [found[node] for node in body.outputs.values()]

    values: dict[Node, Any] = {}
    nodes, results = needed(function.nodes, function.results), set(function.results)
    last_reader = {arg: node for node in nodes for arg in node.args}
    for node in nodes:
        shape = tuple(size.evaluate(dims) for size in node.shape)
        attrs = [x.evaluate(dims) if isinstance(x, Expr) else x for x in node.attrs]
        args = [values[arg] for arg in node.args]
        if node.op in CONTROL:
            values[node] = _control(args, attrs, run)
        else:
            with np.errstate(all="ignore"):
                value = evaluate(node, args, shape, attrs, sources)
                values[node] = np.asarray(value).astype(node.dtype.numpy, copy=False)
        for arg in set(node.args) - results:
            if last_reader[arg] is node:
                del values[arg]
    return values


def _control(args: list[Array], attrs: list[Any], run: Callable[..., list[Array]]) -> list[Any]:
    match attrs:
        case [yes, no]:
            return run(yes if args[0] else no, args[1:])
        case [body]:
            carries, captured = args[: len(body.outputs)], args[len(body.outputs) :]
            while carries[0]:
                carries = run(body, carries + captured)
            return carries
    length, carried, sliced, is_reversed, body = attrs
    carries, xs, captured = args[:carried], args[carried:][:sliced], args[carried + sliced :]
    order, rows = -1 if is_reversed else 1, []
    for step in range(length)[::order]:
        outputs = run(body, [*carries, *(x[step] for x in xs), *captured])
        carries = outputs[:carried]
        rows.append(outputs[carried:])
    stacks = [[row[n] for row in rows[::order]] for n in range(len(body.outputs) - carried)]
    return [*carries, *stacks]


def elementwise(op: Op, dtype: DType, args: Sequence[Array], attrs: Sequence[Any]) -> Array:
    """One element-wise primitive, computed wide and rounded once to `dtype`."""
    if op is Op.BITCAST:
        return args[0].view(dtype.numpy)
    args = [_widen(arg) for arg in args]
    match op:
        case Op.CAST:
            result = _cast(args[0], dtype, attrs[0])
        case Op.LESS_THAN:
            result = np.less_equal(*args) if attrs[0] else np.less(*args)
        case Op.SIN:
            result = (np.cos if attrs[0] % 2 else np.sin)(args[0]) * (1 - (attrs[0] & 2))
        case Op.DIV | Op.MOD if not dtype.is_float:
            if np.broadcast(*args).size and not args[1].all():
                raise DivisionError("integer division by zero")
            remainder = np.fmod(*args)
            result = remainder if op is Op.MOD else (args[0] - remainder) // args[1]
        case _:
            result = _FUNCTIONS[op](*args)
    return np.asarray(result).astype(dtype.numpy, copy=False)


def _widen(x: Array) -> Array:
    return x.astype(dtypes.widened(dtypes.from_numpy(x.dtype)).numpy, copy=False)


def _cast(x: Array, dtype: DType, rounding: Rounding | None) -> Array:
    x = x if rounding is None else _ROUNDINGS[rounding](x)
    if x.dtype.kind == "f" and dtype.is_integer:
        # What doesn't fit, NaN included, becomes the lowest i32 or i64. Narrower types then wrap.
        through = dtypes.i32 if dtypes.i32.holds(dtype.range) else dtypes.i64
        limit = -float(through.range[0])
        x = np.where(x >= limit, x - 2 * limit, x) if dtype == dtypes.u64 else x
        x = np.where(abs(x) < limit, x, -limit).astype(through.numpy)
    x = x.astype(dtypes.widened(dtype).numpy)
    return x & dtype.range[1] if dtype.is_field else x


def _checked(index: Sequence[Array], source: Array, node: Node) -> tuple[Array, ...]:
    for values, size in zip(index, source.shape, strict=True):
        bad = values[(values < 0) | (values >= size)]
        if bad.size and bad[0] in node.attrs:
            raise CheckError(node.origin)
        if bad.size:
            raise OutOfRangeError(
                f"index {bad[0]} is out of range for size {size}\n  {node.origin}"
            )
    return tuple(values.astype(np.intp) for values in index)


def evaluate(
    node: Node,
    args: list[Array],
    shape: tuple[int, ...],
    attrs: list[Any],
    sources: Mapping[str, Array],
) -> Any:
    if node.op in ELEMENTWISE:
        return elementwise(node.op, node.dtype, args, attrs)
    exact = np.float64 if node.dtype.is_float else dtypes.widened(node.dtype).numpy
    match node.op, args, attrs:
        case Op.INPUT | Op.WEIGHT | Op.STATE, _, [name, *_]:
            return sources[name]
        case Op.RESULT, [results], [place]:
            return np.reshape(results[place], shape)
        case Op.CONST, _, [value]:
            return np.broadcast_to(np.array(value, exact).astype(node.dtype.numpy), shape)
        case Op.IOTA, _, [start]:
            return np.arange(start, start + shape[0])
        case Op.SUM_REDUCE | Op.MAX_REDUCE, [x], dims:
            combiner = REDUCTIONS[node.op]
            first = combiner.identity(node.dtype)
            return UFUNCS[combiner].reduce(_widen(x), tuple(dims), exact, initial=first)
        case Op.SCAN, [x], [dim, combiner]:
            return UFUNCS[combiner].accumulate(_widen(x), dim, exact)
        case Op.GATHER, [x, *index], _:
            return x[_checked(index, x, node)]
        case Op.SCATTER, [base, values, *index], [combiner]:
            result, where = base.copy(), tuple(x.ravel() for x in _checked(index, base, node))
            if combiner in (None, Combiner.ANY):
                result[where] = values.ravel()
            else:
                UFUNCS[combiner].at(result, where, values.ravel())
            return result
        case Op.RESHAPE, [x], _:
            return x.reshape(shape)
        case Op.PERMUTE, [x], order:
            return x.transpose(order)
        case Op.EXPAND, [x], _:
            return np.broadcast_to(x, shape)
        case Op.SLICE, [x], [dim, start, step]:
            return x.take(start + step * np.arange(shape[dim]), dim)
        case Op.PAD, [x], [dim, before, value]:
            result = np.full(shape, value, exact).astype(x.dtype)
            result[(slice(None),) * dim + (slice(before, before + x.shape[dim]),)] = x
            return result
        case Op.WINDOW, [x], [dim, step]:
            windows = step * np.arange(shape[dim])[:, None] + np.arange(shape[-1])
            return np.moveaxis(x.take(windows, dim), dim + 1, -1)
    raise NotImplementedError(node.op)
