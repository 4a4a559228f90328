"""The values of small tensors, as far as they are known before a call.

A file computes its shapes with the operators that compute its data. They are translated as any
others are, and this interprets the primitives that come of them, with sizes as elements. So no
operator needs a second rule for shapes.
"""

from collections.abc import Callable
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np

from snell.errors import SnellError
from snell.ir import reference
from snell.ir.dtypes import Array
from snell.ir.graph import ELEMENTWISE, REDUCTIONS, VIEWS, Node, Op, Rounding
from snell.ir.symbolic import Expr, as_expr, at_most, maximum, minimum
from snell.onnx.sizes.dims import Dims
from snell.tensor import closing

FEW = 256  # elements of a tensor that is worth evaluating
FINEST = 1 << 10  # denominator of a float by which a size is scaled. Finer ones may be rounded
UNKNOWN = ...  # an element that depends on data, or on a guard that wasn't asked for


class Real:
    """A float that is made from a size."""

    def __init__(self, top: Expr, bottom: int = 1) -> None:
        self.top, self.bottom = top, bottom


def is_small(node: Node) -> bool:
    count = 1
    for size in node.shape:
        count *= FEW + 1 if size.leaves else size.lo
    return count <= FEW


def is_settled(values: Array) -> bool:
    return values.dtype != object or not any(x is UNKNOWN for x in values.flat)


