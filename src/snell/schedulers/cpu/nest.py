"""A scheduled kernel as plain loops over flat memory: the form that a back end prints.

Terms here load and store at one offset. A term that depends on a statement's lanes is a vector.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import Axis, Store, Term
from snell.ir.graph import Combiner
from snell.ir.symbolic import Expr, as_expr
from snell.schedulers.cpu.schedule import CpuSchedule
from snell.schedulers.instructions import Instruction
from snell.schedulers.nest import Declare, For, If, Let, Local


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
    row: int = 0  # that the term stands for, if the instruction has several

    def __post_init__(self) -> None:
        self._seal(f"register {self.name} {self.row}", index=[axis.expr for axis in self.lanes])


@dataclass(frozen=True)
class Accumulate:
    """Takes one operand into the register, or two through its instruction."""

    register: Register
    operands: tuple[Term, ...]
    lanes: Lanes = SCALAR
    masked: bool = False  # lanes past the count must leave the register as it is


class Strided(NamedTuple):
    """Runs of elements in a buffer, which begin `stride` elements apart."""

    buffer: Buffer
    offset: Expr
    stride: int


@dataclass(frozen=True)
class Multiply:
    """Takes two operands from memory into the register, through its matrix instruction."""

    register: Register
    a: Strided
    b: Strided


@dataclass(frozen=True)
class Write:
    store: Store
    lanes: Lanes
    padded: bool = False  # the lanes past the count may be written too
    streamed: bool = False  # past the caches, where it is a whole vector


@dataclass(frozen=True)
class Prefetch:
    buffer: Buffer
    offset: Expr  # in bytes; it may lie outside the buffer


Statement: TypeAlias = (
    For["Statement"]
    | If["Statement"]
    | Let
    | Declare[Buffer | Register]
    | Accumulate
    | Multiply
    | Write
    | Prefetch
)
Body = Sequence[Statement]


@dataclass(frozen=True)
class Nest:
    schedule: CpuSchedule
    task: Local
    tasks: Expr
    once: Body  # run by each thread before its first task
    body: Body
    scratch: Mapping[Buffer, int]  # offsets of the larger tiles in a thread's own memory
    scratch_bytes: int
