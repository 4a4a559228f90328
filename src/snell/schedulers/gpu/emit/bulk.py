"""Writes out what the copy engine moves between a tile and an array."""

from collections.abc import Callable

from snell.compiler.kernel.terms import Axis, Load
from snell.ir.symbolic import Expr, total
from snell.schedulers.gpu import storage
from snell.schedulers.gpu.boxes import Box, box_of
from snell.schedulers.gpu.emit.nest import Code, CommitStores, Statement, StoreBox, When
from snell.schedulers.gpu.emit.places import Digits, Places, Scope, along
from snell.schedulers.gpu.schedule import GpuStage

# Takes a strip's first element in the tile, and its coordinates in the array.
Mover = Callable[[Load, tuple[Expr, ...]], Statement]


def each_strip(places: Places, stage: GpuStage, box: Box, scope: Scope, move: Mover) -> Code:
    def strip(digits: Digits) -> Code:
        def coordinate(dim: dict[Axis, int]) -> Expr:
            return total((scope.starts[x] + along(digits, x)) * n for x, n in dim.items())

        first = places.in_memory(stage.tiles[0], scope, (), digits)
        return [move(first, tuple(map(coordinate, box.dims)))]

    return places.unrolled(storage.strip_bits(stage, places.schedule.hardware).strips, {}, strip)


def store(places: Places, result: GpuStage, scope: Scope, boxes: list[Box]) -> Code:
    """Starts to store the tile of results. Its box is added to `boxes`."""
    box, number = box_of(places.schedule, result), len(boxes)
    assert box
    boxes.append(box)
    strips = each_strip(places, result, box, scope, lambda first, at: StoreBox(first, number, at))
    return [When(places.is_leader, [*strips, CommitStores()])]
