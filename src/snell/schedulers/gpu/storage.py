"""Where each tile lives: in registers, in shared memory, or else in a block's own global memory.

A matrix in memory is cut into strips, each at most as wide as all the banks, and a strip's rows
follow each other.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

from snell.compiler.decisions import require
from snell.compiler.kernel import masks
from snell.compiler.kernel.layout import Buffer, Layout
from snell.compiler.kernel.terms import Axis
from snell.compiler.roles import Role
from snell.ir import dtypes
from snell.ir.dtypes import DType
from snell.ir.symbolic import as_expr
from snell.schedulers.gpu.access import ceil_power, log2
from snell.schedulers.gpu.hardware import Gpu, Matrix
from snell.schedulers.gpu.schedule import Bit, GpuSchedule, GpuStage, runs
from snell.schedulers.gpu.streams import weight_streams


class Memory(StrEnum):
    SHARED = "shared"
    SCRATCH = "scratch"


@dataclass(frozen=True)
class Allocation:
    """A tile in memory. With a `swizzle`, it is rows of so many bytes, and a vector's place in its
    row is xored with the row's number, so that a column's vectors lie in different banks."""

    buffer: Buffer
    pitch: int  # bytes from one slot to the next
    swizzle: int = 0
    slots: int = 1
    memory: Memory = Memory.SHARED
    offset: int = 0


@dataclass(frozen=True)
class Storage:
    allocations: dict[str, Allocation]
    shared_bytes: int
    scratch_bytes: int


class StripBits(NamedTuple):
    """A tile's bits, from the lowest bit of the address."""

    row: list[Bit]  # within one row of a strip
    rows: list[Bit]
    strips: list[Bit]


def merging(stage: GpuStage, lanes: int) -> list[Bit]:
    """The bits of a reduction that are spread over warps."""
    return [bit for bit in stage.spread[log2(lanes) :] if bit and bit[0] in stage.reduced]


