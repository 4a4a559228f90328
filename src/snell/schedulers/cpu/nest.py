"""A scheduled kernel as plain loops over flat memory: the form that a back end prints.

Terms here load and store at one offset. A term that depends on a statement's lanes is a vector.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from snell.compiler.kernel import terms
from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import Axis, Const, Load, Store, Term, binary, index_value
from snell.ir import dtypes
from snell.ir.graph import Combiner, Op
from snell.ir.symbolic import Expr, Var, as_expr
from snell.schedulers.hardware import Instruction
from snell.schedulers.schedule import Schedule


class Local(Axis):
    """A loop counter, or another integer that the kernel computes."""

    def __init__(self, name: str, lo: int, hi: int) -> None:
        Var.__init__(self, name, lo, hi, as_expr(hi + 1))


@dataclass(frozen=True)
class Lanes:
    """Axes that run side by side, the last fastest. Only `count` steps of the first are real."""

    axes: tuple[Axis, ...]
    count: Expr

    @property
    def is_partial(self) -> bool:
        return bool(self.axes) and self.count != self.axes[0].extent


SCALAR = Lanes((), as_expr(1))


@dataclass(frozen=True, eq=False, repr=False)
class Register(Term):
    """An accumulator. As a term, it is the finished result."""

    name: str
    combiner: Combiner
    lanes: tuple[Axis, ...] = ()
    instruction: Instruction | None = None

    def __post_init__(self) -> None:
        self._seal(f"register {self.name}", index=[axis.expr for axis in self.lanes])


@dataclass(frozen=True)
class For:
    counter: Local
    count: Expr
    body: Block


@dataclass(frozen=True)
class If:
    positive: Expr
    body: Block
    otherwise: Block = ()


@dataclass(frozen=True)
class Let:
    local: Local
    value: Term


@dataclass(frozen=True)
class Declare:
    """A tile on the stack, or a register that starts at its combiner's identity."""

    what: Buffer | Register


@dataclass(frozen=True)
class Accumulate:
    """Takes one operand into the register, or two through its instruction."""

    register: Register
    operands: tuple[Term, ...]
    lanes: Lanes = SCALAR
    masked: bool = False  # lanes past the count must leave the register as it is


@dataclass(frozen=True)
class Write:
    store: Store
    lanes: Lanes
    padded: bool = False  # the lanes past the count may be written too


@dataclass(frozen=True)
class Prefetch:
    buffer: Buffer
    offset: Expr  # in bytes; it may lie outside the buffer


Statement = For | If | Let | Declare | Accumulate | Write | Prefetch
Block = Sequence[Statement]


@dataclass(frozen=True)
class Nest:
    schedule: Schedule
    task: Local
    tasks: Expr
    once: Block  # run by each thread before its first task
    body: Block
    scratch: Mapping[Buffer, int]  # offsets of the larger tiles in a thread's own memory
    scratch_bytes: int


def element(buffer: Buffer, offset: Expr, field: Expr, packed: int = 0) -> Term:
    """What lies at an offset, and for a packed type, in one field of the bytes there."""
    if not buffer.dtype.is_field:
        return terms.load(buffer, [offset])
    bits, plane = packed or buffer.dtype.bits, buffer.nbytes // buffer.layout.planes

    def byte(number: int) -> Term:
        return Load(dtypes.u8, replace(buffer, range=None), (offset + plane * number,))

    def code(n: int) -> Term:
        number, shift = divmod(n * bits, 8)
        own = binary(Op.DIV, byte(number), 1 << shift) if shift else byte(number)
        if shift + bits > 8:
            own = binary(Op.ADD, own, binary(Op.MUL, byte(number + 1), 256 >> shift))
        own = own if shift + bits == 8 else binary(Op.AND, own, (1 << bits) - 1)
        is_it = terms.less(index_value(field, dtypes.i32), Const(dtypes.i32, n + 1))
        return terms.select(is_it, own, code(n + 1)) if n < field.hi else own

    return terms.cast(code(field.lo), buffer.dtype)
