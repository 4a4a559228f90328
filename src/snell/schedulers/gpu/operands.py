"""Brings the factors of a sum into the types that a matrix instruction takes, losing nothing."""

from collections.abc import Sequence

from snell.compiler.kernel import terms
from snell.compiler.kernel.terms import Apply, Axis, Const, Load, Term, binary
from snell.compiler.roles import Role
from snell.ir import dtypes
from snell.ir.dtypes import DType
from snell.ir.graph import Op
from snell.schedulers.gpu.access import accesses, address_order
from snell.schedulers.gpu.hardware import Matrix
from snell.schedulers.gpu.schedule import GpuSchedule
from snell.schedulers.instructions import computes, factors
from snell.schedulers.stages import Stage

PIECES = {dtypes.bf16: 1, dtypes.f16: 2, dtypes.f32: 3}  # of bf16, that hold all of a type's bits
# Shrunk by under half a step of bf16, a float that fits rounds to itself, and none to infinity.
SHRINK = 1 - 2**-9


def by_side(value: Term, rows: Sequence[Axis]) -> tuple[Term, Term]:
    a, b = factors(value)
    return (a, b) if rows[0] in a.free else (b, a)


def narrowed(term: Term) -> Term:
    match term:
        case Apply(op=Op.CAST, args=(x,), attrs=(None,)) if x.dtype.is_float and x.dtype.bits == 16:
            return x
    return term


def precision(term: Term, stages: Sequence[Stage]) -> DType:
    """The narrowest type that holds every value of a float term."""
    while isinstance(term, Load) and term.buffer.role is Role.TILE and term.dtype == dtypes.f32:
        makers = (x for x in stages if term.buffer in x.tiles and not (x.over or x.carry))
        if (maker := next(makers, None)) is None:
            break
        term = maker.values[maker.tiles.index(term.buffer)]
    return narrowed(term).dtype


def pieces(factor: Term, dtype: DType, stages: Sequence[Stage]) -> list[Term]:
    """Terms of `dtype` that add up to the factor, the largest first, if there are any."""
    if not dtype.is_float:
        return [terms.cast(factor, dtype)] if dtype.holds(factor.range) else []
    have = precision(factor, stages)
    if have == dtype == dtypes.bf16 and isinstance(factor, Load) and factor.dtype != dtype:
        word = terms.apply(Op.BITCAST, dtypes.u32, (factor,))  # it is rounded already
        high_half = terms.cast(binary(Op.DIV, word, 1 << 16), dtypes.u16)
        return [terms.apply(Op.BITCAST, dtype, (high_half,))]
    if dtype in (have, dtypes.f32):
        narrow = narrowed(factor)
        return [narrow if narrow.dtype == dtype else terms.cast(factor, dtype)]
    if dtype != dtypes.bf16 or have not in PIECES:
        return []
    found, rest = list[Term](), factor
    for n in range(PIECES[have]):
        near = rest
        if n == 0 and have != dtypes.f16:
            near = binary(Op.MUL, rest, Const(rest.dtype, SHRINK))
        found.append(terms.cast(near, dtype))
        rest = binary(Op.ADD, rest, binary(Op.MUL, terms.cast(found[-1], rest.dtype), -1))
    return found


def _significant(a: int, b: int) -> list[tuple[int, int]]:
    """Of factors in so many pieces, the pairs whose products reach an f32's last bits."""
    return [(m, n) for m in range(a) for n in range(b) if m + n < PIECES[dtypes.f32]]


def pairs(a: Sequence[Load], b: Sequence[Load]) -> tuple[tuple[Load, Load], ...]:
    """The products to add up, the largest last."""
    smallest_first = sorted(_significant(len(a), len(b)), key=lambda pair: -sum(pair))
    return tuple((a[m], b[n]) for m, n in smallest_first)


def products(row: Matrix, value: Term, stages: Sequence[Stage]) -> int:
    """How many times a row must run for each product of a sum. Zero if it can't compute it."""
    pair = factors(value)
    if not pair or not computes(row, value, pair):
        return 0
    a, b = (len(pieces(x, row.operands[0], stages)) for x in pair)
    return len(_significant(a, b))


def leading_axis(factor: Term, schedule: GpuSchedule) -> Axis | None:
    """The axis along which most of what a factor reads lies side by side."""
    largest = max(accesses([factor]), key=lambda x: len(x.free), default=None)
    if largest is None:
        return None
    maker = schedule.makers.get(largest.buffer)
    if maker is None:
        return next(iter(address_order(largest)), None)
    return maker.shared_layout.columns[0] if maker.shared_layout else None
