"""Casts, type promotion, operators and comparisons, with PyTorch's rules."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import reduce
from typing import Any, Protocol, Self

import numpy as np

from snell.errors import ArgumentError, DTypeError
from snell.ir import dtypes
from snell.ir.dtypes import DType, boolean, f32, i64, widened
from snell.ir.graph import Node, Op, Rounding
from snell.ir.symbolic import Expr, Shape, as_expr
from snell.runtime import arrays
from snell.tensor.base import Base, as_dtype, fail, valid_shape
from snell.tensor.floats import LiveFloat
from snell.tensor.ops.views import ONE, Views, broadcast_shapes
from snell.tensor.triangles import Triangle, triangle_of

Operand = Any  # a tensor, a number, an array, or an expression in the graph's dims
_CATEGORIES = {"bool": 0, "uint": 1, "int": 1, "float": 2}
_DEVICES = "cpu", "cuda", "mps", "xpu"  # as PyTorch names them
_NUMBERS: dict[type, DType] = {bool: boolean, int: i64, float: f32, LiveFloat: f32, Expr: i64}


class Recorder(Protocol):
    """What `jit` has to know of the function that it is tracing."""

    has_other_graph: bool
    uses_torch: bool
    floats: Any

    def operand(self, value: Any) -> Any:
        """The tensor for an array, or None if it is a constant."""

    def symbol(self, value: Any) -> Any:
        """The tensor that has taken the place of one of PyTorch's, or else the value itself."""

    def seed(self) -> Any:
        """A tensor that is new for each call and each use, or None if none can be."""

    def library(self) -> str:
        """Whose arrays the caller has. The trace is then good for that library's alone."""

    def updated(self, source: Node) -> None:
        """The function has used an operator such as `+=` on this input."""

    def stops_gradients(self) -> bool:
        """Whether the function has turned PyTorch's gradients off."""


RECORDING = ContextVar[Recorder | None]("recording", default=None)


def promote(a: DType, b: DType) -> DType:
    if a == b or _CATEGORIES[a.kind] != _CATEGORIES[b.kind]:
        return max(a, b, key=lambda x: _CATEGORIES[x.kind])
    if a.is_float:
        return max(a, b, key=lambda x: x.bits) if a.bits != b.bits else f32
    holders = [x for x in dtypes.DTYPES if x.holds(a.range) and x.holds(b.range)]
    return (
        min(holders, key=lambda x: x.bits)
        if holders
        else fail(f"no dtype holds both {a} and {b}", DTypeError)
    )


def result_type(operands: Sequence[Operand]) -> DType:
    """Tensors outrank 0-d tensors, which outrank numbers, unless those are of a higher category."""
    ranks: list[list[DType]] = [[], [], []]
    for x in operands:
        ranks[2 if not isinstance(x, Base) else 0 if x.ndim else 1].append(
            _NUMBERS.get(type(x)) or x.dtype
        )
    found = max(
        (reduce(promote, rank) for rank in ranks if rank), key=lambda x: _CATEGORIES[x.kind]
    )
    return dtypes.u8 if found.is_field else found


def as_element(value: float, dtype: DType) -> Any:
    """PyTorch rounds a number to f32 on its way to a narrower float."""
    return dtype.convert(widened(dtype).convert(value))


def can_cast(source: DType, target: DType) -> bool:
    """Whether PyTorch lets an operation in place write a result to a tensor of another dtype."""
    return _CATEGORIES[source.kind] <= _CATEGORIES[target.kind]


