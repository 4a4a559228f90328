"""What every tensor has: a node, the graph that it belongs to, and a way to make more nodes."""

from __future__ import annotations

import itertools
import operator
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

from snell.errors import DTypeError, GraphError, ShapeError, SnellError
from snell.ir import dtypes
from snell.ir.dtypes import DType, Scalar
from snell.ir.graph import Guard, Node, Op
from snell.ir.symbolic import Expr, Shape, Size, as_expr, at_most, product

_PACKAGE = os.path.dirname(os.path.dirname(__file__))  # noqa: PTH120
_FOLDER = _PACKAGE + os.sep
_LIBRARIES = "tensor", "nn", "autograd", "optim", "fft", "linalg", "quantisation"
_OURS = (_FOLDER + "__init__.py", *(_FOLDER + name + os.sep for name in _LIBRARIES))
_SERIALS = itertools.count(1)
MOST_ELEMENTS = 1 << 62
_BUILT_IN: dict[object, DType] = {bool: dtypes.boolean, int: dtypes.i64, float: dtypes.f64}
ORIGIN = ContextVar("origin", default="")  # set while another library's trace is translated


def users_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    return frame


def origin() -> str:
    """The line of the user's code that is running."""
    if given := ORIGIN.get():
        return given
    frame = users_frame()
    return f"at {frame.f_code.co_filename}:{frame.f_lineno}, in {frame.f_code.co_name}"


def is_snells(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_FOLDER)


def fail(message: str, kind: type[SnellError] = ShapeError) -> NoReturn:
    raise kind(f"{message}\n  {origin()}")


def at_least(large: Size, small: Size, problem: str) -> tuple[Guard, ...]:
    """Requires large >= small: now if the ranges settle it, and else at each call."""
    slack = as_expr(large) - small
    if slack.hi < 0:
        fail(problem)
    return () if at_most(small, large) else (Guard(slack, f"{problem}\n  {origin()}"),)


def as_size(value: Any) -> Expr:
    try:
        return value if isinstance(value, Expr) else as_expr(operator.index(value))
    except TypeError:
        fail(f"a size is a whole number or a dim, not {value!r}")


def as_shape(sizes: Any) -> Shape:
    """From either `f(2, 3)` or `f((2, 3))`."""
    nested = len(sizes) == 1 and isinstance(sizes[0], Sequence)
    return tuple(map(as_size, sizes[0] if nested else sizes))


def valid_shape(sizes: Any) -> tuple[Shape, tuple[Guard, ...]]:
    shape = as_shape([sizes])
    if product(shape).hi >= MOST_ELEMENTS:
        fail(f"shape {shape} has more elements than 64-bit addresses can count")
    problem = f"shape {shape} has a negative size"
    return shape, tuple(
        guard for size in shape if size.lo < 0 for guard in at_least(size, 0, problem)
    )


def is_torch_dtype(value: object) -> bool:
    return type(value).__name__ == "dtype" and type(value).__module__ == "torch"


def is_symbol(value: object) -> bool:
    """Whether it is a tensor of snell's, of any kind."""
    return hasattr(type(value), "graph") and type(value).__module__.startswith("snell.")


def as_dtype(value: object) -> DType:
    """From one of snell's or of PyTorch's, or from `bool`, `int` or `float` as in PyTorch."""
    if isinstance(value, DType):
        return value
    if isinstance(value, type) and value in _BUILT_IN:
        return _BUILT_IN[value]
    for dtype in dtypes.DTYPES:
        if dtype == value:
            return dtype
    fail(f"a dtype is one of snell's, such as snell.f32, not {value!r}", DTypeError)


class Definition(NamedTuple):
    """How a tensor is made. `Op` lists each operation's `args` and `attrs`."""

    op: Op
    args: tuple[Any, ...]
    attrs: tuple[Any, ...]


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class _Twin(Node):
    """A copy of a node, which is computed as that node is but has another definition."""

    definition: Callable[[Any], Definition] | None = None  # of the tensor that has this node
    original: Node | None = None


