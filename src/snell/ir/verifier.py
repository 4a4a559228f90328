"""The verifier: checks that a graph, whoever wrote it, is safe to compile and run.

Kernels check only the indices that they load. For the rest the compiler relies on each node's shape
following from its arguments, and on each view staying inside its source. A condition that the dims'
ranges don't settle becomes a guard, so safety never rests on the guards that a file brings.
"""

import math
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce

from snell.ir import dtypes
from snell.ir.bodies import Body, results
from snell.ir.graph import (
    CONTROL,
    ELEMENTWISE,
    FLOAT_FUNCTIONS,
    REDUCTIONS,
    SOURCES,
    VIEWS,
    Combiner,
    Function,
    Guard,
    Node,
    Op,
)
from snell.ir.symbolic import Expr, Shape, at_most, maximum, minimum, product

MOST_ELEMENTS = 1 << 62  # of any node, so that addresses fit in 64 bits
MOST_STORED = 1 << 40  # elements of a weight or a state
UNSAFE = "the program's file has a size or a view that is out of range"
_ARGUMENTS = {
    **dict.fromkeys((*SOURCES, Op.CONST, Op.IOTA), 0),
    **dict.fromkeys((*FLOAT_FUNCTIONS, *VIEWS, *REDUCTIONS, Op.SCAN, Op.CAST, Op.BITCAST), 1),
    **dict.fromkeys((Op.ADD, Op.MUL, Op.DIV, Op.MOD, Op.AND, Op.LESS_THAN), 2),
    Op.SELECT: 3,
}


def verify(function: Function, lengths: Shape = ()) -> list[Expr]:
    """Raise ValueError unless each node follows its arguments, and fits them.

    It gives the slacks that depend on dims, which only a call can show not to be negative.
    `lengths` are those of the loops that it is in.
    """
    if not function.results and not isinstance(function, Body):
        raise ValueError("expected an output or an update, and found none")
    names = [node.name for node in function.nodes if node.op in SOURCES]
    names += [dim.name for dim in function.dims]
    if len(set(names)) < len(names):
        found = reprlib.repr(names)
        raise ValueError(f"expected sources and dims with names of their own, and found {found}")
    seen: set[Node] = set()
    unsettled = []
    for number, node in enumerate(function.nodes):
        if not (seen.issuperset(node.args) and _is_well_formed(node)):
            raise ValueError(f"node {number}, {described(node)}, is ill-formed")
        slacks = [slack for slack in _slacks(node, lengths) if slack.lo < 0]
        if any(slack.is_constant for slack in slacks):
            raise ValueError(f"node {number}, {described(node)}, is out of range or too large")
        inner = (*lengths, node.attrs[0]) if node.op is Op.LOOP else lengths
        unsettled += slacks + [slack for body in node.bodies for slack in verify(body, inner)]
        seen.add(node)
    if any(x.op in CONTROL for x in (*function.outputs.values(), *function.updates.values())):
        raise ValueError("a loop or a branch has no value but its results")
    for old, new in function.updates.items():
        if (old.op, old.shape, old.dtype) != (Op.STATE, new.shape, new.dtype):
            raise ValueError(f"{described(new)} can't be the update of {described(old)}")
    return list(dict.fromkeys(unsettled))


def guarded(function: Function) -> Function:
    """The function with the guards that make it safe. Raises ValueError if none could."""
    known = {guard.slack for guard in function.guards}
    added = [Guard(slack, UNSAFE) for slack in verify(function) if slack not in known]
    return replace(function, guards=(*function.guards, *added))


def unguarded(function: Function) -> Function:
    """Without the guards that `guarded` added."""
    return replace(function, guards=tuple(x for x in function.guards if x.message != UNSAFE))


def described(node: Node) -> str:
    args = ", ".join(f"{arg.dtype}{list(arg.shape)}" for arg in node.args)
    return ascii(f"{node.dtype}{list(node.shape)} = {node.op.name}({args})"[:200])


