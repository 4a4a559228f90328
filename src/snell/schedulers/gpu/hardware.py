"""What a GPU's back end says about it: sizes, what it can copy, and its matrix instructions."""

from dataclasses import dataclass

from snell.schedulers.hardware import Hardware
from snell.schedulers.instructions import Instruction

VECTOR = 16  # bytes that a thread moves at once
BANKS = 128  # bytes across all the banks of shared memory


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

    @property
    def is_asynchronous(self) -> bool:
        return self.b is None


@dataclass(frozen=True, kw_only=True)
class Gpu(Hardware):
    """`lanes` are a warp's, `registers` are a thread's, `threads` counts the multiprocessors, and
    `private_cache` is the shared memory that one block may have."""

    most_threads: int = 1024  # in a block
    most_blocks: int | None = None  # in a launch. By default a few for each multiprocessor
    asynchronous_copies: bool = False  # of a few bytes by each thread, into shared memory
    bulk_copies: bool = False  # of a whole box, by an engine of its own
    starts_early: bool = False  # a kernel can prefetch while the one ahead of it runs
    libraries: tuple[str, ...] = ()  # that have a matrix product

    @property
    def matrices(self) -> list[Matrix]:
        return [row for row in self.instructions if isinstance(row, Matrix)]
