"""A scan in blocks, whose gradient keeps one carry for each block, and those of one block."""

import math
from collections.abc import Sequence

from snell.compiler.graph.heuristics import OVERSIZED_BYTES
from snell.ir.symbolic import Expr
from snell.tensor.loops.records import Scan
from snell.tensor.tensor import Tensor, cat

HISTORY_RATIO = 8  # times a scan's inputs and outputs, that its history may take
FEWEST_STEPS = 16  # with fewer, blocks would save less than half
LONGEST_BLOCK = 64  # of a length that is a dim, whose maximum may be far above its usual size


def has_oversized_history(loop: Scan) -> bool:
    own = sum(x._node.bits for x in (*loop.init, *loop.xs, *loop.ys))
    history = sum(x._node.bits for x in loop.history)
    most_bits = max(8 * OVERSIZED_BYTES, HISTORY_RATIO * own)
    return loop.length.hi >= FEWEST_STEPS and history > most_bits


def in_blocks(loop: Scan, args: Sequence[Tensor]) -> list[Tensor]:
    """The last carries and the ys of the same scan, over these arguments."""
    carries, xs, captures = loop.parted(args)
    size = _block(loop.length)
    count = loop.length // size
    whole, left = count * size, loop.length % size

    def block(*params: Tensor) -> list[Tensor]:
        inner = loop.again([*params, *captures], size)
        return [*inner.last, *inner.ys]

    def blocks(first: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        folded = [x.narrow(0, 0, whole).reshape(count, size, *x.shape[1:]) for x in xs]
        outer = Scan(block, first, folded, count, loop.reverse)
        return outer.last, [y.reshape(whole, *y.shape[2:]) for y in outer.ys]

    def rest(first: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        own = loop.again([*first, *(x.narrow(0, whole, left) for x in xs), *captures], left)
        return own.last, own.ys

    parts, order = [], -1 if loop.reverse else 1
    for run in (blocks, rest)[: 1 + (left != 0)][::order]:
        carries, ys = run(carries)
        parts.append(ys)
    joined = (cat(ys).narrow(0, 0, loop.length) for ys in zip(*parts[::order], strict=True))
    return [*carries, *joined]


def _block(length: Expr) -> int:
    """About the square root, which keeps the fewest. A divisor leaves no steps over."""
    root = math.isqrt(length.hi)
    if not length.is_constant:
        return min(root, LONGEST_BLOCK)
    return next((n for n in range(root, root // 2, -1) if length.hi % n == 0), root)
