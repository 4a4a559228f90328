"""How long a text the trace of a decoder's step holds for."""

import bisect

import numpy as np

from snell import OutOfRangeError
from snell.ir.graph import Function, Op, needed
from snell.ir.reference import interpret
from snell.models.step import SPAN_STEP
from snell.models.traced.decoder import POSITION, TOKEN
from snell.models.traced.trace import Rows, Trace, hole_of

LAST_POSITIONS = 64  # that a table of positions may have set aside, as RoBERTa's has two


def spans(trace: Trace, example: int, longest: int) -> range:
    """The sizes of the cache, around the one that was traced, for which it takes the same path."""
    (dim,) = trace.function.dims

    def holds(span: int) -> bool:
        slacks = (x.slack.evaluate({dim: span}) for x in trace.function.guards)
        return max(dim.lo, 2) <= span <= min(dim.hi, longest) and all(x >= 0 for x in slacks)

    least = most = example
    while holds(least - SPAN_STEP):
        least -= SPAN_STEP
    for step in (SPAN_STEP, 1):
        while holds(most + step):
            most += step
    return range(least, most + 1)


def positions(trace: Trace, token: int, most: int) -> int:
    """As many as its tables of positions have rows for."""
    function, given = trace.function, {TOKEN: np.full((1, 1), token)}
    tables = {x.args[0]: hole for x in function.nodes if isinstance(hole := hole_of(x), Rows)}

    def is_past_a_table(position: int) -> bool:
        for index, table in tables.items():
            nodes = needed(function.nodes, [index])
            if any(x.op is Op.INPUT and x.name not in (TOKEN, POSITION) for x in nodes):
                continue
            weights = {x.name: np.asarray(x.attrs[1]) for x in nodes if x.op is Op.WEIGHT}
            sources = given | weights | {POSITION: np.array(position)}
            part = Function(tuple(nodes), {"": index}, {})
            try:
                rows = interpret(part, sources, dict.fromkeys(function.dims, most))[index]
            except OutOfRangeError:
                return True
            if rows.max() >= table.matrix.shape[0]:
                return True
        return False

    last = range(max(most - LAST_POSITIONS, 1), most)
    return last.start + bisect.bisect(last, False, key=is_past_a_table)
