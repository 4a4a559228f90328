"""One thread's program: the form that a GPU's back end prints.

Terms here are scalars, which load and store at one offset. A tile in memory has two, to be added:
the part that differs between threads, and the rest. A `For` or an `If` is taken by a whole block
together, so only they may hold a barrier.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from snell.compiler.kernel import terms
from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import Const, Load, Store, Term
from snell.ir import dtypes
from snell.ir.symbolic import Expr
from snell.schedulers.gpu.boxes import Box
from snell.schedulers.gpu.hardware import Matrix
from snell.schedulers.gpu.schedule import GpuSchedule
from snell.schedulers.gpu.storage import Storage
from snell.schedulers.instructions import Instruction
from snell.schedulers.nest import Declare, For, If, Let, Local

TRUE = Const(dtypes.boolean, True)


@dataclass(frozen=True, eq=False, repr=False)
class Word(Term):
    """The four bytes of a thread's own array that begin at an element."""

    first: Load

    def __post_init__(self) -> None:
        self._seal(f"word {self.first.key}")


@dataclass(frozen=True, eq=False, repr=False)
class Exchange(Term):
    """A value as another lane has it: the one whose number differs in the bits of `mask`."""

    value: Term
    mask: int

    def __post_init__(self) -> None:
        self._seal(f"exchange {self.mask}", [self.value])


@dataclass(frozen=True, eq=False, repr=False)
class NoFault(Term):
    """Whether no check has failed so far in this call."""

    def __post_init__(self) -> None:
        self._seal("no fault")


@dataclass(frozen=True)
class Unrolled:
    counter: Local
    body: Body


@dataclass(frozen=True)
class When:
    """For the threads in which a test holds."""

    test: Term
    body: Body


@dataclass(frozen=True)
class Assign:
    store: Store
    real: Term = TRUE  # a check that fails counts only for an element that isn't padding
    may_flush: bool = False  # a power of two that is subnormal may be zero instead


@dataclass(frozen=True)
class MultiplyAdd:
    """Adds the operands' product to the target, by one of a lane's own instructions."""

    target: Load
    row: Instruction
    operands: tuple[Term, Term]
    real: Term = TRUE


@dataclass(frozen=True)
class Move:
    """So many aligned bytes at once, between a thread's own array and memory."""

    target: Load
    source: Load
    nbytes: int
    real: Term = TRUE
    is_last_use: bool = False  # no other task reads them, so caches should rather keep the rest


@dataclass(frozen=True)
class Fetch:
    """Declares an array, which its body fills from global memory that the kernel doesn't write.
    `hoisting.py` moves it up as one, and then takes it apart."""

    array: Buffer
    source: Load
    body: Body


@dataclass(frozen=True)
class Copy:
    """Starts to move bytes from global to shared memory; or zeros, if they aren't `real`."""

    target: Load
    source: Load
    nbytes: int
    real: Term


@dataclass(frozen=True)
class CommitCopies:
    """Closes a group of the thread's copies."""


@dataclass(frozen=True)
class AwaitCopies:
    pending: int  # of the latest groups may still be on their way


@dataclass(frozen=True)
class Signal:
    """Sets up a counter in shared memory. A round takes so many arrivals, and the bytes that
    they expect of bulk copies."""

    counter: Load
    arrivals: int


@dataclass(frozen=True)
class Expect:
    """One thread's arrival."""

    counter: Load
    nbytes: int


@dataclass(frozen=True)
class Release:
    """A warp's arrival, once all its lanes are here."""

    counter: Load
    publishes: bool  # they have read the slot themselves, and the copy engine writes it next


@dataclass(frozen=True)
class CopyBox:
    target: Load
    box: int
    coordinates: tuple[Expr, ...]
    counter: Load


@dataclass(frozen=True)
class CopyRange:
    """Starts to fill a slot with aligned bytes of a weight, which no other task reads."""

    slot: Load
    source: Load
    nbytes: int
    counter: Load


@dataclass(frozen=True)
class AwaitCounter:
    counter: Load
    parity: Expr  # of the round that the counter is to finish