def strip_bits(stage: GpuStage, hardware: Gpu) -> StripBits:
    """Of an operand, which has a shared layout."""
    assert stage.shared_layout
    columns, rows = stage.bits(stage.shared_layout.columns), stage.bits(stage.shared_layout.rows)
    others = [bit for bit in stage.bits(stage.axes) if bit not in columns + rows]
    width = log2(hardware.bank_bytes // stage.tiles[0].dtype.itemsize)
    return StripBits(columns[:width], rows, columns[width:] + others)


def _plain_strips(stage: GpuStage, sizes: list[int], width: int) -> StripBits | None:
    """Of any other tile that is a matrix of powers of two. Its last axis gives the columns."""
    sides = [(axis, size) for axis, size in zip(stage.axes, sizes, strict=True) if size > 1]
    if len(sides) < 2 or any(size != ceil_power(size) for size in sizes):
        return None
    columns, *slower = ([(axis, n) for n in range(log2(size))] for axis, size in reversed(sides))
    rows = [bit for bits in slower for bit in bits]
    return StripBits(columns[: log2(width)], rows, columns[log2(width) :])


def _layout(stage: GpuStage, bits: StripBits) -> Layout:
    fastest_first = runs(bits.row + bits.rows + bits.strips)
    digits = [(stage.axes.index(axis), 1 << low) for axis, low, _ in reversed(fastest_first)]
    used = {dim for dim, _ in digits}
    single = [(dim, 1) for dim in range(len(stage.axes)) if dim not in used]
    return Layout((*single, *digits))


def _rounded_up(size: int, unit: int) -> int:
    return math.ceil(size / unit) * unit


def _alignment(hardware: Gpu, swizzle: int, to_banks: bool) -> int:
    if swizzle:
        return hardware.swizzle_bytes
    return hardware.bank_bytes if to_banks else hardware.vector_bytes


def _unplaced(buffer: Buffer, hardware: Gpu, swizzle: int = 0, slots: int = 1) -> Allocation:
    pitch = _rounded_up(buffer.nbytes.hi, _alignment(hardware, swizzle, to_banks=slots > 1))
    return Allocation(buffer, pitch, swizzle, slots)


def _array(name: str, size: int, dtype: DType, hardware: Gpu) -> Allocation:
    return _unplaced(Buffer.plain(name, [as_expr(size)], dtype, Role.TILE), hardware)


def _tiles(schedule: GpuSchedule, stage: GpuStage) -> Iterator[Allocation]:
    """Each holds whole steps of the stage and of all its readers."""
    hardware, ring = schedule.hardware, schedule.ring_of(stage)
    users = [stage, *(reader for reader, _ in schedule.users[stage.name])]
    units = {axis: max(x.steps[axis] for x in users) for axis in stage.axes}
    kept = schedule.kept(stage).items()
    sizes = [_room(schedule, axis, max(n, 1), units[axis]) for axis, n in kept]
    for tile in stage.tiles:
        if stage.shared_layout:
            bits: StripBits | None = strip_bits(stage, hardware)
        else:
            bits = _plain_strips(stage, sizes, hardware.bank_bytes // tile.dtype.itemsize)
        layout = _layout(stage, bits) if bits else Layout.ordered(range(len(sizes)))
        row_bytes = tile.dtype.itemsize << len(bits.row) if bits else 0
        swizzle = row_bytes if row_bytes > hardware.vector_bytes else 0
        buffer = replace(tile, shape=tuple(map(as_expr, sizes)), layout=layout)
        yield _unplaced(buffer, hardware, swizzle, ring.slots if ring else 1)


def _room(schedule: GpuSchedule, axis: Axis, kept: int, step: int) -> int:
    """A pass may skip whole chunks at its start. A longer step then begins between two others."""
    chunks = [x.steps[axis] for x in schedule.stages if axis in x.over]
    starts_late = axis in masks.starts(schedule.kernel) and any(x < step for x in chunks)
    return _rounded_up(kept, step) + step * starts_late


def _wanted(schedule: GpuSchedule) -> tuple[list[Allocation], list[Allocation]]:
    """What must be in shared memory, and what may be in global memory instead."""
    hardware, required, optional = schedule.hardware, list[Allocation](), list[Allocation]()
    for stage in schedule.stages:
        if stage.tiles and not stage.over and stage.name not in schedule.in_registers:
            group = required if stage.shared_layout else optional
            group += _tiles(schedule, stage)
        if parts := merging(stage, hardware.lanes):
            size = math.prod(stage.steps[axis] for axis in stage.axes) << len(parts)
            optional.append(_array(f"{stage.name}_parts", size, stage.values[0].dtype, hardware))
        if schedule.skipping_loop(stage):
            lists = f"{stage.name}_flags", f"{stage.name}_live"
            required += (_array(name, schedule.threads, dtypes.i32, hardware) for name in lists)
        for number, ring in enumerate(x for x in stage.rings if x.bulk):
            count = ring.slots * (2 if schedule.producers else 1)  # for when each is full, and free
            required.append(_array(f"{stage.name}_counters{number}", count, dtypes.u64, hardware))
    for stream in weight_streams(schedule):
        dtype = dtypes.u8 if stream.load.dtype.is_field else stream.load.dtype
        required.append(_array(stream.name, stream.slots * stream.stretch, dtype, hardware))
        required.append(_array(f"{stream.name}_counters", stream.slots, dtypes.u64, hardware))
    return required, optional


def allocate(schedule: GpuSchedule) -> Storage:
    """Operands must be in shared memory. Of the rest, the smallest go there first."""
    for stage in (x for x in schedule.stages if x.product):
        _verify_operands(schedule, stage)
    hardware, (required, optional) = schedule.hardware, _wanted(schedule)
    queue = [(x, True) for x in sorted(required, key=lambda x: -x.pitch)]
    queue += [(x, False) for x in sorted(optional, key=lambda x: x.pitch)]
    capacity = hardware.private_cache - hardware.swizzle_bytes  # its start has to be aligned
    allocations, ends = {}, dict.fromkeys(Memory, 0)
    for wanted, is_required in queue:
        size = wanted.pitch * wanted.slots
        alignment = _alignment(hardware, wanted.swizzle, to_banks=is_required)
        fits = _rounded_up(ends[Memory.SHARED], alignment) + size <= capacity
        require(fits or not is_required, "its operands don't fit in shared memory")
        memory = Memory.SHARED if fits else Memory.SCRATCH
        start = _rounded_up(ends[memory], alignment)
        allocations[wanted.buffer.name] = replace(wanted, memory=memory, offset=start)
        ends[memory] = start + size
    scratch_bytes = _rounded_up(ends[Memory.SCRATCH], hardware.swizzle_bytes)
    return Storage(allocations, ends[Memory.SHARED], scratch_bytes)


def _verify_operands(schedule: GpuSchedule, stage: GpuStage) -> None:
    product = stage.product
    assert product
    row, depth = product.row, stage.bits([product.k])[: log2(product.row.depth)]
    sides = stage.bits(product.m)[: log2(row.rows)], stage.bits(product.n)[: log2(row.columns)]
    for load, side in zip(product.pairs[0], sides, strict=True):
        maker = schedule.makers[load.buffer]
        if maker.name not in schedule.in_registers:
            is_readable = _can_read(row, maker, side, depth, schedule.hardware)
            require(is_readable, f"{row.name} can't read {maker.name} as it is laid out")


def _can_read(
    row: Matrix, operand: GpuStage, side: list[Bit], depth: list[Bit], hardware: Gpu
) -> bool:
    """A matrix is read whole only if its rows, or its columns, are evenly spaced vectors."""
    bits = strip_bits(operand, hardware)
    along, down = (depth, side) if bits.row[0] == depth[0] else (side, depth)
    columns = bits.row + bits.strips
    if row.is_asynchronous:
        is_swizzled = operand.tiles[0].dtype.itemsize << len(bits.row) > hardware.vector_bytes
        return is_swizzled and _starts_with(columns, along) and _starts_with(bits.rows, down)
    loads = hardware.matrix_loads
    return loads is None or _starts_with(columns, along[: log2(loads.rows)])


def _starts_with(bits: list[Bit], first: list[Bit]) -> bool:
    return bits[: len(first)] == first
