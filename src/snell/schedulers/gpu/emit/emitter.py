"""Writes a block's schedule out as one thread's program. No choices are left."""

from dataclasses import replace
from functools import partial

from snell.compiler.kernel import terms
from snell.compiler.kernel.terms import Const
from snell.schedulers.gpu.boxes import Box
from snell.schedulers.gpu.emit import (
    barriers,
    bounds,
    bulk,
    flags,
    hoisting,
    loops,
    reductions,
    roles,
)
from snell.schedulers.gpu.emit.nest import (
    AwaitEarlier,
    AwaitProducts,
    AwaitStores,
    Code,
    Roles,
    ThreadProgram,
)
from snell.schedulers.gpu.emit.places import ZERO, Array, Places, Scope
from snell.schedulers.gpu.emit.pointwise import Pointwise
from snell.schedulers.gpu.emit.products import Products, accumulators
from snell.schedulers.gpu.emit.rings import Pipeline
from snell.schedulers.gpu.emit.streams import Streamer
from snell.schedulers.gpu.emit.tasks import Grid
from snell.schedulers.gpu.heuristics import emit as heuristics
from snell.schedulers.gpu.schedule import GpuSchedule, GpuStage
from snell.schedulers.stages import ROOT, carries_of


def emit(schedule: GpuSchedule) -> ThreadProgram:
    return _Emitter(schedule).program()