class Evaluator:
    """An array of objects has sizes or unknowns among its numbers.

    `read` gives the values of an input, if it has an example, and specialises on them.
    """

    def __init__(self, dims: Dims, read: Callable[[Node], Array | None]) -> None:
        self.dims, self.read = dims, read
        self._known: dict[Node, Array | None] = {}  # without a guard
        self._forced: dict[Node, Array | None] = {}
        self._is_forcing = False

    def peek(self, node: Node) -> Array | None:
        """What follows from constants and from the ranges of dims."""
        return self._walk(node, self._known) if is_small(node) else None

    def suppose(self, node: Node, values: Array) -> None:
        """What is known of an input."""
        self._known[node] = values

    def remember(self, node: Node, values: Array) -> None:
        self._known[node] = self._forced[node] = values

    def forget_guards(self) -> None:
        self._forced = {node: x for node, x in self._forced.items() if node.op is Op.INPUT}

    def force(self, node: Node) -> Array | None:
        """It may assume things of the dims, and specialise on inputs."""
        if (values := self.peek(node)) is not None and is_settled(values):
            return values
        if node.op is Op.INPUT and node not in self._forced:  # whatever its size
            self._forced[node] = self.read(node)
        self._is_forcing = True
        try:
            return self._walk(node, self._forced)
        finally:
            self._is_forcing = False

    def _walk(self, root: Node, found: dict[Node, Array | None]) -> Array | None:
        pending = [root]
        while pending:
            node = pending[-1]
            if node in found:
                pending.pop()
            elif self._is_opaque(node):
                found[node] = _unknown(node)
            elif missing := [x for x in node.args if x not in found]:
                pending += missing
            else:
                found[node] = self._node(node, [found[x] for x in node.args])
        return found[root]

    def _is_opaque(self, node: Node) -> bool:
        if node.bodies or node.op in (Op.STATE, Op.RESULT, Op.EITHER):
            return True
        is_fixed = not any(x.leaves for x in node.shape)
        if not self._is_forcing or not is_fixed:
            return not is_small(node)
        # To specialise on data, and not on a shape or an axis, would compile at every call.
        is_arithmetic = is_small(node) and node.op not in (*REDUCTIONS, Op.SCAN)
        return not is_arithmetic and any(x.op is Op.INPUT for x in closing.ancestry([node]))

    def _node(self, node: Node, args: list[Any]) -> Array | None:
        if node.op is Op.INPUT:
            found = self.read(node) if self._is_forcing else None
            return self._known.get(node, _unknown(node)) if found is None else found
        if node.op is Op.WEIGHT:
            return np.asarray(node.attrs[1])
        if any(x is None for x in args):
            return _unknown(node)
        shape = tuple(size.lo for size in node.shape)
        if node.op is Op.IOTA and node.attrs[0].leaves:
            return _array([node.attrs[0] + n for n in range(shape[0])], node)
        if any(isinstance(x, Expr) and x.leaves for x in node.attrs):
            return _unknown(node)
        attrs = [x.lo if isinstance(x, Expr) else x for x in node.attrs]
        symbolic = [x.dtype == object for x in args]
        if node.op in ELEMENTWISE and any(symbolic):
            columns = zip(*(x.ravel().tolist() for x in args), strict=True)
            return _array([self._element(node, *own) for own in columns], node)
        if node.op in REDUCTIONS and any(symbolic):
            return self._reduced(node, args[0], attrs)
        moves = node.op in VIEWS or (node.op is Op.GATHER and not any(symbolic[1:]))
        if any(symbolic) and not moves:
            return _unknown(node)
        try:
            with np.errstate(all="ignore"):
                values = np.asarray(reference.evaluate(node, args, shape, attrs, {}), order="C")
        except SnellError:  # such as a bad index, which only matters if a call needs the value
            return _unknown(node)
        if values.dtype == object or any(symbolic):
            return _array(values.ravel().tolist(), node)
        return values.astype(node.dtype.numpy)

    def _reduced(self, node: Node, x: Array, dims: list[int]) -> Array | None:
        if not node.dtype.is_integer or not is_settled(x) or not x.size:
            return _unknown(node)
        rows = np.moveaxis(x, dims, range(-len(dims), 0)).reshape(node.bits // node.dtype.bits, -1)
        combine = Expr.__add__ if node.op is Op.SUM_REDUCE else maximum
        return _array([reduce(combine, map(as_expr, row)) for row in rows], node)

    def _element(self, node: Node, *args: Any) -> Any:
        if node.op is Op.SELECT:
            test, yes, no = args
            return self._extreme(node, yes, no) if test is UNKNOWN else yes if test else no
        if node.dtype.kind == "bool" and node.op in (Op.AND, Op.ADD):
            decisive = node.op is Op.ADD  # which is `or`
            if any(x is decisive for x in args):
                return decisive
        if any(x is UNKNOWN for x in args):
            return UNKNOWN
        if not any(isinstance(x, Expr | Real) for x in args):
            arrays = [np.array(x, y.dtype.numpy) for x, y in zip(args, node.args, strict=True)]
            try:
                with np.errstate(all="ignore"):
                    return reference.elementwise(node.op, node.dtype, arrays, node.attrs).item()
            except SnellError:
                return UNKNOWN
        reals = list(map(_real, args))
        if None in reals or (node.dtype.is_float and node.dtype.bits < 32):
            return UNKNOWN
        return self._arithmetic(node, *reals)  # type: ignore[arg-type]

    def _arithmetic(self, node: Node, a: Real, b: Real | None = None) -> Any:
        if b is None:
            return self._cast(node, a) if node.op is Op.CAST else UNKNOWN
        left, right, bottom = a.top * b.bottom, b.top * a.bottom, a.bottom * b.bottom
        match node.op:
            case Op.LESS_THAN:
                return self._at_most(left + (0 if node.attrs[0] else 1), right)
            case Op.ADD:
                result = Real(left + right, bottom)
            case Op.MUL:
                result = Real(a.top * b.top, bottom)
            case Op.DIV if node.dtype.is_float and right.is_constant and right.lo > 0:
                result = Real(left, right.lo)
            case Op.MOD if node.dtype.is_integer and left.lo >= 0 and right.lo > 0:
                result = Real(left % right)
            case Op.DIV | Op.MOD if node.dtype.is_integer and self._at_most(1, right) is True:
                quotient = self._truncated(left, right)
                if quotient is UNKNOWN:
                    return UNKNOWN
                result = Real(quotient if node.op is Op.DIV else left - quotient * right)
            case _:
                return UNKNOWN
        return result if node.dtype.is_float else _wrapped(result.top, node)

    def _cast(self, node: Node, x: Real) -> Any:
        if node.dtype.kind == "bool":
            return self._at_most(1, x.top * x.top)
        (rounding,) = node.attrs
        if x.bottom == 1 or (node.dtype.is_float and not rounding):
            return x if node.dtype.is_float else _wrapped(x.top, node)
        if rounding is Rounding.EVEN:
            return UNKNOWN
        is_floor = rounding is Rounding.FLOOR
        whole = x.top // x.bottom if is_floor else self._truncated(x.top, as_expr(x.bottom))
        if whole is UNKNOWN:
            return UNKNOWN
        return Real(whole) if node.dtype.is_float else _wrapped(whole, node)

    def _truncated(self, top: Expr, bottom: Expr) -> Any:
        # An example may be too short for a model with long strides, so most of the range decides.
        usually = top.hi > -top.lo if len(top.leaves) == 1 else None
        is_positive = self._at_most(0, top, usually)
        if is_positive is UNKNOWN:
            return UNKNOWN
        return top // bottom if is_positive else -(-top // bottom)

    def _at_most(self, a: Expr | int, b: Expr | int, usually: bool | None = None) -> Any:
        if self._is_forcing:
            return self.dims.at_most(a, b, usually)
        return at_most(a, b) or (False if at_most(b, as_expr(a) - 1) else UNKNOWN)

    def _extreme(self, node: Node, yes: Any, no: Any) -> Any:
        """The larger or the smaller of two sizes needs no guard. With real examples it gets one
        all the same, since later operators do better with the size itself."""
        test = node.args[0]
        are_sizes = all(isinstance(x, int | Expr) for x in (yes, no)) and node.dtype.is_integer
        if not are_sizes or test.op is not Op.LESS_THAN or self.dims.are_examples_real:
            return UNKNOWN
        if test.args == node.args[1:]:
            return minimum(yes, no)
        return maximum(yes, no) if test.args == node.args[:0:-1] else UNKNOWN


def _unknown(node: Node) -> Array | None:
    shape = [size.lo for size in node.shape]
    return np.full(shape, UNKNOWN, object) if is_small(node) else None


def _array(items: list[Any], node: Node) -> Array:
    plain = [x.lo if isinstance(x, Expr) and not x.leaves else x for x in items]
    is_numeric = not any(x is UNKNOWN or isinstance(x, Expr | Real) for x in plain)
    values = np.empty(len(plain), node.dtype.numpy if is_numeric else object)
    values[:] = plain
    return values.reshape([size.lo for size in node.shape])


def _real(x: Any) -> Real | None:
    if isinstance(x, Real):
        return x
    if not isinstance(x, float):
        return Real(as_expr(x))
    if not np.isfinite(x) or (exact := Fraction(x)).denominator > FINEST:
        return None
    return Real(as_expr(exact.numerator), exact.denominator)


def _wrapped(size: Expr, node: Node) -> Any:
    """No call has sizes that would wrap in 32 bits, though their maxima might."""
    fits = node.dtype.holds((size.lo, size.hi)) or (
        node.dtype.kind == "int" and node.dtype.bits >= 32
    )
    return size if fits else UNKNOWN