@dataclass(frozen=True)
class StoreBox:
    source: Load
    box: int
    coordinates: tuple[Expr, ...]


@dataclass(frozen=True)
class CommitStores:
    """Closes a group of those."""


@dataclass(frozen=True)
class AwaitStores:
    """Waits until the thread's bulk stores have read their tile."""

    source: Load


@dataclass(frozen=True)
class Produce:
    """What only the producer does. `roles.py` takes it out."""

    body: Body


@dataclass(frozen=True)
class Roles:
    """The block parts for good. Each side numbers its threads from zero, and meets only itself."""

    producer: Body
    consumer: Body


@dataclass(frozen=True)
class Barrier:
    pass


@dataclass(frozen=True)
class LoadMatrices:
    """A warp reads `count` matrices, as its `MatrixLoads` describe."""

    target: Load
    source: Load
    count: int
    transposed: bool


@dataclass(frozen=True)
class Operand:
    """A matrix that an instruction reads from shared memory by itself. Distances are in bytes."""

    first: Load
    strip_stride: int
    group_stride: int  # from the rows of one swizzle pattern to those of the next
    transposed: bool


@dataclass(frozen=True)
class MatrixMultiply:
    row: Matrix
    c: Load
    a: Load | Operand
    b: Load | Operand


@dataclass(frozen=True)
class BeginProducts:
    """Hands arrays over to asynchronous instructions."""

    arrays: tuple[Buffer, ...]


@dataclass(frozen=True)
class CommitProducts:
    """Closes a group of those instructions."""


@dataclass(frozen=True)
class AwaitProducts:
    """Waits until at most `pending` groups are left."""

    arrays: tuple[Buffer, ...]
    pending: int


@dataclass(frozen=True)
class AwaitEarlier:
    """A kernel may start before the one ahead of it ends. Until here, it reads only weights."""


Statement: TypeAlias = (
    For["Statement"] | If["Statement"] | Unrolled | When | Barrier
    | Let | Declare[Buffer] | Assign | MultiplyAdd | Move | Fetch
    | Copy | CommitCopies | AwaitCopies  # only with asynchronous copies
    | Signal | Expect | CopyBox | AwaitCounter  # only with bulk copies, as the next two lines
    | CopyRange | StoreBox | CommitStores | AwaitStores
    | Produce | Roles | Release
    | LoadMatrices | MatrixMultiply | BeginProducts | CommitProducts | AwaitProducts
    | AwaitEarlier
)  # fmt: skip
Body = Sequence[Statement]
Code = list[Statement]


@dataclass(frozen=True)
class ThreadProgram:
    schedule: GpuSchedule
    thread: Local
    block: Local
    blocks: int  # that are launched. Each takes every so many tasks
    tasks: Expr
    body: Body
    storage: Storage
    boxes: Sequence[Box]
    publishes: bool  # threads touch shared memory that an asynchronous unit touches next


def flattened(body: Body) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, For | If | Unrolled | When | Fetch):
            yield from flattened(statement.body)
        if isinstance(statement, If):
            yield from flattened(statement.otherwise)
        if isinstance(statement, Roles):
            yield from flattened([*statement.producer, *statement.consumer])


def fields(statement: Statement) -> Iterator[tuple[str, object]]:
    """Each value that it has, after the name of its field."""
    for name, value in vars(statement).items():
        for part in value if isinstance(value, tuple) else [value]:
            yield name, part


def names(statement: Statement) -> Iterator[str]:
    """Of the locals and arrays that it uses itself, as opposed to in its body."""
    for _, part in fields(statement):
        if isinstance(part, Expr):
            yield from (x.name for x in part.leaves)
        elif isinstance(part, Term):
            yield from (x.name for x in part.free)
            yield from (x.buffer.name for x in terms.walk([part]) if isinstance(x, Load | Store))


def target(statement: Statement) -> str | None:
    """The name of the local or array that a `Let`, a `Declare` or an `Assign` sets."""
    match statement:
        case Let(local=named) | Declare(what=named) | Assign(store=Store(buffer=named)):
            return str(named.name)
    return None