class _Emitter:
    def __init__(self, schedule: GpuSchedule) -> None:
        self.schedule, self.places, self.boxes = schedule, Places(schedule), list[Box]()
        self.grid = Grid(self.places)
        self.streamer = Streamer(self.grid)
        self.bulk: set[str] = set()  # the copies that no thread makes
        self.pending: dict[str, int] = {}  # steps by which a stage's instructions lag its loop

    def program(self) -> ThreadProgram:
        schedule, places, grid, root = self.schedule, self.places, self.grid, self.schedule[ROOT]
        body = grid.checks()
        scope = self.children(root, 0, grid.whole, body) if grid.loops else grid.whole
        body += grid.each(scope, lambda x: self.descend(root, len(grid.loops), x, None))
        body += self.await_stores()
        whole = [*self.streamer.start(), AwaitEarlier(), *grid.if_busy(body)]
        rings = {x.name for x in schedule.stages if schedule.ring_of(x)}
        tiles = places.storage.allocations.keys() - rings
        code = barriers.insert(roles.of_consumers(whole) if schedule.producers else whole, tiles)
        code = hoisting.hoisted(code, heuristics.early_registers(schedule))
        if schedule.producers:
            code = [Roles(roles.of_producer(places.preamble + whole), code)]
        return ThreadProgram(
            schedule,
            thread=places.thread,
            block=grid.block,
            blocks=grid.blocks,
            tasks=grid.tasks,
            body=places.preamble + code,
            storage=places.storage,
            boxes=self.boxes,
            publishes=self.publishes(),
        )

    def publishes(self) -> bool:
        """Whether threads are on one side of a tile, and an asynchronous unit on the other."""
        schedule = self.schedule
        return bool(schedule.result or self.streamer.streams) or any(
            (maker.name in self.bulk) != x.is_asynchronous
            for maker in schedule.stages
            if maker.shared_layout and maker.name not in schedule.in_registers
            for x, _ in schedule.users[maker.name]
        )

    def await_stores(self) -> Code:
        if (result := self.schedule.result) is None:
            return []
        return [AwaitStores(terms.load(result.tiles[0], [ZERO, ZERO]))]

    def begun_by(self, stage: GpuStage) -> list[GpuStage]:
        """The stages whose tiles begin where this one is placed: its own, or its carries'."""
        if stage.carry:
            return []
        return [self.schedule[x.name] for x in carries_of(stage, self.schedule.stages)] or [stage]

    def enter(self, stage: GpuStage, scope: Scope, code: Code) -> Scope:
        """The scope of a stage that is placed here: it starts some axes anew."""
        inner = scope
        for axis in (*sorted(self.schedule.placement(stage.name).whole), *stage.walked):
            # A tile must reach as far as the stage around it, which may serve more rows.
            stop = None if axis in stage.reduced else scope.stops.get(axis)
            stop = stop or bounds.stop(self.places, axis, scope, code)
            start = bounds.start(self.places, stage, axis, stop, scope, code)
            inner = replace(inner.narrowed(axis, start, None), stops={**inner.stops, axis: stop})
        names = [x.name for x in self.begun_by(stage)]
        return replace(inner, origins={**inner.origins, **dict.fromkeys(names, inner.starts)})

    def children(self, owner: GpuStage, depth: int, scope: Scope, code: Code) -> Scope:
        """Compute the stages that are placed here, and return a scope that sees their tiles."""
        schedule, places = self.schedule, self.places
        for stage in schedule.children.get((owner.name, depth), ()):
            inner = self.enter(stage, scope, code)
            scope = replace(scope, origins=inner.origins)
            if schedule.ring_of(stage):
                continue
            for maker in self.begun_by(stage):
                if maker.name in schedule.in_registers:
                    bits = accumulators(maker)
                    for tile in maker.tiles:
                        places.arrays[tile.name] = places.declare(tile.name, tile.dtype, bits, code)
                code += self.clear(maker, inner)
            computed = self.descend(stage, 0, inner, None)
            guard = schedule.guard(stage)
            code += (
                flags.if_set(places, guard.flag, scope, computed, guard.whole)
                if guard
                else computed
            )
        return scope

    def clear(self, stage: GpuStage, scope: Scope) -> Code:
        if not stage.carry:
            return []
        dtype = stage.tiles[0].dtype
        first = Const(dtype, stage.carry.combiner.identity(dtype))
        return loops.nested(
            self.places,
            stage.loops,
            scope,
            lambda x: Pointwise(self.places, stage, x).compute([first]),
        )

    def descend(self, stage: GpuStage, depth: int, scope: Scope, sums: Array | None) -> Code:
        """A stage from its loop at `depth` inwards."""
        code, places = Code(), self.places
        scope = self.children(stage, depth, scope, code)
        reduces = bool(stage.reduced and stage.values)
        begins = reduces and sums is None and stage.loops[depth].axis in stage.reduced
        sums = reductions.begin(places, stage, scope, code) if begins else sums
        if depth == len(stage.loops):
            code += self.await_stores() if stage.is_result else []
            inner = self.innermost(stage, self.streamer.read(stage, scope, code), sums)
        else:
            trips = loops.Trips.all_of(places, stage.loops[depth], scope)
            write = partial(self.loop, stage, depth, sums)
            is_masked = trips.loop == self.schedule.skipping_loop(stage)
            inner = flags.live_trips(stage, trips, write) if is_masked else write(trips)
        if begins and stage.condition:
            inner = flags.if_set(places, stage.condition.flag, scope, inner)
        code += inner
        if begins and sums:
            code += reductions.finish(places, stage, scope, sums)
        return code + self.streamer.refill((stage.name, depth), scope)

    def loop(self, stage: GpuStage, depth: int, sums: Array | None, trips: loops.Trips) -> Code:
        if any(x.loop == trips.loop.name for x in stage.rings):
            return self.pipelined(stage, depth, trips, sums)
        body = partial(self.descend, stage, depth + 1)
        if sums and (length := reductions.run_length(stage, depth, trips.outer)):
            return reductions.in_runs(trips, stage, sums, length, body)
        return trips.each(lambda x: body(x, sums))

    def pipelined(
        self, stage: GpuStage, depth: int, trips: loops.Trips, sums: Array | None
    ) -> Code:
        schedule, loop = self.schedule, stage.loops[depth]
        ring = next(x for x in stage.rings if x.loop == loop.name)
        copies = [x for x in schedule.children[stage.name, depth + 1] if x.is_copy]
        pipeline = Pipeline(self.places, stage, ring, copies, self.boxes, self.enter)
        self.bulk.update(pipeline.boxes)
        is_last = depth + 1 == len(stage.loops)
        lag = int(is_last and ring.slots > 2 and self.can_lag(stage, copies))
        self.pending[stage.name] = lag
        drain: Code = [AwaitProducts((sums.buffer,), 0)] if lag and sums else []
        return pipeline.write(trips, lambda x: self.descend(stage, depth + 1, x, sums), drain)

    def can_lag(self, stage: GpuStage, copies: list[GpuStage]) -> bool:
        """An asynchronous instruction that reads only the ring can run on into the next step."""
        if not (stage.product and stage.is_asynchronous):
            return False
        operands = {self.schedule.makers[x.buffer] for pair in stage.product.pairs for x in pair}
        return operands == set(copies)

    def innermost(self, stage: GpuStage, scope: Scope, sums: Array | None) -> Code:
        if stage.name == ROOT and self.schedule.result:
            return bulk.store(self.places, self.schedule.result, scope, self.boxes)
        if sums and stage.product:
            return Products(self.places, stage, scope).write(sums, self.pending.get(stage.name, 0))
        if sums:
            return Pointwise(self.places, stage, scope).accumulate(sums)
        return Pointwise(self.places, stage, scope).unswitched() if stage.values else []
