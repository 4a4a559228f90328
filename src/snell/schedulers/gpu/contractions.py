"""A contraction's decisions: its instruction, and the rows, columns and depth of its tile."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from snell.compiler.kernel.terms import Axis
from snell.schedulers.gpu.access import ceil_power
from snell.schedulers.gpu.hardware import Matrix
from snell.schedulers.gpu.workload import Contraction
from snell.schedulers.stages import Stage

if TYPE_CHECKING:
    from snell.schedulers.gpu.tiling import Tiler

Sizes = dict[Axis, int]
Shape = tuple[int, int, int]  # rows, columns and threads
LENGTHS = 4, 8, 16, 32, 64, 128, 256
MOST_SHAPES = 12
MOST_ACCUMULATORS, MOST_IN_A_PATCH = 128, 64
MOST_PRODUCTS = 5  # for which cutting floats into pieces is the first choice
FEEDING = 48  # a tile of m by n takes about 1 + this / m + this / n of its arithmetic's time
PATCHES, NONE = "patches", "none"


@dataclass(frozen=True)
class Block:
    """A contraction's tile, and the instruction for it. With none, each thread has a patch."""

    contraction: Contraction
    row: Matrix | None
    sizes: Sizes
    threads: int
    is_chained: bool  # its columns are reduced in turn, or it reads such a stage
    outer: Sizes  # where it is summed at each step of its reader's loop, the steps to feed at once


class Chooser:
    def __init__(self, tiler: Tiler, stage: Stage, found: Contraction) -> None:
        self.tiler, self.work, self.stage, self.found = tiler, tiler.work, stage, found
        self.given, self.is_first = tiler.given(stage), stage.name not in tiler.wishes
        self.is_chained = not self.is_first or not self.work.chunked.isdisjoint(found.n)
        reader, *others = tiler.read_by[stage.name]
        is_nested = not others and reader.walked and {*reader.span} == {*stage.axes}
        self.passes_around = reader.walked[-1] if is_nested else None

    def choose(self) -> Block | None:
        found, families = self.found, dict[str, list[Matrix]]()
        for row in sorted(found.rows, key=lambda x: x.cost * found.rows[x] / x.depth):
            families.setdefault(row.name.partition("/")[0], []).append(row)
        shapes = {name: self.shapes(rows) for name, rows in families.items()}
        shapes[PATCHES] = self.shapes([None])

        def rank(name: str) -> int:
            if name == PATCHES:
                return 1
            row = families[name][0]
            is_idle = row.is_asynchronous and self.work.volume(found.m) < row.rows
            return 2 if is_idle or found.rows[row] > MOST_PRODUCTS else 0

        names = sorted((name for name in shapes if shapes[name]), key=rank)
        names = [*names, NONE] if found.is_full else [NONE, *names]
        if (name := self.tiler.decide(self.stage, "instruction", names)) == NONE:
            return None
        shape = self.tiler.decide(self.stage, "tile", list(shapes[name])[:MOST_SHAPES])
        return self.deepen(*shapes[name][shape], shape[2])

    def deepen(self, row: Matrix | None, sizes: Sizes, threads: int) -> Block | None:
        found, stage, nbytes = self.found, self.stage, self.tiler.thrift.depth
        item = row.operands[0].itemsize if row else max(x.dtype.itemsize for x in stage.loads)
        least, whole = row.depth if row else 1, ceil_power(found.k.extent.hi)
        steps = [n // item for n in (nbytes if row else nbytes // 2, 64, 128, 256)]
        steps = [whole, *steps] if self.is_chained and whole <= 128 else steps
        steps = [max(min(n, whole), least) for n in steps]
        depth = self.given.get(found.k) or self.tiler.decide(stage, "depth", steps)
        if depth < least:
            return None
        outer = {}
        if self.passes_around and self.passes_around not in (*found.m, *found.n) and depth >= whole:
            step = min(nbytes // item // depth, ceil_power(self.passes_around.extent.hi))
            outer = {self.passes_around: step} if step > 1 else {}
        sizes = dict.fromkeys(stage.span, 1) | sizes | {found.k: depth}
        return Block(found, row, sizes, threads, self.is_chained, outer)

    def shapes(self, rows: Sequence[Matrix | None]) -> dict[Shape, tuple[Matrix | None, Sizes]]:
        """Those that a family of instructions can take, the most promising first."""
        found, tiler, merits, options = self.found, self.tiler, {}, {}
        doubled = bool(self.is_chained or self.passes_around) + any(
            x and found.rows[x] > 1 for x in rows
        )
        most = tiler.thrift.accumulators / 2**doubled if self.is_first else MOST_ACCUMULATORS
        counts = [tiler.threads] if tiler.threads else [256, 128]
        for shape in itertools.product(LENGTHS, LENGTHS, counts):
            m, n, threads = shape
            fitting = [x for x in rows if x is None or (x.rows <= m and x.columns <= n)]
            down, across = self.side(found.m, m), self.side(found.n, n)
            if not fitting or down is None or across is None:
                continue
            row, sizes = max(fitting, key=lambda x: x.columns if x else 0), down | across
            if (each := self.accumulators(row, shape)) is None:
                continue
            own = {a: sizes.get(a, 1) for a in self.stage.axes}
            waves = math.ceil(tiler.count(own) / tiler.hardware.threads)
            rest = sizes.keys() - tiler.divided
            turns = math.prod(math.ceil(self.work.sizes[a] / sizes[a]) for a in rest)
            time = waves * turns * max(each, 8) * (threads + 16) * (1 + FEEDING / m + FEEDING / n)
            repeats = not self.is_first and turns > 1  # the stages ahead would run at each turn
            merits[shape], options[shape] = (repeats, max(each / most, 1), time), (row, sizes)
        return {shape: options[shape] for shape in sorted(merits, key=merits.__getitem__)}

    def accumulators(self, row: Matrix | None, shape: Shape) -> float | None:
        """For each thread. None if the shape is of no use."""
        m, n, threads = shape
        each = m * n / threads
        if row is None:
            return each if 1 <= each <= MOST_IN_A_PATCH else None
        has_rows = m * row.lanes >= threads * row.rows  # for each of those that execute it
        if row.is_asynchronous and (not has_rows or n > row.columns):
            return None
        if self.is_chained and not has_rows and m >= 64:  # warps would meet at every step
            return None
        return each if each <= MOST_ACCUMULATORS else None

    def side(self, axes: Sequence[Axis], length: int) -> Sizes | None:
        """Steps of some axes that come to `length` together, if there are any."""
        given = {axis: self.given[axis] for axis in axes if axis in self.given}
        sizes, left = {}, length // math.prod(given.values())
        for axis in (x for x in axes if x not in given):
            sizes[axis] = max(min(left, ceil_power(axis.extent.hi)), 1)
            left //= sizes[axis]
        if left > 1 and sizes and length <= 64:  # the instruction may need more than there is
            sizes[next(iter(sizes))] *= left
        return sizes | given if math.prod((sizes | given).values()) == length else None
