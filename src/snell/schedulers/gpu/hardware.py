"""What a GPU's back end says about it: sizes, what it can copy, and its matrix instructions."""

from dataclasses import dataclass

from snell.schedulers.hardware import Hardware
from snell.schedulers.instructions import Instruction

WORD = 4  # bytes in one lane of a register
REGISTER_UNIT = 8  # in which a thread is given registers


@dataclass(frozen=True)
class Fragment:
    """Who holds each element of a matrix. "m3" is bit 3 of the row number, and the lowest bit of a
    thread's number, or of an element's place among that thread's, comes first."""

    threads: str
    elements: str


@dataclass(frozen=True, kw_only=True)
class Matrix(Instruction):
    """A row that `lanes` threads execute together:

        for m < rows: for n < columns: for k < depth: c[m, n] += a[m, k] * b[n, k]

    With no fragment for `b`, it reads that from shared memory, and `a` too if it is there. It is
    then asynchronous. `cost` is the time of `depth` multiply-adds in each lane of one warp.
    """

    rows: int
    columns: int
    a: Fragment
    b: Fragment | None
    c: Fragment
    can_transpose: bool = False  # an operand in shared memory may have m or n fastest, and not k

    @property
    def is_asynchronous(self) -> bool:
        return self.b is None

    @property
    def family(self) -> str:
        """Rows that differ only in their columns are named "family/columns"."""
        return self.name.partition("/")[0]


@dataclass(frozen=True, kw_only=True)
class MatrixLoads:
    """A warp can read small matrices from shared memory into fragments, as by `ldmatrix`.

    Each lane gives the address of one row, and receives one word of each matrix."""

    rows: int
    row_bytes: int
    most: int  # matrices at once


@dataclass(frozen=True, kw_only=True)
class BulkCopies:
    """An engine that moves a whole box of an array to or from shared memory, as TMA does."""

    most_dims: int
    longest_side: int  # elements of a box
    longest_extent: int  # elements of the array
    longest_stride: int  # bytes
    alignment: int  # bytes, of the array's start and of its strides
    producers: int  # threads that a block sets aside to start its copies, if it does,
    producer_registers: int  # and what each of them keeps. The other threads get the rest


@dataclass(frozen=True, kw_only=True)
class Gpu(Hardware):
    """`lanes` are a warp's, `registers` are a thread's, `threads` counts the multiprocessors, and
    `private_cache` is the shared memory that one block may have."""

    register_file: int  # registers of a multiprocessor, which its threads divide among them
    resident_threads: int  # that a multiprocessor can hold at once
    issue_width: int  # operations on one lane that a multiprocessor does in a cycle
    vector_bytes: int  # that a thread moves at once
    sector_bytes: int  # that global memory moves as one
    bank_bytes: int  # across all the banks of shared memory
    most_threads: int  # in a block
    most_blocks: int | None = None  # in a launch. By default a few for each multiprocessor
    # The fewest bytes that a thread can copy to shared memory without waiting, if it can at all.
    least_asynchronous_copy: int | None = None
    bulk_copies: BulkCopies | None = None
    matrix_loads: MatrixLoads | None = None  # without them, each lane reads its own elements
    libraries: tuple[str, ...] = ()  # that have a matrix product

    @property
    def matrices(self) -> list[Matrix]:
        return [row for row in self.instructions if isinstance(row, Matrix)]

    @property
    def swizzle_rows(self) -> int:
        """The rows after which a swizzle repeats: one for each vector across the banks."""
        return self.bank_bytes // self.vector_bytes

    @property
    def swizzle_bytes(self) -> int:
        return self.swizzle_rows * self.bank_bytes

    def registers_for(self, threads: int, producers: int = 0) -> int:
        """The most that each thread can have in a block of so many, beside any producers."""
        even = self.register_file // (threads + producers)
        if even >= self.registers or not (producers and self.bulk_copies):
            return min(self.registers, even)
        held = (even - even % REGISTER_UNIT) * (threads + producers)
        each = (held - producers * self.bulk_copies.producer_registers) // threads
        return each - each % REGISTER_UNIT