class Base:
    __slots__ = ("__weakref__", "_alias", "_graph", "_node")
    __array_ufunc__ = None  # so that `array + tensor` comes to us

    __torch_function__: ClassVar[Any]  # which `interop` gives it

    def __init__(self, node: Node, graph: object) -> None:
        self._node, self._graph = node, graph  # a constant has no graph, and can join any
        self._alias: Any = None  # its place in memory, once it has a view or has been written

    def _copy(self) -> Self:
        """Of the same node. A write to either leaves the other as it is."""
        return type(self)(self._node, self._graph)

    @classmethod
    def _make(
        cls,
        op: Op,
        args: Sequence[Base],
        shape: Shape,
        dtype: DType,
        attrs: Iterable[Any] = (),
        guards: tuple[Guard, ...] = (),
        graph: object = None,
    ) -> Self:
        for arg in args:
            if graph is not None and arg._graph is not None and arg._graph is not graph:
                fail("these tensors belong to different graphs", GraphError)
            graph = graph if arg._graph is None else arg._graph
        nodes = tuple(arg._node for arg in args)
        return cls(
            Node(op, nodes, shape, dtype, tuple(attrs), origin(), next(_SERIALS), guards), graph
        )

    def _unary(
        self, op: Op, *attrs: Any, shape: Shape | None = None, guards: tuple[Guard, ...] = ()
    ) -> Self:
        return self._make(
            op, [self], self._shape if shape is None else shape, self.dtype, attrs, guards
        )

    @classmethod
    def _const(cls, value: Scalar, dtype: DType, shape: Shape = ()) -> Self:
        if not dtype.is_float and isinstance(value, float) and not abs(value) < float("inf"):
            fail(f"{value} can't be an {dtype}", DTypeError)
        return cls._make(Op.CONST, (), shape, dtype, [dtype.convert(value)])

    @classmethod
    def _iota(cls, count: Expr, start: Size = 0) -> Self:
        return cls._make(Op.IOTA, (), (count,), dtypes.i64, [as_expr(start)])

    def _as_if(self, formula: Callable[[], Base] | None) -> Self:
        """These values, defined as those of a plainer formula, which may differ by a constant.

        Bit tricks, special cases and ties make a value exact, and its slope wrong.
        """
        return self._defined(formula and (lambda _: Definition(Op.CAST, (formula(),), (None,))))

    def _with_slope(self, x: Self, slope: Callable[[Self], Self]) -> Self:
        """These values of a function of `x`, defined by their tangent: `x` times a given factor.

        `slope` makes that factor from the result, so it has derivatives of its own. Where a
        function saturates, the steps of its formula have slopes that overflow or cancel.
        """
        return self._defined(lambda result: Definition(Op.MUL, (x,), (slope(result),)))

    def _defined(self, definition: Callable[[Self], Definition] | None) -> Self:
        own = self._node
        parts = own.op, own.args, own.shape, own.dtype, own.attrs, own.origin
        return type(self)(_Twin(*parts, next(_SERIALS), own.guards, definition, own), self._graph)

    def detach(self) -> Self:
        """The same values, with no `definition`: no gradient flows through them."""
        return self._as_if(None)

    @property
    def definition(self) -> Definition | None:
        """The primitive or view that gives this tensor, for transforms such as `autograd`."""
        node = self._node
        if not isinstance(node, _Twin):
            args = tuple(type(self)(arg, self._graph) for arg in node.args)
            return Definition(node.op, args, node.attrs)
        return node.definition(self) if node.definition else None

    @property
    def serial(self) -> int:
        """Tells this value from every other. One that is made later has a higher number."""
        return self._node.serial

    @property
    def graph(self) -> Any:
        """The `Graph` that it belongs to. A constant has none, and can join any."""
        return self._graph

    @property
    def _shape(self) -> Shape:
        return self._node.shape

    def _dim(self, dim: int, extra: int = 0) -> int:
        """A dim counted from the front. As in PyTorch, a scalar answers to 0 and -1."""
        count = max(self.ndim + extra, 1)
        if not hasattr(dim, "__index__") or type(dim) is bool or not -count <= dim < count:
            fail(f"dim {dim!r} is out of range for shape {self.shape}")
        return operator.index(dim) % count

    @property
    def shape(self) -> tuple[Any, ...]:
        """Each size is an int, or an expression in the graph's dims."""
        return tuple(size if size.leaves else size.lo for size in self._shape)

    @property
    def dtype(self) -> DType:
        return self._node.dtype

    @property
    def ndim(self) -> int:
        return len(self._shape)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[self._dim(dim)]

    def numel(self) -> Any:
        count = product(self._shape)
        return count if count.leaves else count.lo

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}{list(self.shape)})"

    def __bool__(self) -> bool:
        fail("a tensor has no value while its graph is being built: use snell.where", GraphError)
