"""The records from which a contraction's tile is chosen, and the one that results."""

from dataclasses import dataclass
from typing import NamedTuple

from snell.compiler.kernel.terms import Axis
from snell.schedulers.gpu.hardware import Matrix
from snell.schedulers.stages import Stage

TileSizes = dict[Axis, int]
Shape = tuple[int, int, int]  # rows, columns and threads, as a tuning record has them


@dataclass(frozen=True)
class Contraction:
    """A reduction in which each of two operands serves many outputs. Sides start at the fastest."""

    m: tuple[Axis, ...]
    n: tuple[Axis, ...]
    k: Axis
    rows: dict[Matrix, int]  # that can compute it, and how often each runs for one product
    is_full: bool  # both sides are long enough that a tile is the first choice


@dataclass(frozen=True)
class Frame:
    """What is already fixed when a contraction's tile is chosen."""

    stage: Stage
    contraction: Contraction
    given: TileSizes  # by its task, its pass, or a contraction that it reads
    threads: int  # of the block, or 0 if no tile has settled them yet
    is_first: bool  # it reads no other contraction
    is_chained: bool  # it reads one, or a pass goes on to reduce its columns
    outer: Axis | None  # if its only reader reduces it further, the axis of that loop


class Cover(NamedTuple):
    """How a shape covers a contraction's results."""

    row: Matrix | None
    sizes: TileSizes


@dataclass(frozen=True)
class ContractionTile:
    """With no matrix instruction, each thread has a patch of the results."""

    contraction: Contraction
    row: Matrix | None
    sizes: TileSizes
    threads: int
    is_chained: bool
    outer: TileSizes  # the steps of its reader's loop whose operands are copied at once


def has_rows_for_all(row: Matrix, shape: Shape) -> bool:
    """Whether each group of threads that executes an instruction can have rows of its own."""
    m, _, threads = shape
    return m * row.lanes >= threads * row.rows
