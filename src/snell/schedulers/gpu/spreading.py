"""Decides which thread has each element of each tile.

Instructions and streams have their own needs. Every other stage follows its neighbours where that
is cheaper than meeting them in shared memory.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from snell.compiler.kernel.terms import Axis, Load
from snell.schedulers.gpu.access import address_order, axes_of, log2, run_length
from snell.schedulers.gpu.contractions import Block
from snell.schedulers.gpu.hardware import VECTOR
from snell.schedulers.gpu.schedule import Bit, GpuSchedule, GpuStage, Spread, restricted
from snell.schedulers.gpu.tiling import Tiler
from snell.schedulers.stages import ROOT

MEETING = 40  # instructions that a trip through shared memory is worth, besides its elements
MOST_FOLLOWING = 128  # elements in a thread


class Spreader:
    def __init__(self, schedule: GpuSchedule, tiler: Tiler) -> None:
        self.schedule, self.tiler, self.width = schedule, tiler, log2(schedule.threads)
        self.lanes = log2(schedule.hardware.lanes)
        self.spreads: dict[str, Spread] = {}
        self.edges = [
            (schedule[name], reader, load)
            for name, uses in schedule.users.items()
            for reader, load in uses
            if reader.name != name and schedule.aligned(schedule[name], reader)
            if not schedule[name].is_copy and self.may_hold(schedule[name], reader, load)
        ]

    def may_hold(self, maker: GpuStage, reader: GpuStage, load: Load) -> bool:
        """An instruction's first operand stays in registers if a tile makes it each time."""
        if not reader.product or not maker.panels:
            return reader.name not in self.tiler.blocks or reader.product is not None
        runs = [
            self.schedule.windows(self.schedule.placements[x.name], self.tiler.work.sizes)[0]
            for x in (maker, reader)
        ]
        from_tiles = any(x.buffer in self.schedule.makers for x in maker.loads)
        return from_tiles and runs[0] >= runs[1] and load in (a for a, _ in reader.product.pairs)

    def assign(self) -> dict[str, Spread]:
        stages = {x.name: x for x in self.schedule.stages if x.values}
        for name, block in self.tiler.blocks.items():
            self.spreads[name] = self.of_block(stages[name], block)
        for name in self.tiler.streams:
            self.spreads[name] = self.own(stages[name])
        while pending := [x for x in stages.values() if x.name not in self.spreads]:
            stage = max(pending, key=self.urgency)
            own, followed = self.own(stage), self.followed(stage)
            self.spreads[stage.name] = (
                followed if followed and self.follows(stage, followed, own) else own
            )
        return self.spreads

    def neighbours(self, stage: GpuStage) -> list[tuple[int, Sequence[Axis], Spread]]:
        """The tiles that it has in common with stages that are decided, the largest first."""
        found = []
        for maker, reader, load in self.edges:
            size = math.prod(maker.steps[axis] for axis in maker.axes)
            if reader is stage and maker.name in self.spreads:
                found.append((size, maker.axes, restricted(self.spreads[maker.name], maker.axes)))
            elif maker is stage and reader.name in self.spreads:
                decided = replace(reader, spread=self.spreads[reader.name])
                found.append((size, maker.axes, decided.holders(load)))
        return sorted(found, key=lambda x: -x[0])

    def urgency(self, stage: GpuStage) -> tuple[float, int, bool]:
        size, near = math.prod(stage.steps.values()), self.neighbours(stage)
        is_covered = bool(near) and near[0][0] == size
        return is_covered, size, bool(self.tiler.main(stage))

    def followed(self, stage: GpuStage) -> Spread | None:
        if not (near := self.neighbours(stage)):
            return None
        spread, taken = list[Bit | None]([None] * self.width), set[Axis]()
        for _, axes, theirs in near:
            fresh = restricted(theirs, frozenset(axes) - taken)
            if all(not (a and b) for a, b in zip(spread, fresh, strict=True)):
                spread = [a or b for a, b in zip(spread, fresh, strict=True)]
                taken.update(axes)
        spare = iter([bit for bit in self.ranked(stage) if bit[0] not in taken])
        return tuple(bit or next(spare, None) for bit in spread)

    def follows(self, stage: GpuStage, followed: Spread, own: Spread) -> bool:
        if stage.name == ROOT and any(restricted(followed, self.schedule.kernel.ordered)):
            return False
        ours, theirs = (
            math.prod(stage.steps.values()) >> sum(map(bool, x)) for x in (own, followed)
        )
        work = stage.operations + 1
        cheaper = theirs * work <= ours * (work + 2) + theirs + MEETING and theirs <= MOST_FOLLOWING
        if stage.name == ROOT and self.tiler.blocks and followed != own:
            return bool(self.tiler.choose("stored from registers", (cheaper, not cheaper)))
        return cheaper

    def ranked(self, stage: GpuStage) -> list[Bit]:
        """Its bits, from the best for a lane: neighbours in memory, a vector apart."""
        kernel, order, main = self.schedule.kernel, self.tiler.order(stage), self.tiler.main(stage)
        if stage.panels and not stage.is_copy and not main:
            order = list(dict.fromkeys([*stage.panels.columns, *order]))
        ordered = kernel.ordered if stage.name == ROOT else ()
        bits = stage.bits([axis for axis in order if axis not in ordered])
        vectors: list[Bit] = []
        for access in main[:2]:
            length = run_length(kernel, access)
            vectors += [(address_order(access)[0], n) for n in range(log2(length))]
        if not main and order:
            vectors = [
                (order[0], n)
                for n in range(log2(VECTOR // max(x.dtype.itemsize for x in stage.values)))
            ]
        vectors = [bit for bit in dict.fromkeys(vectors) if bit in bits]
        if not (stage.is_copy or stage.name in self.tiler.streams):  # rather no thread idle
            vectors = vectors[: max(len(bits) - self.width, 0)]
        rest = [bit for bit in bits if bit not in vectors]
        if stage.name in self.tiler.streams:  # what shares a stream's elements stays in one thread
            moving = axes_of(main[0])
            rest.sort(key=lambda bit: bit[0] not in moving)
            lanes, warps = rest[: self.lanes], rest[self.lanes :]
            shares = any(x.free < moving and x.free & {*stage.reduced} for x in stage.loads)
            options = ("along", "across") if shares else ("across", "along")
            if self.tiler.decide(stage, "warps", options) == "across":
                warps.sort(
                    key=lambda bit: (
                        bit[0] not in moving,
                        bit[0] in stage.reduced
                        or bit[0] not in self.tiler.work.inherited[stage.name],
                    )
                )
            return lanes + warps
        return rest

    def own(self, stage: GpuStage) -> Spread:
        bits = self.ranked(stage)[: self.width]
        return (*bits, *[None] * (self.width - len(bits)))

    def of_block(self, stage: GpuStage, block: Block) -> Spread:
        found = block.contraction
        down, across = stage.bits(found.m), stage.bits(found.n)
        if block.row is None:
            return self.of_patches(stage, down, across)
        spread: list[Bit | None] = list(stage.named(block.row.c.threads))
        down, across = down[log2(block.row.rows) :], across[log2(block.row.columns) :]
        tall = log2(block.row.rows // block.row.columns or 1)
        while len(spread) < self.width:  # the highest bits, which keeps each warp's patch square
            by_rows = (
                block.is_chained or block.row.is_asynchronous or len(down) + tall > len(across)
            )
            side = down if down and (by_rows or not across) else across
            spread.append(side.pop() if side else None)
        return tuple(spread)

    def of_patches(self, stage: GpuStage, down: list[Bit], across: list[Bit]) -> Spread:
        """Threads take the lowest bits, but for those that a vector in shared memory covers."""
        makers = (self.schedule.makers.get(x.buffer) for x in stage.loads)
        leading = {x.panels.columns[0] for x in makers if x and x.panels}
        spare = len(down) + len(across) - self.width
        shares = [min(max(spare // 2, spare - len(across)), len(down))]
        shares.append(spare - shares[0])
        sides = []
        for bits, share in zip((down, across), shares, strict=True):
            skip = min(share, 2) if bits and bits[0][0] in leading else 0
            sides.append(bits[skip : skip + len(bits) - share])
        rows, columns = sides
        return (*columns[:3], *rows[:2], *columns[3:], *rows[2:])
