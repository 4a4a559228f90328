"""Decides which thread has each element of each tile.

Instructions and streams have their own needs. Every other stage follows its neighbours where that
is cheaper than meeting them in shared memory.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from snell.compiler.kernel.terms import Axis, Load
from snell.schedulers.gpu import space
from snell.schedulers.gpu.access import Access, address_order, axes_of, log2, run_length
from snell.schedulers.gpu.heuristics import spreading, tiles
from snell.schedulers.gpu.schedule import Bit, GpuSchedule, GpuStage, Spread, restricted
from snell.schedulers.gpu.tiles import ContractionTile
from snell.schedulers.gpu.tiling import Tiler
from snell.schedulers.stages import ROOT


class _Neighbour(NamedTuple):
    """A tile that a stage has in common with one whose spread is decided."""

    size: int
    axes: Sequence[Axis]
    spread: Spread


class Spreader:
    def __init__(self, schedule: GpuSchedule, tiler: Tiler) -> None:
        self.schedule, self.tiler, self.hardware = schedule, tiler, schedule.hardware
        self.thread_bits = log2(schedule.threads)
        self.spreads: dict[str, Spread] = {}
        self.edges = [
            (schedule[name], reader, load)
            for name, uses in schedule.users.items()
            for reader, load in uses
            if self.may_hold(schedule[name], reader, load)
        ]

    def may_hold(self, maker: GpuStage, reader: GpuStage, load: Load) -> bool:
        """Whether a tile could stay in registers between two stages. An instruction's first
        operand can, if it is made from other tiles each time."""
        schedule = self.schedule
        is_shared = maker.is_copy or maker.is_result
        if reader.name == maker.name or is_shared or not schedule.aligned(maker, reader):
            return False
        if reader.product is None:
            return reader.name not in self.tiler.contractions
        if maker.shared_layout is None:
            return True
        made, read = (schedule.extents(x, self.tiler.work.sizes)[0] for x in (maker, reader))
        from_tiles = any(x.buffer in schedule.makers for x in maker.loads)
        return from_tiles and made >= read and load in (a for a, _ in reader.product.pairs)

    def assign(self) -> dict[str, Spread]:
        stages = {x.name: x for x in self.schedule.stages if x.values}
        for name, tile in self.tiler.contractions.items():
            self.spreads[name] = self.of_contraction(stages[name], tile)
        for name in self.tiler.streams:
            self.spreads[name] = self.own(stages[name])
        while pending := [x for x in stages.values() if x.name not in self.spreads]:
            stage = max(pending, key=self.urgency)
            spread, followed = self.own(stage), self.followed(stage)
            if followed and self.follows(stage, followed, spread):
                spread = followed
            self.spreads[stage.name] = spread
        return self.spreads

    # Following neighbours

    def neighbours(self, stage: GpuStage) -> list[_Neighbour]:
        """The largest first."""
        found = []
        for maker, reader, load in self.edges:
            if reader is stage and maker.name in self.spreads:
                spread = restricted(self.spreads[maker.name], maker.axes)
            elif maker is stage and reader.name in self.spreads:
                spread = replace(reader, spread=self.spreads[reader.name]).holders(load)
            else:
                continue
            size = math.prod(maker.steps[axis] for axis in maker.axes)
            found.append(_Neighbour(size, maker.axes, spread))
        return sorted(found, key=lambda x: -x.size)

    def urgency(self, stage: GpuStage) -> tuple[bool, int, bool]:
        """First come the stages whose whole tile a neighbour has spread, and then the largest."""
        size, near = math.prod(stage.steps.values()), self.neighbours(stage)
        is_covered = bool(near) and near[0].size == size
        return is_covered, size, bool(self.tiler.global_accesses(stage))

    def followed(self, stage: GpuStage) -> Spread | None:
        """The spread that agrees with as many of its neighbours as it can."""
        near = self.neighbours(stage)
        if not near:
            return None
        spread: list[Bit | None] = [None] * self.thread_bits
        taken: set[Axis] = set()
        for neighbour in near:
            fresh = restricted(neighbour.spread, frozenset(neighbour.axes) - taken)
            if not any(a and b for a, b in zip(spread, fresh, strict=True)):
                spread = [a or b for a, b in zip(spread, fresh, strict=True)]
                taken.update(neighbour.axes)
        spare = iter([bit for bit in self.ranked(stage) if bit[0] not in taken])
        return tuple(bit or next(spare, None) for bit in spread)

    def follows(self, stage: GpuStage, followed: Spread, own: Spread) -> bool:
        if stage.name == ROOT and any(restricted(followed, self.schedule.kernel.ordered)):
            return False
        is_cheaper = spreading.is_following_cheaper(stage, followed, own)
        if stage.name == ROOT and self.tiler.contractions and followed != own:
            likely = is_cheaper, not is_cheaper
            return self.tiler.choose("stored from registers", space.EITHER, likely)
        return is_cheaper

    # A stage's own spread

    def own(self, stage: GpuStage) -> Spread:
        bits = self.ranked(stage)[: self.thread_bits]
        return (*bits, *[None] * (self.thread_bits - len(bits)))

    def ranked(self, stage: GpuStage) -> list[Bit]:
        """Its bits, from the best for a lane: neighbours in memory, a vector apart."""
        order, moved = self.tiler.order(stage), self.tiler.global_accesses(stage)
        if stage.shared_layout and not stage.is_copy and not moved:
            order = list(dict.fromkeys([*stage.shared_layout.columns, *order]))
        ordered = self.schedule.kernel.ordered if stage.name == ROOT else ()
        bits = stage.bits([axis for axis in order if axis not in ordered])
        vectors = [bit for bit in self.vector_bits(stage, order, moved) if bit in bits]
        is_stream = stage.name in self.tiler.streams
        if not (stage.is_copy or is_stream):  # shorter vectors are better than idle threads
            vectors = vectors[: max(len(bits) - self.thread_bits, 0)]
        rest = [bit for bit in bits if bit not in vectors]
        return self.ranked_for_stream(stage, rest, axes_of(moved[0])) if is_stream else rest

    def vector_bits(self, stage: GpuStage, order: list[Axis], moved: list[Access]) -> list[Bit]:
        """Those that a thread should keep to itself, so that it moves whole vectors."""
        if order and not moved:
            length = self.hardware.vector_bytes // max(x.dtype.itemsize for x in stage.values)
            return [(order[0], n) for n in range(log2(length))]
        found: list[Bit] = []
        for access in moved[: tiles.COALESCED]:
            length = run_length(self.schedule.kernel, access, self.hardware)
            found += [(address_order(access)[0], n) for n in range(log2(length))]
        return list(dict.fromkeys(found))

    def ranked_for_stream(
        self, stage: GpuStage, bits: list[Bit], moving: frozenset[Axis]
    ) -> list[Bit]:
        """What shares a stream's elements comes last, and so stays in one thread."""
        bits = sorted(bits, key=lambda bit: bit[0] not in moving)
        lane_bits = log2(self.hardware.lanes)
        lanes, warps = bits[:lane_bits], bits[lane_bits:]
        shares = any(x.free < moving and not x.free.isdisjoint(stage.reduced) for x in stage.loads)
        likely = spreading.warp_directions(shares)
        if self.tiler.decide("warps", stage, space.WARP_DIRECTIONS, likely) == space.ACROSS:
            outputs = self.tiler.work.inherited[stage.name].difference(stage.reduced)
            warps.sort(key=lambda bit: (bit[0] not in moving, bit[0] not in outputs))
        return lanes + warps

    # Contractions

    def of_contraction(self, stage: GpuStage, tile: ContractionTile) -> Spread:
        """Lanes go as the instruction has them. Warps take the highest bits of the longer side,
        which keeps each warp's patch square."""
        row = tile.row
        down, across = stage.bits(tile.contraction.m), stage.bits(tile.contraction.n)
        if row is None:
            return self.of_patches(stage, down, across)
        spread: list[Bit | None] = list(stage.named(row.c.threads))
        down, across = down[log2(row.rows) :], across[log2(row.columns) :]
        taller = log2(row.rows // row.columns or 1)
        keeps_rows_whole = tile.is_chained or row.is_asynchronous
        while len(spread) < self.thread_bits:
            by_rows = keeps_rows_whole or len(down) + taller > len(across)
            side = down if down and (by_rows or not across) else across
            spread.append(side.pop() if side else None)
        return tuple(spread)

    def of_patches(self, stage: GpuStage, down: list[Bit], across: list[Bit]) -> Spread:
        """Threads take the lowest bits, but for those that a vector in shared memory covers."""
        makers = (self.schedule.makers.get(x.buffer) for x in stage.loads)
        leading = {x.shared_layout.columns[0] for x in makers if x and x.shared_layout}

        def for_threads(bits: list[Bit], kept: int) -> list[Bit]:
            is_leading = bits and bits[0][0] in leading
            skipped = min(kept, log2(spreading.PATCH_VECTOR)) if is_leading else 0
            return bits[skipped : skipped + len(bits) - kept]

        patch = len(down) + len(across) - self.thread_bits  # the bits that each thread keeps
        height = min(max(patch // 2, patch - len(across)), len(down))
        rows, columns = for_threads(down, height), for_threads(across, patch - height)
        wide, tall = log2(spreading.LANES_ACROSS), log2(spreading.LANES_DOWN)
        return (*columns[:wide], *rows[:tall], *columns[wide:], *rows[tall:])
