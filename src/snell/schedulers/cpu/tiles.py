"""A register tile: the elements that a stage's unrolled loops and lanes cover at once."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from snell.compiler.kernel.terms import Axis
from snell.schedulers.instructions import Instruction


@dataclass(frozen=True)
class Match:
    """How a row of the instruction table computes a stage."""

    row: Instruction
    over: Axis
    swapped: bool
    offset: int  # added to the factor that becomes the row's first operand

    def __str__(self) -> str:
        return self.row.name


@dataclass(frozen=True)
class Tile:
    vector_axis: Axis | None  # None for scalar code
    sizes: Mapping[Axis, int] = field(default_factory=dict)  # along the vector and unrolled axes
    rows: tuple[Axis, ...] = ()  # axes along which the vector operand stays the same
    match: Match | None = None
    is_as_read: bool = False  # whether its vectors are the operands of its reader's dot product

    @property
    def depth(self) -> tuple[Axis, int] | None:
        """The axis along which each lane of a dot product takes several steps, and how many."""
        if self.match and self.match.row.depth > 1:
            return self.match.over, self.match.row.depth
        return None


class Frame(NamedTuple):
    """What a register tile of so many rows by so many columns has to fit into."""

    height: int  # rows in all, counted in those of the instruction
    width: int  # elements in all, along the columns' axis
    column: int  # elements in one column: a vector's, or one if the lanes are a reduction's
    registers: int  # for accumulators, that are left by the instruction's own needs
    match: Match | None
    is_brief: bool  # whether its sums are of a few dot products, and then go into longer ones
    stream: int | None  # the width that reads its weights fastest, if it mostly waits for those