class Arithmetic(Views):
    __slots__ = ()

    @classmethod
    def _const(cls, value: Any, dtype: DType, shape: Shape = ()) -> Self:
        tensor = value.owner.tensor(value, dtype) if type(value) is LiveFloat else None
        if tensor is None:
            is_narrow = dtype is dtypes.f16
            return super()._const(as_element(value, dtype) if is_narrow else value, dtype, shape)
        single = cls._make(Op.RESHAPE, [tensor], (ONE,) * len(shape), dtype)
        return single._broadcast(shape)

    @classmethod
    def _operand(cls, x: Operand) -> Operand:
        """A tensor, or else a Python number or an expression. An array becomes a weight.

        Under `jit`, it may become a hidden input instead.
        """
        if type(x) in _NUMBERS:
            return x
        if isinstance(x, Base):
            if x._alias is not None:
                x._alias.check()
            return x
        if isinstance(x, np.generic | int | float):
            return np.asarray(x).item()
        if not arrays.is_array(x):
            fail(f"expected a tensor, an array or a number, not {type(x).__name__}", DTypeError)
        recording = RECORDING.get()
        if recording and (tensor := recording.operand(x)) is not None:
            return tensor
        array = np.array(arrays.to_numpy(x, "an operand"), order="C")
        if triangle := triangle_of(array):
            return cls._triangle(triangle, array.shape, dtypes.from_numpy(array.dtype))
        name = f"constant {array.dtype} {array.shape} {hashlib.sha256(array.tobytes()).hexdigest()}"
        return cls._make(
            Op.WEIGHT,
            (),
            tuple(map(as_expr, array.shape)),
            dtypes.from_numpy(array.dtype),
            [name, array],
        )

    @classmethod
    def _triangle(cls, triangle: Triangle, shape: Sequence[int], dtype: DType) -> Self:
        rows, columns = (cls._iota(as_expr(size)) for size in shape[-2:])
        is_lower = columns <= rows.unsqueeze(1) + triangle.diagonal
        if dtype is boolean:
            return (is_lower if triangle.lower else ~is_lower).reshape(shape)
        lower, upper = (cls._const(x, dtype) for x in (triangle.lower, triangle.upper))
        return cls._select(is_lower, lower, upper).reshape(shape)

    @classmethod
    def _tensor(cls, x: Operand, dtype: DType | None = None) -> Self:
        x = cls._operand(x)
        dtype = dtype or _NUMBERS.get(type(x)) or x.dtype
        if isinstance(x, Expr):
            x = cls._iota(ONE, x).reshape(())
        return x.to(dtype) if isinstance(x, cls) else cls._const(x, dtype)

    @classmethod
    def _filled(cls, size: Any, value: Operand, dtype: DType | None) -> Self:
        return cls._tensor(value, dtype and as_dtype(dtype)).expand(valid_shape(size)[0])

    @classmethod
    def _spread(cls, x: Operand, dtype: DType, shape: Shape) -> Self:
        if type(x) in (bool, int, float, LiveFloat):
            return cls._const(x, dtype, shape)
        return cls._tensor(x, dtype)._broadcast(shape)

    @classmethod
    def _apply(
        cls,
        op: Op,
        operands: Sequence[Operand],
        dtype: DType,
        result: DType | None = None,
        *attrs: Any,
    ) -> Self:
        shape = broadcast_shapes(*(x._shape for x in operands if isinstance(x, Base)), ())
        args = [cls._spread(x, dtype, shape) for x in operands]
        return cls._make(op, args, shape, result or dtype, attrs)

    @classmethod
    def _common(cls, *operands: Operand) -> tuple[list[Operand], DType]:
        found = [cls._operand(x) for x in operands]
        return found, result_type(found)

    @classmethod
    def _binary(cls, op: Op, a: Operand, b: Operand, floating: bool = False) -> Self:
        operands, dtype = cls._common(a, b)
        dtype = f32 if floating and not dtype.is_float else dtype
        a, b = operands
        is_factor = not isinstance(b, Base) or (not b.ndim and b.dtype != dtype)
        if op in (Op.MUL, Op.DIV) and (is_factor or not isinstance(a, Base)):
            return cls._apply(op, operands, widened(dtype)).to(dtype)  # it isn't rounded first
        return cls._apply(op, operands, dtype)

    @classmethod
    def _select(cls, condition: Operand, a: Operand, b: Operand) -> Self:
        test, (values, dtype) = cls._tensor(condition), cls._common(a, b)
        if test.dtype != boolean:
            fail(f"a condition must be bool, not {test.dtype}", DTypeError)
        shape = broadcast_shapes(*(x._shape for x in (test, *values) if isinstance(x, Base)))
        args = [test._broadcast(shape), *(cls._spread(x, dtype, shape) for x in values)]
        return cls._make(Op.SELECT, args, shape, dtype)

    # Casts

    def to(self, dtype: Any = None, *rest: Any, copy: bool = False) -> Self:
        """To a dtype, or to another tensor's. A device may come first, and changes nothing."""
        if type(dtype) is not DType:
            dtype = self._target(dtype, *rest)
        if dtype is self.dtype and not copy:
            return self
        return self._make(Op.CAST, [self], self._shape, dtype, [None])

    def _target(self, first: Any, *rest: Any) -> DType:
        is_named = isinstance(first, str) and first.partition(":")[0] in _DEVICES
        if first is None or is_named or type(first).__name__ == "device":
            return as_dtype(rest[0]) if rest else self.dtype
        if isinstance(first, Base):
            return first.dtype
        if not isinstance(first, type) and arrays.is_array(first):
            return dtypes.from_numpy(arrays.form(first, "a tensor")[1])
        return as_dtype(first)

    def type_as(self, other: Base) -> Self:
        return self.to(other)

    def view(self, *shape_or_dtype: Any) -> Self:
        """The same elements in another shape, or the same bits as another dtype."""
        match shape_or_dtype:
            case (DType() as dtype,):
                if dtype.bits != self.dtype.bits:
                    fail(f"can't view {self.dtype} as {dtype}: their sizes differ", DTypeError)
                return self._make(Op.BITCAST, [self], self._shape, dtype)
        return self.reshape(*shape_or_dtype)

    def _rounded(self, rounding: Rounding) -> Self:
        return self._unary(Op.CAST, rounding) if self.dtype.is_float else self

    def round(self, *, decimals: int = 0) -> Self:
        if not decimals or not self.dtype.is_float:
            return self._rounded(Rounding.EVEN)
        wide, unit = self.to(widened(self.dtype)), 10.0 ** abs(decimals)
        found = (wide * unit).round() / unit if decimals > 0 else (wide / unit).round() * unit
        return found.to(self.dtype)

    def floor(self) -> Self:
        return self._rounded(Rounding.FLOOR)

    def trunc(self) -> Self:
        return self._rounded(Rounding.TRUNC)

    def ceil(self) -> Self:
        return -(-self).floor()

    # Arithmetic

    def __add__(self, other: Operand) -> Self:
        return self._binary(Op.ADD, self, other)

    def __mul__(self, other: Operand) -> Self:
        return self._binary(Op.MUL, self, other)

    def __neg__(self) -> Self:
        if self.dtype == boolean:
            fail("bool tensors can't be negated or subtracted: use ~ or ^", DTypeError)
        return self._apply(Op.MUL, [self, -1], result_type([self]))

    def __sub__(self, other: Operand) -> Self:
        (_, b), dtype = self._common(self, other)
        b = float(b) if dtype.is_float and isinstance(b, int) else b  # so that 0 negates to -0.0
        return self._apply(
            Op.ADD, [self, -self._tensor(b, dtype) if isinstance(b, Base) else -b], dtype
        )

    def __rsub__(self, other: Operand) -> Self:
        b, a = self._pair(other)
        return a - b

    def __truediv__(self, other: Operand) -> Self:
        return self._binary(Op.DIV, self, other, floating=True)

    def __rtruediv__(self, other: Operand) -> Self:
        return self._binary(Op.DIV, other, self, floating=True)

    def _pair(self, other: Operand) -> tuple[Self, Self]:
        _, dtype = self._common(self, other)
        return self.to(dtype), self._tensor(other, dtype)

    def _divisible(self, other: Operand) -> tuple[Self, Self]:
        a, b = self._pair(other)
        if a.dtype == boolean:
            fail("bool tensors have no quotient or remainder: cast them first", DTypeError)
        return a, b

    def fmod(self, other: Operand) -> Self:
        return self._binary(Op.MOD, *self._divisible(other))

    def _overshoots(self, divisor: Self) -> Self:
        """Whether this remainder of a truncated division is on the wrong side for a floored one."""
        return self.ne(0) & (self < 0).ne(divisor < 0)

    def __mod__(self, other: Operand) -> Self:
        a, b = self._divisible(other)
        rest = a.fmod(b)
        return self._select(rest._overshoots(b), rest + b, rest)

    def __floordiv__(self, other: Operand) -> Self:
        a, b = self._divisible(other)
        dtype = a.dtype
        a, b = a.to(widened(dtype)), b.to(widened(dtype))
        rest = a.fmod(b)
        if not dtype.is_float:
            return self._binary(Op.DIV, a, b) - rest._overshoots(b).to(dtype)
        quotient = (((a - rest) / b) - rest._overshoots(b).to(a.dtype)).round()
        return self._select(b.eq(0), a / b, quotient).to(dtype)

    def __rmod__(self, other: Operand) -> Self:
        b, a = self._pair(other)
        return a % b

    def __rfloordiv__(self, other: Operand) -> Self:
        b, a = self._pair(other)
        return a // b

    def div(self, other: Operand, *, rounding_mode: str | None = None) -> Self:
        if rounding_mode == "trunc":
            return self._binary(Op.DIV, *self._divisible(other)).trunc()
        if rounding_mode not in (None, "floor"):
            fail(f"rounding_mode is None, 'trunc' or 'floor', not {rounding_mode!r}", ArgumentError)
        return self.__floordiv__(other) if rounding_mode else self.__truediv__(other)

    def _flat(self, where: Callable[[], Self]) -> Self:
        """With a slope of zero at a corner, which is PyTorch's choice."""
        return self._as_if(lambda: self.masked_fill(where(), 0))

    def __abs__(self) -> Self:
        return self._magnitude()._flat(lambda: self.eq(0))

    def _magnitude(self) -> Self:
        """For smooth functions that take `x < 0` apart: its slope at zero is one."""
        if self.dtype.kind in ("bool", "uint"):
            return self
        return self._select(self < 0, -self, self + 0)  # adding zero clears a zero's sign

    def sign(self) -> Self:
        return (
            self if self.dtype == boolean else (self > 0).to(self.dtype) - (self < 0).to(self.dtype)
        )

    def maximum(self, other: Operand) -> Self:
        return self.clamp_min(other)._sharing_ties(self, other)

    def minimum(self, other: Operand) -> Self:
        return self.clamp_max(other)._sharing_ties(self, other)

    def _sharing_ties(self, first: Self, second: Operand) -> Self:
        second = self._operand(second)  # now, while an array can still become a hidden input

        def formula() -> Any:
            a, b = first._pair(second)
            return self._select(a.eq(b), (a + b) * 0.5, self)

        return self._as_if(formula)

    def _or_nan(self, given: Operand, operand: Self) -> Self:
        is_number = isinstance(given, int | float) and given == given
        return (
            self
            if is_number or not self.dtype.is_float
            else self._select(operand <= operand, self, operand)
        )

    def clamp(self, min: Operand = None, max: Operand = None) -> Self:  # noqa: A002
        self = self if min is None else self.clamp_min(min)
        return self if max is None else self.clamp_max(max)

    def clamp_min(self, min: Operand) -> Self:  # noqa: A002
        a, b = self._pair(min)
        return self._select(a < b, b, a)._or_nan(min, b)

    def clamp_max(self, max: Operand) -> Self:  # noqa: A002
        a, b = self._pair(max)
        return self._select(b < a, b, a)._or_nan(max, b)

    def where(self, condition: Operand, other: Operand) -> Self:
        return self._select(condition, self, other)

    def masked_fill(self, mask: Operand, value: Operand) -> Self:
        return self._select(mask, self._tensor(value, self.dtype), self)

    # Comparisons

    @classmethod
    def _less(cls, a: Operand, b: Operand, or_equal: bool) -> Self:
        operands, dtype = cls._common(a, b)
        if dtype.is_integer:  # a number that the dtype can't hold must not wrap
            bounds = [as_expr(x) for x in operands if not isinstance(x, Base)]
            if not all(dtype.holds((x.lo, x.hi)) for x in bounds):
                dtype = (
                    i64
                    if all(i64.holds(r) for r in (dtype.range, *((x.lo, x.hi) for x in bounds)))
                    else dtypes.f64
                )
        return cls._apply(Op.LESS_THAN, operands, dtype, boolean, or_equal)

    def __lt__(self, other: Operand) -> Self:
        return self._less(self, other, False)

    def __le__(self, other: Operand) -> Self:
        return self._less(self, other, True)

    def __gt__(self, other: Operand) -> Self:
        return self._less(other, self, False)

    def __ge__(self, other: Operand) -> Self:
        return self._less(other, self, True)

    def __eq__(self, other: Operand) -> Self:  # type: ignore[override]
        return NotImplemented if other is None else (self <= other) & (self >= other)

    def __ne__(self, other: Operand) -> Self:  # type: ignore[override]
        return NotImplemented if other is None else ~(self == other)

    __hash__ = Views.__hash__

    def isnan(self) -> Self:
        return ~(self <= self)

    def isinf(self) -> Self:
        return self.__abs__() >= np.inf

    def isfinite(self) -> Self:
        return self.__abs__() < np.inf

    # Bits

    def _bits(self, other: Operand) -> tuple[Self, Self]:
        a, b = self._pair(other)
        if a.dtype.is_float:
            fail(f"bitwise operations need integers or bools, not {a.dtype}", DTypeError)
        return a, b

    def __and__(self, other: Operand) -> Self:
        return self._binary(Op.AND, *self._bits(other))

    def __invert__(self) -> Self:
        x, _ = self._bits(False)
        return x._less(x, True, False) if x.dtype == boolean else -x - 1

    def __or__(self, other: Operand) -> Self:
        a, b = self._bits(other)
        return a + b if a.dtype == boolean else a + b - (a & b)

    def __xor__(self, other: Operand) -> Self:
        a, b = self._bits(other)
        return a != b if a.dtype == boolean else a + b - (a & b) * 2

    def logical_not(self) -> Self:
        return ~self.to(boolean)

    def logical_and(self, other: Operand) -> Self:
        return self.to(boolean) & self._tensor(other, boolean)

    def logical_or(self, other: Operand) -> Self:
        return self.to(boolean) | self._tensor(other, boolean)

    def _shift(self, count: Operand) -> tuple[Self, Any, Any]:
        """With 2 ** count, wrapped, and whether that is past the type's largest value."""
        if isinstance(count, int) and count < 0:
            fail(f"a shift takes a number of bits, zero or more, not {count!r}", ArgumentError)
        x, counts = self._bits(count)
        bits, largest = x.dtype.bits, x.dtype.range[1].bit_length()
        if isinstance(count, int):
            return x, 1 << min(count, bits), count >= largest
        inside, powers = (
            (counts >= 0) & (counts < bits),
            [x.dtype.convert(1 << n) for n in range(bits + 1)],
        )
        table, at = (
            self._tensor(np.array(powers, x.dtype.numpy)),
            self._select(inside, counts, bits),
        )
        power = self._make(Op.GATHER, [table, at], at._shape, x.dtype)
        return x, power, ~inside | (counts >= largest)

    def __lshift__(self, count: Operand) -> Self:
        x, power, _ = self._shift(count)
        return self._binary(Op.MUL, x, power)

    def __rshift__(self, count: Operand) -> Self:
        x, power, is_past = self._shift(count)
        signs = -(x < 0).to(x.dtype)
        if is_past is True:
            return signs
        power = power if is_past is False else self._select(is_past, 1, power)
        quotient = self._binary(Op.DIV, x if x.dtype.kind == "uint" else x & -power, power)
        return quotient if is_past is False else self._select(is_past, signs, quotient)

    __radd__ = __add__
    mul = __rmul__ = __mul__
    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__
    neg, abs, remainder, floor_divide = __neg__, __abs__, __mod__, __floordiv__
    lt, le, gt, ge, eq, ne = __lt__, __le__, __gt__, __ge__, __eq__, __ne__
