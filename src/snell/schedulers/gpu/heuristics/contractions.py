"""Which instruction a contraction should use, and the rows, columns and depth of its tile."""

import math
from collections.abc import Callable, Mapping, Sequence

from snell.schedulers.gpu import space
from snell.schedulers.gpu.access import ceil_power
from snell.schedulers.gpu.hardware import Gpu, Matrix
from snell.schedulers.gpu.heuristics.budgets import ResourceBudget
from snell.schedulers.gpu.heuristics.workload import GpuWorkload
from snell.schedulers.gpu.tiles import Cover, Frame, Shape, TileSizes, has_rows_for_all

THREADS = 256, 128  # enough warps to hide latency, while each still has a large patch
LIKELY_SHAPES = 12  # the best by the estimate, which is too rough to tell them apart
MOST_ACCUMULATORS = 128  # for each thread, which leaves it registers for fragments and addresses
MOST_IN_A_PATCH = 64  # without an instruction, since its operands take registers too
MOST_PRODUCTS = 5  # for which cutting floats into pieces beats plain multiply-adds
TALL = 64  # rows from which a chained tile should give each warp its own, so that they never meet
FEEDING = 48  # a tile of m by n takes about 1 + this / m + this / n of its arithmetic's time
BUSY_ACCUMULATORS = 8  # a thread with fewer waits for each, and is no quicker
BLOCK_OVERHEAD = 16  # threads' worth of time for each step of a block, which favours large ones
DEPTH_BYTES = 64, 128, 256  # of an operand's rows in one step: about a row of banks
PATCH_DEPTH_SHARE = 2  # patches take the budget's depth over this, since each step is unrolled
WHOLE_DEPTH = 128  # steps that a chained sum takes at once, to keep its operand in registers


def libraries(hardware: Gpu) -> list[str]:
    """Our own kernel comes first, so that a library is used only where it is measured to win."""
    return [space.NONE, *hardware.libraries]


def instructions(
    work: GpuWorkload,
    frame: Frame,
    budget: ResourceBudget,
    families: Mapping[str, Sequence[Matrix]],
    legal: Mapping[str, Mapping[Shape, Cover]],
) -> list[str]:
    """The cheapest families first, unless they would be half idle or need many pieces."""
    contraction = frame.contraction
    if not budget.accumulators:
        return [space.NONE]

    def cost(row: Matrix) -> float:
        return row.cost * contraction.rows[row] / row.depth

    def rank(name: str) -> tuple[bool, float]:
        if name == space.PATCHES:
            return False, math.inf
        row = min(families[name], key=cost)
        is_idle = row.is_asynchronous and work.volume(contraction.m) < row.rows
        return is_idle or contraction.rows[row] > MOST_PRODUCTS, cost(row)

    names = sorted((name for name in legal if _sensible(frame, legal[name])), key=rank)
    return [*names, space.NONE] if contraction.is_full else [space.NONE, *names]


def _sensible(frame: Frame, legal: Mapping[Shape, Cover]) -> list[Shape]:
    def is_sensible(shape: Shape, row: Matrix | None) -> bool:
        m, n, threads = shape
        if not frame.threads and threads not in THREADS:
            return False
        if row and frame.is_chained and m >= TALL and not has_rows_for_all(row, shape):
            return False
        return m * n / threads <= (MOST_ACCUMULATORS if row else MOST_IN_A_PATCH)

    return [shape for shape, cover in legal.items() if is_sensible(shape, cover.row)]


def tiles(
    work: GpuWorkload,
    frame: Frame,
    budget: ResourceBudget,
    family: Sequence[Matrix],
    legal: Mapping[Shape, Cover],
    count_tasks: Callable[[TileSizes], int],
) -> list[Shape]:
    """The quickest of those that keep to the budget."""
    affordable = _affordable(frame, budget, family)

    def cost(shape: Shape) -> tuple[float, ...]:
        m, n, threads = shape
        sizes, accumulators = legal[shape].sizes, m * n / threads
        tasks = count_tasks({axis: sizes.get(axis, 1) for axis in frame.stage.axes})
        waves = math.ceil(tasks / work.hardware.threads)
        turns = math.prod(math.ceil(work.sizes[x] / sizes[x]) for x in sizes.keys() - work.divided)
        arithmetic = max(accumulators, BUSY_ACCUMULATORS) * (threads + BLOCK_OVERHEAD)
        time = waves * turns * arithmetic * (1 + FEEDING / m + FEEDING / n)
        repeats = not frame.is_first and turns > 1  # the stages ahead would run at each turn
        return repeats, max(accumulators / affordable, 1), time, m, n, -threads

    return sorted(_sensible(frame, legal), key=cost)[:LIKELY_SHAPES]


def _affordable(frame: Frame, budget: ResourceBudget, family: Sequence[Matrix]) -> float:
    """Accumulators for each thread. Each further set of sums that is live halves them."""
    if not frame.is_first:
        return MOST_ACCUMULATORS
    feeds_a_sum = bool(frame.is_chained or frame.outer)
    has_pieces = any(frame.contraction.rows[row] > 1 for row in family)
    return max(budget.accumulators / (1 << (feeds_a_sum + has_pieces)), 1)


def _operand_bytes(frame: Frame, row: Matrix | None) -> int:
    return row.operands[0].itemsize if row else max(x.dtype.itemsize for x in frame.stage.loads)


def depths(frame: Frame, budget: ResourceBudget, row: Matrix | None) -> list[int]:
    k, item = frame.contraction.k, _operand_bytes(frame, row)
    first = budget.depth_bytes if row else budget.depth_bytes // PATCH_DEPTH_SHARE
    steps = [nbytes // item for nbytes in (first, *DEPTH_BYTES)]
    whole = ceil_power(k.extent.hi)
    if frame.is_chained and whole <= WHOLE_DEPTH and (row or budget.slots):
        steps.insert(0, whole)
    return [space.nearest_depth(k, row, count) for count in steps]


def outer_steps(frame: Frame, budget: ResourceBudget, row: Matrix | None, depth: int) -> TileSizes:
    """A short sum, such as one quantisation block's, has several steps' operands copied at once."""
    contraction, outer = frame.contraction, frame.outer
    is_whole = depth >= ceil_power(contraction.k.extent.hi)
    if not outer or outer in (*contraction.m, *contraction.n) or not is_whole:
        return {}
    affordable = budget.depth_bytes // _operand_bytes(frame, row) // depth
    steps = min(affordable, ceil_power(outer.extent.hi))
    return {outer: steps} if steps > 1 else {}
