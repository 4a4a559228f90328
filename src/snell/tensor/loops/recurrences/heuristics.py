"""Which lengths of block are worth offering, and in what order. Each takes time to trace."""

import math

from snell.compiler.estimates import typical_size
from snell.ir.graph import VIEWS
from snell.ir.symbolic import Expr, product
from snell.tensor.loops.recurrences.affine import Recurrence
from snell.tensor.loops.recurrences.monomials import volume
from snell.tensor.loops.subgraph import outcome

PRODUCT_BLOCKS = 16, 32, 64  # shorter ones fill no register tile, and longer ones are mostly scores
PASS_BLOCKS = 16, 64, 256
FEWEST_BLOCKS = 4  # below which a chunked form saves less time than it takes to compile
PAIR_COST = 3  # passes over a block's scores, besides the one over its decays
SOLVING_COST = 2  # passes over the triangle, for each row that forward substitution adds

# Two passes pay only for a step that can't keep a device busy, and they hold one for every block.
LONGEST_STEP = 400  # nodes
HEAVIEST_STEP = 1 << 21  # elements, of all that it computes

SEGMENT_STEPS = 256  # the least whose blocks keep all threads busy,
SEGMENT_ELEMENTS = 1 << 17  # and the least of the xs, so that launches don't count
FEWEST_SEGMENTS = 4  # below which all blocks about fit in the cache anyway


def product_blocks(recurrence: Recurrence, length: Expr) -> list[int]:
    """A block passes over the state once, and over tables with an entry for each pair of steps."""
    state = sum(volume(x.at) for x in recurrence.updates)
    gates = max(map(recurrence.gate_size, range(len(recurrence.carries))))

    def elements_for_each_step(size: int) -> float:
        solving = SOLVING_COST * size * recurrence.has_feedback
        return state / size + gates * size * (1 + PAIR_COST + solving)

    return sorted(_fitting(PRODUCT_BLOCKS, length), key=elements_for_each_step)


def pass_blocks(recurrence: Recurrence, length: Expr) -> list[int]:
    """The fewest trips are with about as many blocks as there are steps in one."""
    nodes = recurrence.step.nodes
    work = sum(typical_size(product(x.shape)) for x in nodes if x.args and x.op not in VIEWS)
    if len(nodes) > LONGEST_STEP or work > HEAVIEST_STEP or any(map(outcome, nodes)):
        return []
    root = math.sqrt(typical_size(length))
    return sorted(_fitting(PASS_BLOCKS, length), key=lambda size: abs(math.log(size / root)))


def _fitting(sizes: tuple[int, ...], length: Expr) -> list[int]:
    return [size for size in sizes if size * FEWEST_BLOCKS <= length.hi]


def segment(recurrence: Recurrence, length: Expr, size: int) -> int | None:
    """How many blocks to take together. Their tables then stay in the cache, and a gradient keeps
    those of one segment. A divisor leaves no blocks over, which would need kernels of their own."""
    elements = sum(typical_size(product(x._shape)) for x in recurrence.slices)
    least = math.ceil(max(SEGMENT_STEPS, SEGMENT_ELEMENTS / max(elements, 1)) / size)
    blocks = length.hi // size
    if blocks < FEWEST_SEGMENTS * least:
        return None
    near = [*range(least, 2 * least), *range(least - 1, least // 2, -1)]
    return next((n for n in near if length.is_constant and blocks % n == 0), least)
