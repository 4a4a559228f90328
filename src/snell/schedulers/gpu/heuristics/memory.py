"""Where to compute a stage, how far its copies should run ahead, and how weights are packed."""

import math
from collections.abc import Sequence

from snell.compiler.kernel.layout import Buffer, Layout
from snell.schedulers.gpu.heuristics.budgets import ResourceBudget
from snell.schedulers.gpu.schedule import GpuSchedule, GpuStage
from snell.schedulers.heuristics import LARGEST_TILE
from snell.schedulers.recipe import cheapest, ranked_places
from snell.schedulers.schedule import Placement, Sizes
from snell.schedulers.stages import ROOT

# Bytes of weights that each block has copied ahead: all the room that leaves for a second block.
PREFETCH_BYTES = 108 << 10, 72 << 10, 0, 144 << 10
SLOTS = 3, 4, 2, 5, 0  # a few steps' copies in flight cover the latency of global memory
BULK_COPIES = True, False  # the copy engine leaves the threads' registers and time for products

OPERAND_SHARE = 1 / 2  # of shared memory that one operand may take, since there are two
COMFORTABLE_SHARE = 1 / 4  # a tile that takes more leaves room for few blocks,
CROWDING = 4  # and counts as so many times the work
VISIT_STEPS = 1 / 4  # for each thread, that it costs to run a stage at all
PROLOGUE_BLOCKS = 2  # for each multiprocessor, that repeat a stage placed before the tasks
# A stage goes further in at up to so many times the cost, since its tile is smaller there.
SLACK, OPERAND_SLACK = 1.3, 1.01

FIELD_BITS = 4  # that a narrow weight takes, so that a word holds two dot products' worth
DOT_DEPTH = 4  # neighbouring weights that one dot product takes, one from each byte


def slots(budget: ResourceBudget) -> list[int]:
    return [budget.slots, *SLOTS]


def producers(schedule: GpuSchedule, legal: Sequence[int]) -> list[int]:
    """They let one group of warps multiply while another does the rest of a pass's step. Where
    there is no such rest, warps that drift apart only hold their slots for longer."""
    has_pass = any(x.over for x in schedule.stages)
    return sorted(legal, reverse=has_pass)


def bulk_stores(schedule: GpuSchedule, budget: ResourceBudget) -> tuple[bool, bool]:
    """The copy engine stores whole rows, in the background. The tile that it takes costs a slower
    instruction the second block that it needs on each multiprocessor."""
    pays = budget.stages_results and any(x.is_asynchronous for x in schedule.stages)
    return pays, not pays


def places(
    schedule: GpuSchedule, stage: GpuStage, options: Sequence[Placement], full: Sizes, least: Sizes
) -> list[Placement]:
    """First where a stage is computed least often. Its tile is at least `least`."""
    shared_bytes = schedule.hardware.private_cache
    element_bytes = 0 if stage.over else sum(tile.dtype.itemsize for tile in stage.tiles)
    overhead = 0 if stage.shared_layout else schedule.threads * VISIT_STEPS

    def cost(option: Placement) -> float:
        size = schedule.largest_tile(stage, option)
        share = size * element_bytes / shared_bytes
        if size > LARGEST_TILE or (stage.shared_layout and share > OPERAND_SHARE):
            return math.inf
        visits, sizes = schedule.windows(option, full)
        if option.path == ((ROOT, 0),) and visits > 1:  # once for each block
            visits = schedule.blocks or PROLOGUE_BLOCKS * visits
        steps = math.prod(max(sizes[x], min(least.get(x, 1), full[x])) for x in stage.axes)
        return visits * (steps + overhead) * (CROWDING if share > COMFORTABLE_SHARE else 1)

    costs = {option: cost(option) for option in options}
    return ranked_places(cheapest(costs, OPERAND_SLACK if stage.shared_layout else SLACK), costs)


def packing(weight: Buffer) -> Layout | None:
    """Rows suit every reader. Narrow fields share bytes along them, and wider ones take a byte."""
    if not (weight.shape and 1 < weight.dtype.bits <= FIELD_BITS):
        return None
    last = len(weight.shape) - 1
    outer = ((dim, 1) for dim in range(last))
    word = (last, 2 * DOT_DEPTH), (last, 1), (last, DOT_DEPTH)
    return Layout((*outer, *word), packed=FIELD_BITS)
