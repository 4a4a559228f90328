"""The arena: one allocation for all the values in between, in which dead values' room is reused."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from snell.compiler.kernel.layout import ALIGNMENT, SLACK
from snell.ir.symbolic import Expr, Var


@dataclass(frozen=True)
class Transient:
    """Memory in the arena, from one wave to another."""

    nbytes: Expr
    first: int
    last: int

    def __str__(self) -> str:
        return f"{self.nbytes} bytes of the arena, in waves {self.first} to {self.last}"


class _Taken(NamedTuple):
    start: int
    stop: int
    last_wave: int


def allocate(
    transients: Mapping[int, Transient], largest: Mapping[Var, int]
) -> tuple[dict[int, int], int]:
    """First fit, in order of birth. Gives each one's offset, and the bytes in all."""
    narrowed = {dim: Var(dim.name, dim.lo, size).expr for dim, size in largest.items()}
    distinct = {x.nbytes for x in transients.values()}
    rooms = {nbytes: _aligned(nbytes.substitute(narrowed).hi + SLACK) for nbytes in distinct}
    live: list[_Taken] = []
    offsets, total = {}, 0
    for number, transient in sorted(transients.items(), key=lambda item: item[1].first):
        live = sorted(x for x in live if x.last_wave >= transient.first)
        offset, room = 0, rooms[transient.nbytes]
        for taken in live:
            if offset + room > taken.start:
                offset = max(offset, taken.stop)
        live.append(_Taken(offset, offset + room, transient.last))
        offsets[number] = offset
        total = max(total, offset + room)
    return offsets, total


def _aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT
