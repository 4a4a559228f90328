"""Ranks the ways to fuse a definition, by the scheduler's estimate of the resulting kernels."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from snell.compiler.algebra.definitions import Form
from snell.compiler.estimates import typical_size
from snell.compiler.graph.heuristics import OVERSIZED_BYTES, OVERSIZED_RATIO
from snell.compiler.kernel import online, terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer, decodes
from snell.compiler.kernel.terms import Load
from snell.compiler.plan.space import Action, Fusions, fusions
from snell.compiler.roles import RESIDENT, Role
from snell.compiler.scheduler import Scheduler

# The forms that may be taken untimed, with a factor on their cost. The estimate misses the cache
# that one pass saves.
TRUSTED_FORMS = {"as written": 1, "less work": 1, "one pass": 0.75}
LARGEST_KERNEL = 500  # terms. A larger one is slow to compile,
DEEPEST_KERNEL = 7  # and so is a longer chain of reductions that each need the one before
OVERSIZED_COST = 16  # cycles for each byte of an oversized value, which may not fit in memory
RIVAL = 1.3  # an action that looks less than so much slower than the best is worth timing
CLEAR_SAVING = 0.9  # of a sum's cost, that another algorithm must come under to be taken untimed
MADE_WEIGHT_COST = 1 / 64  # cycles for each byte, so that of two near equals the smaller wins
ALGORITHM_RIVAL = 2  # as `RIVAL`. The estimate of an algorithm is of its definitions, not yet fused

DECODED_WEIGHT = 0.9  # the most that inlining a dequantised weight is held to cost
SHARED_OPERAND = 1.1  # the least that inlining a much-read activation is held to cost
LEAST_OPERAND = 32 << 10  # bytes in one. Anything smaller is cheap to make again
OPERAND_GROWTH = 3  # times its sources' size. Storing more would cost more traffic than it saves
OPERAND_READS = 16  # of each element, for it to count as much read,
EPILOGUE_READS = 4  # or if it can be made as a sum's results are stored
MOST_PIECES = 2  # of a reshaped epilogue, that a reader may each make again
UNCACHED_OPERAND = 8 << 20  # bytes. Each kernel that reads so many takes them from memory again

LOOKAHEAD = 8  # producers to take in, when inlining the first alone is a loss
STEEPEST = 4  # times the cost: no lookahead gets back from so large a loss
CLEAR_WIN = 0.6  # what it must come to, since the kernels that it replaces aren't fused yet
APART = 2  # and the most, against fusing the producers with each other alone
REREAD_WEIGHTS = 2 << 20  # bytes. A producer with more would miss the cache for each few rows


class Ranking(NamedTuple):
    actions: list[Action]  # the best, and then its rivals
    inlined_too: Sequence[str] = ()  # producers that must follow for the best to pay


class FusionRanker:
    def __init__(self, definitions: Sequence[Kernel], scheduler: Scheduler[Any]) -> None:
        self.scheduler = scheduler
        boundary = [b for x in definitions for b in x.buffers if b.role is not Role.TEMPORARY]
        largest = max((buffer.nbytes.hi for buffer in boundary), default=0)
        self.oversized_bytes = max(OVERSIZED_BYTES, OVERSIZED_RATIO * largest)

    def is_oversized(self, buffer: Buffer) -> bool:
        return buffer.nbytes.hi > self.oversized_bytes

    def cost(self, kernels: Sequence[Kernel], besides: Sequence[Kernel] = ()) -> float:
        counted = {x for x in kernels if not x.is_setup}.difference(besides)
        if any(len(x.terms) > LARGEST_KERNEL or x.depth > DEEPEST_KERNEL for x in counted):
            return math.inf
        cycles = math.fsum(self.scheduler.workload(kernel).cycles for kernel in counted)
        oversized = [b for kernel in counted for b in kernel.writes if self.is_oversized(b)]
        return cycles + OVERSIZED_COST * sum(typical_size(b.nbytes) for b in oversized)

    def waiting(self, kernels: Sequence[Kernel]) -> int:
        """Cycles between the waves of the longest chain of kernels."""
        if not self.scheduler.wave_cycles:
            return 0
        ready: dict[Buffer, int] = {}
        for kernel in (x for x in kernels if not x.is_setup):
            wave = 1 + max(ready.get(buffer, 0) for buffer in kernel.buffers)
            ready |= dict.fromkeys(kernel.writes, wave)
        return self.scheduler.wave_cycles * max(ready.values(), default=0)

    def ratio(self, before: list[Kernel], after: list[Kernel]) -> float:
        """The cost of the kernels that a change makes, over that of those it replaces."""
        longer = self.waiting(after) - self.waiting(before)
        new = self.cost(after, before) + max(longer, 0)
        if new == math.inf:
            return new
        return new / (self.cost(before, after) + max(-longer, 0))

    def rank_algorithms(self, ways: Mapping[str, Form], form: Form) -> list[str]:
        """The best way to compute a definition, and then its rivals. The first is as written. Each
        pays for the definitions that it needs and some other doesn't."""
        needs = {name: _with_sources(way, form) for name, way in ways.items()}
        common = set.intersection(*needs.values())
        costs = {}
        for name, way in ways.items():
            made = sum(x.writes[0].nbytes.hi for x in way if x.is_setup)
            cycles = self.cost([*needs[name] - common]) + self.waiting(way)
            costs[name] = cycles + made * MADE_WEIGHT_COST
        costs[next(iter(ways))] *= CLEAR_SAVING
        ranked = sorted(ways, key=costs.__getitem__)
        return [name for name in ranked if costs[name] <= costs[ranked[0]] * ALGORITHM_RIVAL]

    def rank_joining(self, operands: set[Load], apart: list[Kernel], joined: Kernel) -> list[str]:
        """The estimate misses the reads that it saves. They only count if little else is done."""
        work = self.scheduler.workload(joined)
        operand = max(operands, key=lambda x: (work.volume(x.free), x.key))
        elements = work.volume(operand.free)
        size, ratio = elements * operand.dtype.itemsize, self.ratio(apart, [joined])
        if size < LEAST_OPERAND or ratio > RIVAL:
            return ["apart"]
        is_thin = self.reads_in_sums(joined, operand.buffer) <= OPERAND_READS * elements
        gains = is_thin and size >= UNCACHED_OPERAND and ratio <= SHARED_OPERAND
        return ["joined", "apart"] if gains else ["apart", "joined"]

    def sensible_fusions(self, kernels: list[Kernel], position: int) -> Fusions:
        """A reduction can't be tiled in a reader that keeps its order, nor at an index that
        divides. Only an oversized one is worth that."""
        source = kernels[position]
        buffer = source.writes[0]
        if source.reductions and not self.is_oversized(buffer):
            readers = [x for x in kernels[position + 1 :] if buffer in x.reads]
            indices = [at for x in readers for read in x.loads_of(buffer) for at in read.index]
            if any(at.compounds for at in indices) or any(x.ordered for x in readers):
                return {Action.STORE: kernels}
        return fusions(kernels, position)

    def rank(self, options: Fusions, position: int) -> Ranking:
        kernels = options[Action.STORE]
        ratios = {action: self.relative_cost(options, action, position) for action in options}
        best = min(reversed(ratios), key=ratios.__getitem__)  # of equals, the more fused
        inlined_too: Sequence[str] = ()
        if best is Action.STORE and ratios.get(Action.INLINE, math.inf) < STEEPEST:
            inlined_too = self.look_ahead(kernels, options[Action.INLINE], position)
            best = Action.INLINE if inlined_too else best
        rivals = [x for x in ratios if x != best and ratios[x] < ratios[best] * RIVAL]
        return Ranking([best, *rivals], inlined_too)

    def relative_cost(self, options: Fusions, action: Action, position: int) -> float:
        """Against storing the definition."""
        if action is Action.STORE:
            return 1
        kernels = options[Action.STORE]
        if action is Action.MARGINS:
            return self.cost_of_margins(kernels, options[action], position)
        ratio = self.ratio(kernels, options[action])
        if action is not Action.INLINE or ratio == math.inf:
            return ratio
        if decodes(kernels[position].reads):  # stored, it would undo the quantisation's saving
            return min(ratio, DECODED_WEIGHT)
        source, readers = kernels[position], kernels[position + 1 :]
        is_epilogue = _is_epilogue(kernels, position)
        reads = EPILOGUE_READS if is_epilogue else OPERAND_READS
        is_better_kept = is_epilogue and _is_read_in_pieces(source, readers)
        if is_better_kept or self.is_shared_operand(source, readers, reads):
            return max(ratio, SHARED_OPERAND)
        return self.with_block_sums(kernels, options[action], position) or ratio

    def with_block_sums(self, before: list[Kernel], after: list[Kernel], at: int) -> float | None:
        """The ratio for a sum of scaled integer sums, which have to follow it where it goes."""
        for earlier, inner in enumerate(before[:at] if before[at].reductions else ()):
            buffer = inner.writes[0]
            is_larger = buffer.nbytes.hi > before[at].writes[0].nbytes.hi
            is_block_sum = inner.reductions and buffer.dtype.is_integer and is_larger
            if is_block_sum and buffer in before[at].reads:
                ways = (self.sensible_fusions(x, earlier) for x in (before, after))
                return self.ratio(*(x.get(Action.INLINE, x[Action.STORE]) for x in ways))
        return None

    def cost_of_margins(self, before: list[Kernel], after: list[Kernel], position: int) -> float:
        """It only pays where a sum can then write the interior, in place of a value of its own. As
        for any other action, the readers count on both sides."""
        last = position + len(after) - len(before)
        source, margins, interior = before[position], after[position:last], after[last]
        others = {x for kernel in before[position + 1 :] for x in kernel.reads}
        is_own = all(x.role is not Role.SHARED and x not in others for x in interior.reads)
        if not is_own or len(interior.stores) > 1 or not _is_epilogue(after, last):
            return math.inf
        readers = [x for x in before[position + 1 :] if source.writes[0] in x.reads]
        if (whole := self.cost([source, *readers])) == math.inf:
            return math.inf
        return (self.cost([*margins, *readers]) + self.waiting(margins)) / whole

    def prefers_margins(self, options: Fusions, position: int) -> bool:
        if Action.MARGINS not in options:
            return False
        actions = Action.MARGINS, Action.INLINE
        apart, inlined = (self.relative_cost(options, x, position) for x in actions)
        return apart < inlined

    def is_shared_operand(self, source: Kernel, readers: list[Kernel], reads: int) -> bool:
        """Whether it is a large activation that sums read again and again. The estimate misses
        that each task would make it anew, and that its producer could have made it for nothing."""
        buffer = source.writes[0]
        size = typical_size(buffer.nbytes)
        sources = [typical_size(x.nbytes) for x in source.reads if x.role not in RESIDENT]
        largest = min(OPERAND_GROWTH * max(sources, default=0), self.oversized_bytes)
        if source.reductions or not LEAST_OPERAND <= size <= largest:
            return False
        often = reads * size / buffer.dtype.itemsize
        return any(self.reads_in_sums(reader, buffer) >= often for reader in readers)

    def reads_in_sums(self, reader: Kernel, buffer: Buffer) -> int:
        """The most that one makes. Of the online ones the least counts: what they all share, such
        as attention's scores, is made a chunk at a time and only once."""
        plain, in_passes = [0], list[int]()
        for reduction in reader.reductions:
            if each := sum(read.buffer == buffer for read in terms.loads([reduction])):
                steps = self.scheduler.workload(reader).volume(reduction.span)
                if online.is_online(reduction):
                    in_passes.append(steps)
                else:
                    plain.append(steps * each)
        return max(*plain, min(in_passes, default=0))

    def look_ahead(self, before: list[Kernel], fused: list[Kernel], position: int) -> list[str]:
        """The producers that only this reader needs, if inlining wins once they are inlined too,
        and not merely because they would gain from being fused with each other."""
        apart = before
        taken: list[str] = []
        for earlier in reversed(range(position)):
            grown = set(fused).difference(before)
            if len(grown) > 1 or len(taken) == LOOKAHEAD or self.ratio(before, fused) > STEEPEST:
                break
            producer = fused[earlier]
            buffer = producer.writes[0]
            readers = {kernel for kernel in fused if buffer in kernel.reads}
            weights = sum(x.nbytes.hi for x in producer.reads if x.role is Role.WEIGHT)
            if readers != grown or weights > REREAD_WEIGHTS:
                continue
            options = self.sensible_fusions(fused, earlier)
            if Action.INLINE in options and not self.prefers_margins(options, earlier):
                fused = options[Action.INLINE]
                taken.append(buffer.name)
                apart = self.sensible_fusions(apart, earlier).get(Action.INLINE, apart)
                if self.ratio(before, fused) < CLEAR_WIN and self.ratio(apart, fused) < APART:
                    return taken
        return []


def _is_epilogue(kernels: Sequence[Kernel], position: int) -> bool:
    """Whether it only does something to each result of an earlier sum, or of another epilogue."""
    source, writers = kernels[position], {x.writes[0]: n for n, x in enumerate(kernels[:position])}
    for read in terms.loads(source.stores):
        is_whole = read.free == set(source.axes) and not any(at.compounds for at in read.index)
        if is_whole and read.buffer in writers:
            earlier = writers[read.buffer]
            return bool(kernels[earlier].reductions) or _is_epilogue(kernels, earlier)
    return False


def _is_read_in_pieces(source: Kernel, readers: Sequence[Kernel]) -> bool:
    """At several indices that divide. No sum could follow it there, so it would save no store."""
    reads = {read for reader in readers for read in reader.loads_of(source.writes[0])}
    pieces = [read for read in reads if any(at.compounds for at in read.index)]
    return len(pieces) > MOST_PIECES and not source.reductions


def _with_sources(kernels: Form, form: Form) -> set[Kernel]:
    found, wanted = set(kernels), {buffer for x in kernels for buffer in x.reads}
    for kernel in reversed(form):
        if kernel.writes[0] in wanted:
            found.add(kernel)
            wanted.update(kernel.reads)
    return found