def _is_well_formed(node: Node) -> bool:
    controls = [arg for arg in node.args if arg.op in CONTROL]
    if node.op is Op.RESULT and len(controls) == len(node.args) == 1:
        return _forms([node]) == _forms(x for x in results(*controls) if x.attrs == node.attrs)
    if controls or node.op in CONTROL:
        return not controls and _fits_its_bodies(node)
    return _takes_its_arguments(node) and _has_its_shape(node) and _has_its_dtype(node)


def _forms(nodes: Iterable[Node]) -> list[tuple[Shape, dtypes.DType]]:
    return [(node.shape, node.dtype) for node in nodes]


def _fits_its_bodies(node: Node) -> bool:
    given, outputs = _forms(node.args), _forms(node.bodies[0].outputs.values())
    has_test = given[:1] == [((), dtypes.boolean)]
    match node.op, node.attrs:
        case Op.COND, (_, other):
            fits = has_test and outputs == _forms(other.outputs.values())
            given = given[1:]
        case Op.WHILE, _:
            fits = has_test and bool(outputs) and outputs == given[: len(outputs)]
        case _, (length, carried, sliced, _, _):
            xs = given[carried : carried + sliced]
            fits = 0 <= carried <= len(given) and outputs[:carried] == given[:carried]
            fits &= len(xs) == sliced and all(shape[:1] == (length,) for shape, _ in xs)
            given[carried : carried + sliced] = [(shape[1:], dtype) for shape, dtype in xs]
    sources = ([x for x in body.nodes if x.op in SOURCES] for body in node.bodies)
    return fits and all(_forms(x) == given and all(y.op is Op.INPUT for y in x) for x in sources)


def _takes_its_arguments(node: Node) -> bool:
    if node.op in (Op.GATHER, Op.SCATTER):
        first_index = 1 if node.op is Op.GATHER else 2
        indices = node.args[first_index:]
        return bool(indices) and all(index.dtype.is_integer for index in indices)
    if node.op is Op.EITHER:
        return 1 < len(node.args) == len(set(node.attrs[1:])) == len(node.attrs) - 1
    return len(node.args) == _ARGUMENTS.get(node.op)


def _has_its_shape(node: Node) -> bool:
    shape, shapes = node.shape, [arg.shape for arg in node.args]
    source = shapes[0] if shapes else ()
    axes = range(len(source))
    match node.op, node.attrs:
        case Op.IOTA, _:
            return len(shape) == 1
        case Op.SUM_REDUCE | Op.MAX_REDUCE, dims:
            in_order = list(dims) == [dim for dim in axes if dim in dims]
            return bool(dims) and in_order and shape == _without(source, dims)
        case Op.SCAN, (dim, _):
            return dim in axes and shape == source
        case Op.GATHER, _:
            return shapes[1:] == [shape] * len(source)
        case Op.SCATTER, _:
            return shape == source and shapes[2:] == [shapes[1]] * len(source)
        case Op.RESHAPE, _:
            return product(source) == product(shape)
        case Op.PERMUTE, order:
            return sorted(order) == list(axes) and shape == tuple(source[dim] for dim in order)
        case Op.EXPAND, _:
            pairs = zip(source, shape, strict=False)
            return len(shape) == len(source) and all(old in (1, new) for old, new in pairs)
        case Op.SLICE, (dim, _, step):
            return step != 0 and _differ_only_in(dim, shape, source)
        case Op.PAD, (dim, _, _):
            return _differ_only_in(dim, shape, source)
        case Op.WINDOW, (dim, step):
            return step > 0 and _differ_only_in(dim, shape[:-1], source)
    return node.op in {*SOURCES, *ELEMENTWISE, Op.CONST, Op.EITHER} and all(
        x == shape for x in shapes
    )


def _without(shape: Shape, dims: Sequence[int]) -> Shape:
    return tuple(size for dim, size in enumerate(shape) if dim not in dims)


def _differ_only_in(dim: int, a: Shape, b: Shape) -> bool:
    return 0 <= dim < len(a) == len(b) and _without(a, [dim]) == _without(b, [dim])


