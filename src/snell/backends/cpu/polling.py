"""How much work a kernel does, and so which of its loops look whether the call was cancelled."""

from collections import Counter

from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.terms import Axis, Reduce
from snell.schedulers.cpu.nest import Body, Statement
from snell.schedulers.nest import For, If

UNWATCHED = 1 << 24  # statements that may run with no look: about a tenth of a second at worst
INTERVAL = 1 << 16  # statements between two looks in a loop, which makes their cost nothing


def _statements(body: Body) -> int:
    """How many it runs, at most."""
    total = 0
    for statement in body:
        match statement:
            case For(_, count, body):
                total += max(count.hi, 0) * _statements(body)
            case If(_, body, otherwise):
                total += max(_statements(body), _statements(otherwise))
            case _:
                total += 1
    return total


def period(loop: For[Statement]) -> int | None:
    """The loop looks once in so many steps, a power of two. None if it is always short."""
    each = max(_statements(loop.body), 1)
    if loop.count.hi * each <= UNWATCHED:
        return None
    return 1 << (INTERVAL // each).bit_length() >> 1 or 1


def operations(kernel: Kernel) -> Counter[tuple[Axis, ...]]:
    """For each set of axes, the terms that are computed once at every point of it."""
    counts = Counter([kernel.axes])
    for term in kernel.terms:
        own = term.free | set(term.axes if isinstance(term, Reduce) else ())
        counts[tuple(axis for axis in kernel.all_axes if axis in own)] += 1
    return counts
