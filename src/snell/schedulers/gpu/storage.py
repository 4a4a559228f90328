"""Where each tile lives: in registers, in shared memory, or else in a block's own global memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum

from snell.compiler.decisions import require
from snell.compiler.kernel.layout import Buffer, Layout
from snell.compiler.roles import Role
from snell.ir import dtypes
from snell.ir.symbolic import as_expr
from snell.schedulers.gpu.access import ceil_power, log2
from snell.schedulers.gpu.hardware import BANKS, VECTOR
from snell.schedulers.gpu.schedule import Bit, GpuSchedule, GpuStage, runs

PATTERN = 8 * BANKS  # bytes after which a swizzle repeats


class Space(StrEnum):
    SHARED = "shared"
    SCRATCH = "scratch"


@dataclass(frozen=True)
class Home:
    """A tile in memory. With a `swizzle`, it is rows of so many bytes, and a vector's place in its
    row is xored with the row's number, so that a column's vectors lie in different banks."""

    buffer: Buffer
    space: Space
    offset: int
    swizzle: int = 0
    slots: int = 1

    @property
    def pitch(self) -> int:
        """Bytes from one slot to the next."""
        unit = PATTERN if self.swizzle else BANKS if self.slots > 1 else VECTOR
        return math.ceil(self.buffer.nbytes.hi / unit) * unit


@dataclass(frozen=True)
class Storage:
    homes: dict[str, Home]
    shared_bytes: int
    scratch_bytes: int


def merging(stage: GpuStage, lanes: int) -> list[Bit]:
    """The bits of a reduction that are spread over warps."""
    return [bit for bit in stage.spread[log2(lanes) :] if bit and bit[0] in stage.reduced]


def panel_bits(stage: GpuStage) -> tuple[list[Bit], list[Bit], list[Bit]]:
    """An operand's bits from the lowest address bit: a row of a panel, its rows, and the rest."""
    assert stage.panels
    columns, rows = stage.bits(stage.panels.columns), stage.bits(stage.panels.rows)
    width = log2(BANKS // stage.tiles[0].dtype.itemsize)
    return (
        columns[:width],
        rows,
        columns[width:] + [x for x in stage.bits(stage.axes) if x not in columns + rows],
    )


def _layout(stage: GpuStage, bits: list[Bit]) -> Layout:
    digits = [(stage.axes.index(axis), 1 << low) for axis, low, _ in runs(bits)][::-1]
    single = [(dim, 1) for dim in range(len(stage.axes)) if all(dim != d for d, _ in digits)]
    return Layout((*single, *digits))


def _tiles(schedule: GpuSchedule, stage: GpuStage) -> Iterator[Home]:
    readers = [stage, *(x for x, _ in schedule.users[stage.name])]
    units = {axis: max(x.steps[axis] for x in readers) for axis in stage.axes}
    sizes = [max(math.ceil(n / units[a]), 1) * units[a] for a, n in schedule.kept(stage).items()]
    ring = schedule.ring_of(stage)
    for tile in stage.tiles:
        layout, width = Layout.ordered(range(len(sizes))), 0
        if stage.panels:
            row, rows, rest = panel_bits(stage)
            layout, width = _layout(stage, row + rows + rest), tile.dtype.itemsize << len(row)
        elif all(n == ceil_power(n) for n in sizes) and sum(n > 1 for n in sizes) > 1:
            bits = [
                (a, n)
                for a, size in zip(stage.axes[::-1], sizes[::-1], strict=True)
                for n in range(log2(size))
            ]
            row = [x for x in bits if x[0] == bits[0][0]][: log2(BANKS // tile.dtype.itemsize)]
            rows = [x for x in bits if x[0] != bits[0][0]]
            layout = _layout(stage, row + rows + [x for x in bits if x not in row + rows])
            width = tile.dtype.itemsize << len(row)
        buffer = replace(tile, shape=tuple(map(as_expr, sizes)), layout=layout)
        yield Home(
            buffer, Space.SHARED, 0, width if width > VECTOR else 0, ring.slots if ring else 1
        )


def allocate(schedule: GpuSchedule) -> Storage:
    """Operands must be in shared memory. Of the rest, the smallest go there first."""
    wanted: list[tuple[bool, Home]] = []
    for stage in schedule.stages:
        if stage.tiles and not stage.over and stage.name not in schedule.in_registers:
            wanted += [(bool(stage.panels), home) for home in _tiles(schedule, stage)]
        if parts := merging(stage, schedule.hardware.lanes):
            size = math.prod(stage.steps[axis] for axis in stage.axes) << len(parts)
            buffer = Buffer.plain(
                f"{stage.name}_parts", [as_expr(size)], stage.values[0].dtype, Role.TILE
            )
            wanted.append((False, Home(buffer, Space.SHARED, 0)))
        for number, ring in enumerate(x for x in stage.rings if x.bulk):
            buffer = Buffer.plain(
                f"{stage.name}_full{number}", [as_expr(ring.slots)], dtypes.u64, Role.TILE
            )
            wanted.append((True, Home(buffer, Space.SHARED, 0)))
        if stage.product:
            _verify_operands(schedule, stage)
    homes, ends = {}, dict.fromkeys(Space, 0)
    for must, home in sorted(wanted, key=lambda x: (not x[0], -x[1].pitch if x[0] else x[1].pitch)):
        size, unit = home.pitch * home.slots, PATTERN if home.swizzle else BANKS if must else VECTOR
        starts = {space: math.ceil(end / unit) * unit for space, end in ends.items()}
        fits = starts[Space.SHARED] + size <= schedule.hardware.private_cache - PATTERN
        require(fits or not must, "its operands don't fit in shared memory")
        space = Space.SHARED if fits else Space.SCRATCH
        homes[home.buffer.name] = replace(home, space=space, offset=starts[space])
        ends[space] = starts[space] + size
    return Storage(homes, ends[Space.SHARED], math.ceil(ends[Space.SCRATCH] / PATTERN) * PATTERN)


def _verify_operands(schedule: GpuSchedule, stage: GpuStage) -> None:
    """An instruction reads a matrix whose rows, or whose columns, are evenly spaced vectors."""
    product = stage.product
    assert product
    row, depth = product.row, stage.bits([product.k])[: log2(product.row.depth)]
    sides = stage.bits(product.m)[: log2(row.rows)], stage.bits(product.n)[: log2(row.columns)]
    for loads, side in zip(zip(*product.pairs, strict=True), sides, strict=True):
        if (maker := schedule.makers[loads[0].buffer]).name not in schedule.in_registers:
            first, rows, rest = panel_bits(maker)
            along, down = (depth, side) if first[0] == depth[0] else (side, depth)
            along, down = (along, down) if row.is_asynchronous else (along[:3], [])
            fits = (first + rest)[: len(along)] == along and rows[: len(down)] == down
            wide = not row.is_asynchronous or maker.tiles[0].dtype.itemsize << len(first) > VECTOR
            require(fits and wide, f"{row.name} can't read {maker.name} as it is laid out")
