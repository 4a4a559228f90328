"""The statements that every device's loop nest has, and how a packed element is read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from snell.compiler.kernel import terms
from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import Axis, Const, Load, Term, binary, index_value
from snell.ir import dtypes
from snell.ir.graph import Op
from snell.ir.symbolic import Expr, Var, as_expr

T = TypeVar("T", covariant=True)


class Local(Axis):
    """A loop counter, or another integer that the kernel computes."""

    def __init__(self, name: str, lo: int, hi: int) -> None:
        Var.__init__(self, name, lo, hi, as_expr(hi + 1))


@dataclass(frozen=True)
class For(Generic[T]):
    counter: Local
    count: Expr
    body: Sequence[T]


@dataclass(frozen=True)
class If(Generic[T]):
    positive: Expr
    body: Sequence[T]
    otherwise: Sequence[T] = ()


@dataclass(frozen=True)
class Let:
    local: Local
    value: Term


@dataclass(frozen=True)
class Declare(Generic[T]):
    """Storage of the thread's own: an array, or an accumulator that starts at its identity."""

    what: T


def element(buffer: Buffer, offset: Expr, field: Expr, packed: int = 0) -> Term:
    """What lies at an offset, and for a packed type, in one field of the bytes there."""
    if not buffer.dtype.is_field:
        return terms.load(buffer, [offset])
    bits = packed or buffer.dtype.bits
    plane = buffer.nbytes // buffer.layout.planes

    def byte(number: int) -> Term:
        return Load(dtypes.u8, replace(buffer, range=None), (offset + plane * number,))

    def value_of(position: int) -> Term:
        number, shift = divmod(position * bits, 8)
        value = binary(Op.DIV, byte(number), 1 << shift) if shift else byte(number)
        if shift + bits > 8:  # it goes on in the next plane
            value = binary(Op.ADD, value, binary(Op.MUL, byte(number + 1), 256 >> shift))
        return value if shift + bits == 8 else binary(Op.AND, value, (1 << bits) - 1)

    chosen = value_of(field.hi)
    for position in reversed(range(field.lo, field.hi)):
        is_here = terms.less(index_value(field, dtypes.i32), Const(dtypes.i32, position + 1))
        chosen = terms.select(is_here, value_of(position), chosen)
    return terms.cast(chosen, buffer.dtype)
