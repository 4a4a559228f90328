"""What a stage does at one step of its loops, as statements over flat memory."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

from snell.compiler.kernel import terms
from snell.compiler.kernel.layout import Buffer, Layout
from snell.compiler.kernel.online import Carry
from snell.compiler.kernel.terms import Axis, Const, Load, Reduce, Store, Term, binary
from snell.compiler.roles import Role
from snell.ir.graph import Combiner, Op
from snell.ir.symbolic import Expr, Shape, Size, Var, as_expr, minimum, product, total
from snell.schedulers import nest
from snell.schedulers.cpu.hardware import CACHE_LINE
from snell.schedulers.cpu.nest import (
    SCALAR,
    Accumulate,
    Lanes,
    Multiply,
    Prefetch,
    Register,
    Strided,
    Write,
)
from snell.schedulers.cpu.panels import panels
from snell.schedulers.cpu.prefetches import prefetches
from snell.schedulers.cpu.schedule import CpuSchedule, CpuStage
from snell.schedulers.cpu.scopes import Code, Registers, Scope
from snell.schedulers.instructions import factors, operand
from snell.schedulers.nest import Declare, If
from snell.schedulers.stages import Kind, inherited


class Statements:
    def __init__(self, schedule: CpuSchedule) -> None:
        self.schedule = schedule
        self.numbers = defaultdict[str, "itertools.count[int]"](itertools.count)
        self.placed: dict[object, Term] = {}
        self.walk = cache(lambda term: terms.walk([term]))
        self.inherited = inherited(schedule.stages)

    def name(self, stem: str) -> str:
        return f"{stem}_{next(self.numbers[stem])}"

    def tile_layout(self, stage: CpuStage) -> Layout:
        dims = {axis: dim for dim, axis in enumerate(stage.axes)}
        if (vector := self.schedule.tile_vector(stage)) is None:
            return Layout.ordered(range(len(dims)))
        across = dims.get(vector.axis)
        deep = dims.get(vector.depth) if vector.depth else None
        if across is not None and deep is not None:
            order = sorted(dims.values(), key=lambda dim: (dim != across, dim == deep))
            return panels(order, across, vector.lanes, (deep, vector.group))
        last = deep if across is None else across
        return Layout.ordered(sorted(dims.values(), key=lambda dim: dim == last))

    def writes_whole_vectors(self, stage: CpuStage) -> bool:
        """A tile's rows are padded, so the lanes past its end can be written with the others."""
        if stage.vector and stage.vector.depth in stage.axes:
            return True  # into panels
        digits = self.tile_layout(stage).digits
        plain = bool(stage.tiles) and len(digits) == len(stage.axes) > 0
        return plain and stage.vector is not None and stage.axes[digits[-1][0]] == stage.vector.axis

    def lanes(
        self, stage: CpuStage, scope: Scope, deep: bool = False
    ) -> tuple[Lanes, dict[Axis, Expr]]:
        """A statement's lanes, and what each adds to the start of its axis's window."""
        if (vector := stage.vector) is None:
            return SCALAR, {}
        own = {vector.axis: Axis("lane", vector.lanes)}
        if vector.depth and (deep or vector.depth in stage.axes):
            own[vector.depth] = Axis("depth", vector.group)
        lanes = Lanes(tuple(own.values()), scope.windows[vector.axis].size)
        return lanes, {axis: lane.expr for axis, lane in own.items()}

    def at(self, root: Term, scope: Scope, lanes: Mapping[Axis, Expr] = {}) -> Term:
        """A term at the current step of the loops, with flat addresses."""
        values: dict[Var, Expr] = {a: scope.windows[a].start + lanes.get(a, 0) for a in root.free}
        new: dict[Term, Term] = {}
        for term in self.walk(root):
            tile = scope.tiles.get(term.buffer) if isinstance(term, Load) else None
            own = {var: values[var] for var in terms.leaves(term) if var in values}
            key = term, tile, *own.values(), *map(new.get, term.children)
            if key not in self.placed:  # unrolled copies have most of their loads in common
                moved = terms.rebuild(term, new, own)
                is_access = isinstance(term, Load | Store)
                self.placed[key] = _flatten(moved, tile) if is_access else moved
            new[term] = self.placed[key]
        return new[root]

    def write(
        self, stage: CpuStage, value: Term, scope: Scope, combiner: Combiner | None = None
    ) -> Write:
        """Store a value, which is already in terms of the loops, to the stage's tile."""
        spatial = stage.vector is not None and stage.vector.axis in stage.axes
        lanes, offsets = self.lanes(stage, scope) if spatial else (SCALAR, {})
        (tile,) = stage.tiles
        target = self.at(terms.load(tile, (axis.expr for axis in stage.axes)), scope, offsets)
        (address,) = terms.loads([target])
        held = terms.cast(value, address.dtype)
        store = Store(address.dtype, address.buffer, address.index, held, combiner)
        return Write(store, lanes, self.writes_whole_vectors(stage))

    def clear(self, stage: CpuStage, scope: Scope) -> Code:
        fold, dtype = stage.carry or stage.values[0], stage.tiles[0].dtype
        assert isinstance(fold, Carry | Reduce)
        first = self.start_of(stage, scope) or Const(dtype, fold.combiner.identity(dtype))
        return [self.write(stage, first, scope)]

    def start_of(self, stage: CpuStage, scope: Scope) -> Term | None:
        spatial = stage.vector is not None and stage.vector.axis in stage.axes
        offsets = self.lanes(stage, scope)[1] if spatial else {}
        return stage.start and self.at(stage.start, scope, offsets)

    def seed(self, stage: CpuStage, scope: Scope, registers: Registers) -> Code:
        """Loading an accumulator with its sum's start is free, where adding that later is not."""
        parts, start = registers.get(_element(stage, scope)), self.start_of(stage, scope)
        if not parts or not start:
            return []
        return [Accumulate(next(iter(parts.values())), (start,), self.lanes(stage, scope)[0])]

    def innermost(self, stage: CpuStage, scope: Scope, registers: Registers | None) -> Code:
        code: Code = []
        lanes, offsets = self.lanes(stage, scope, deep=True)
        for value in stage.values:
            if isinstance(value, Reduce) and registers is not None:
                code += self.accumulate(stage, value, scope, registers)
                continue
            placed = self.at(value, scope, offsets)
            code += prefetches(stage, [placed], lanes, self.name)
            code.append(
                Write(placed, lanes, streamed=stage.streams)
                if isinstance(placed, Store)
                else self.write(stage, placed, scope)
            )
        return code

    def accumulate(
        self, stage: CpuStage, value: Reduce, scope: Scope, registers: Registers
    ) -> Code:
        lanes, offsets = self.lanes(stage, scope, deep=True)
        vector, operands = stage.vector, [value.body]
        row = vector.instruction if vector else None
        if vector and row:
            pair = factors(value)[::-1] if vector.swapped else factors(value)
            operands = [operand(x, dtype) for x, dtype in zip(pair, row.operands, strict=True)]
        parts = registers.setdefault(_element(stage, scope), {})
        part = tuple(n for loop, n in scope.copy if loop.kind is Kind.PARTIAL)
        if part not in parts:
            name = self.name("acc")
            parts[part] = Register(value.dtype, name, value.combiner, lanes.axes[:1], row)
        if row and row.takes_addresses:
            return self.multiply(stage, parts[part], operands, scope)
        placed = tuple(self.at(x, scope, offsets) for x in operands)
        masked = vector is not None and vector.axis in stage.reduced and lanes.is_partial
        early = [*prefetches(stage, placed, lanes, self.name), *self.next_panels(stage, scope)]
        return [*early, Accumulate(parts[part], placed, lanes, masked)]

    def multiply(
        self, stage: CpuStage, register: Register, operands: Sequence[Term], scope: Scope
    ) -> Code:
        vector, row, code = stage.vector, register.instruction, Code()
        assert vector and vector.depth and row
        lanes, offsets = self.lanes(stage, scope, deep=True)
        word, down, step = Axis("word", row.words), Axis("row", row.height), Axis("step", row.steps)
        offsets[vector.depth] += word.expr * row.depth
        a = self.at(operands[0], scope, offsets)
        moves, height = {vector.depth: step.expr}, down.extent
        if vector.rows:
            moves[vector.rows], height = down.expr, scope.windows[vector.rows].size
        b = self.at(operands[1], scope, moves)
        words = self.in_memory(a, word, word.extent, lanes, code)
        steps = Lanes((step,), step.extent)
        rows = self.in_memory(b, down, height, steps, code)
        each = [terms.substitute(a, {word: as_expr(n)}) for n in range(row.words)]
        early = [*prefetches(stage, each, lanes, self.name), *self.next_panels(stage, scope)]
        return [*early, *code, Multiply(register, words, rows)]

    def in_memory(self, value: Term, runs: Axis, count: Expr, lanes: Lanes, code: Code) -> Strided:
        """So many vectors of a value: where they lie already, or else in a copy."""
        sizes, axes = [axis.extent.lo for axis in lanes.axes], (runs, *lanes.axes)
        width, *dense = (math.prod(sizes[n:]) for n in range(len(axes)))
        if isinstance(value, Load) and count == runs.extent and not lanes.is_partial:
            stride, *strides = map(value.index[0].stride, axes)
            is_listed = any(x.free.intersection(axes) for x in value.children)
            if stride is not None and strides == dense and not is_listed:
                first = value.index[0].substitute(dict.fromkeys(axes, 0))
                return Strided(value.buffer, first, stride)
        copy = Buffer.plain(self.name("operand"), [runs.extent * width], value.dtype, Role.TILE)
        place = total(x.expr * n for x, n in zip(lanes.axes, dense, strict=True))
        code.append(Declare(copy))
        for n in range(min(count.hi, runs.extent.lo)):
            vector = terms.substitute(value, {runs: as_expr(n)})
            write = Write(Store(value.dtype, copy, (place + n * width,), vector, None), lanes, True)
            code.append(write if count.lo > n else If(count - n, [write]))
        return Strided(copy, as_expr(0), width)

    def next_panels(self, stage: CpuStage, scope: Scope) -> Iterator[Prefetch]:
        """This tile's part of the next panel is asked for as fast as the tile reads its own."""
        steps = {loop.axis: loop.step for loop in stage.loops if loop.rolled}
        for load, rows, parts in stage.next_panels:
            is_first_row = not any(n for loop, n in scope.copy if loop.axis == rows)
            if not is_first_row or not stage.vector:
                continue
            columns = stage.vector.axis
            walked = load.free - self.inherited[stage.name] - {columns}
            first = {axis: -scope.windows[axis].start for axis in walked}
            # A lone tile of rows has no time to spare, and so asks only for what it has read.
            has_several = minimum((rows.extent - 1) // steps.get(rows, 1), 1)
            across = {columns: has_several * steps.get(columns, columns.extent.hi)}
            layout, elements = load.buffer.layout, math.prod(axis.extent.hi for axis in walked)
            bits = layout.packed or 8 * load.dtype.itemsize
            length = elements * self.schedule.hardware.panel * bits // 8 // layout.planes
            start = self.address(load, scope, first)
            done = self.address(load, scope, {}) - start
            begins_line = start.terms.get((), 0) % CACHE_LINE == 0
            if begins_line and done.terms.get((), 0) % (CACHE_LINE * parts) < CACHE_LINE:
                part = scope.windows[rows].start // steps.get(rows, 1) % parts
                ahead = self.address(load, scope, first | across) + part * (length // parts)
                for plane in range(layout.planes):
                    skipped = load.buffer.nbytes // layout.planes * plane
                    yield Prefetch(load.buffer, ahead + done // parts + skipped)

    def address(self, load: Load, scope: Scope, moves: Mapping[Axis, Expr]) -> Expr:
        """In bytes of the first plane, so many steps on from the current ones."""
        values: dict[Var, Size] = {x: scope.windows[x].start + moves.get(x, 0) for x in load.free}
        index = [at.substitute(values) for at in load.index]
        return load.buffer.layout.locate(load.buffer.shape, index)[0] * load.dtype.itemsize

    def drain(self, stage: CpuStage, scope: Scope, registers: Registers) -> Code:
        """Merge the partial sums and lanes that belong to one element, and store it."""
        (value,) = stage.values
        assert isinstance(value, Reduce)
        code: Code = []
        element = _element(stage, scope)
        if stage.vector and stage.vector.rows:  # the last loop goes through a register's rows
            parts = [replace(x, row=element[-1]) for x in registers.get(element[:-1], {}).values()]
        else:
            parts = list(registers.get(element, {}).values())
        result: Term = (
            parts[0] if parts else Const(value.dtype, value.combiner.identity(value.dtype))
        )
        if len(parts) > 1:
            result = merged = replace(parts[0], name=self.name("acc"), instruction=None, row=0)
            lanes = Lanes(merged.lanes, product(axis.extent for axis in merged.lanes))
            code += [Declare(merged), *(Accumulate(merged, (part,), lanes) for part in parts)]
        if parts and stage.vector and stage.vector.axis in stage.reduced:
            result = Reduce(value.dtype, value.combiner, parts[0].lanes, result)
        if not stage.revisits and not stage.is_seeded and (start := self.start_of(stage, scope)):
            result = binary(Op.ADD, result, start)
        combiner = value.combiner if stage.revisits else None
        return [*code, self.write(stage, result, scope, combiner)]


def _flatten(term: Term, tile: tuple[Buffer, Shape] | None) -> Term:
    if not isinstance(term, Load | Store):
        return term
    buffer, origin = tile or (term.buffer, (as_expr(0),) * len(term.index))
    index = [at - start for at, start in zip(term.index, origin, strict=True)]
    offset, field = buffer.layout.locate(buffer.shape, index)
    if isinstance(term, Store):
        return replace(term, index=(offset,))
    return terms.cast(nest.element(buffer, offset, field, buffer.layout.packed), term.dtype)


def _element(stage: CpuStage, scope: Scope) -> tuple[int, ...]:
    """Which of the register tile's elements this copy of the body works on."""
    return tuple(n for loop, n in scope.copy if loop.axis in stage.axes)