def _has_its_dtype(node: Node) -> bool:
    dtype, given = node.dtype, [arg.dtype for arg in node.args]
    match node.op:
        case Op.LESS_THAN:
            return dtype == dtypes.boolean and given[0] == given[1]
        case Op.SELECT:
            return given == [dtypes.boolean, dtype, dtype]
        case Op.CAST:
            return given[0].is_float or node.attrs == (None,)
        case Op.BITCAST:
            return given[0].bits == dtype.bits
        case Op.GATHER:
            return given[0] == dtype
    operands = given[:2] if node.op is Op.SCATTER else given
    return all(x == dtype for x in operands) and _is_defined(node)


def _is_defined(node: Node) -> bool:
    """Whether the operation has a meaning for this dtype and these attributes."""
    if node.op in FLOAT_FUNCTIONS and not node.dtype.is_float:
        return False
    is_bool = node.dtype == dtypes.boolean
    match node.op, node.attrs:
        case Op.IOTA, _:
            return node.dtype == dtypes.i64
        case Op.SIN, (turns,):
            return turns in range(4)
        case Op.AND, _:
            return not node.dtype.is_float
        case Op.DIV | Op.MOD | Op.SUM_REDUCE, _:
            return not is_bool
        case (Op.SCAN, (_, None | Combiner.ANY)) | (Op.SCATTER, (Combiner.PRODUCT,)):
            return False
        case Op.SCAN | Op.SCATTER, (*_, Combiner() as combiner) if combiner is not Combiner.ANY:
            is_wide = node.op is Op.SCAN or node.dtype == dtypes.widened(node.dtype)
            return is_wide and (combiner is Combiner.MAX or not is_bool)
    return True


def _slacks(node: Node, lengths: Shape = ()) -> Iterator[Expr]:
    """What may not be negative, if the node is to stay within its arguments and its addresses."""
    shape, source = node.shape, node.args[0].shape if node.args else ()
    for size in (*shape, *(x for x in node.attrs if isinstance(x, Expr))):
        yield from (divisor - 1 for divisor in _divisors(size))
    yield from shape
    most = MOST_STORED if node.op in (Op.WEIGHT, Op.STATE) else MOST_ELEMENTS
    if math.prod(max(size.hi, 1) for size in shape) > most:
        yield most - product(maximum(size, 1) for size in shape)
    match node.op, node.attrs:
        case Op.LOOP, (length, *_):
            yield length
            yield from (slack for result in results(node) for slack in _slacks(result))
        case Op.IOTA, (start,):
            yield dtypes.i64.range[1] - (start + shape[0] - 1)
        case Op.SLICE, (dim, start, step):
            ends = start, start + (shape[dim] - 1) * step
            low, high = ends if step > 0 else ends[::-1]
            yield from _unless_empty([shape[dim]], low, source[dim] - 1 - high)
        case Op.PAD, (dim, before, _):
            yield from (before, shape[dim] - before - source[dim])
        case Op.WINDOW, (dim, step):
            end = (shape[dim] - 1) * step + shape[-1]
            yield from _unless_empty([shape[dim], shape[-1]], source[dim] - end)
        case Op.GATHER | Op.SCATTER, _:  # a GPU reads at 0 in place of a bad index
            steps = *lengths, *node.args[-1].shape
            yield from _unless_empty(steps, *(size - 1 for size in source))


def _unless_empty(sizes: Sequence[Expr], *slacks: Expr) -> Iterator[Expr]:
    for slack in (x for x in slacks if not at_most(0, x)):
        may_be_zero = [size for size in sizes if size.lo < 1]
        yield maximum(slack, -reduce(minimum, may_be_zero)) if may_be_zero else slack


def _divisors(size: Expr) -> Iterator[Expr]:
    for part in size.compounds:
        yield from (*_divisors(part.a), *_divisors(part.b))
        if part.op in ("//", "%"):
            yield part.b
