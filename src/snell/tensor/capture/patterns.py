"""Where the compiler gains from knowing a float's value, so that it starts as a constant.

Anywhere else a float only scales or shifts, and an input is as fast.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from enum import Flag, auto

from snell.ir.graph import ELEMENTWISE, REDUCTIONS, VIEWS, Node, Op

LEAST_FILLER = 1e4  # a larger value that is selected stands for an infinity, as in a mask
_POINTWISE = ELEMENTWISE | VIEWS


class _Past(Flag):
    """What a value is made from."""

    DATA = auto()
    SUM = auto()  # by element-wise operations alone, as is the next
    MAXIMUM = auto()


class _Future(Flag):
    """What a value reaches, by element-wise operations alone."""

    REDUCTION = auto()
    FACTOR = auto()  # a sum's, with no addition and no exponential on the way
    EXPONENT = auto()  # of an exponential that is reduced


def better_known(nodes: Sequence[Node], floats: Mapping[Node, float]) -> set[Node]:
    """`nodes` has arguments first, and `floats` the present value of each float's node."""
    found = {node for node, value in floats.items() if not math.isfinite(value)}
    scalars = {node: {node} for node in floats}  # made from floats alone, with which those are
    pasts, futures = _pasts(nodes, floats), _futures(nodes)
    for node in nodes:
        met = {x for arg in node.args for x in scalars.get(arg, ())}
        if node.op is Op.CONST or (node.args and all(arg in scalars for arg in node.args)):
            scalars[node] = met
        elif node.op in ELEMENTWISE:
            found |= {x for x in met if _matters(node, floats[x], pasts[node], futures[node])}
    return found


def _matters(node: Node, value: float, past: _Past, future: _Future) -> bool:
    if _Future.REDUCTION not in future:
        return False
    if _Past.DATA not in past:  # it is folded into a weight, or makes a mask of positions
        return True
    if node.op is Op.SELECT and (value == 0 or abs(value) >= LEAST_FILLER):
        return True
    if _Past.MAXIMUM in past and _Future.EXPONENT in future:  # one pass needs to know its sign
        return True
    # To exchange two sums, or to move a norm out of one, the rules have to know its size.
    return bool(past & (_Past.SUM | _Past.MAXIMUM)) and _Future.FACTOR in future


def _pasts(nodes: Sequence[Node], floats: Mapping[Node, float]) -> dict[Node, _Past]:
    pasts: dict[Node, _Past] = {}
    for node in nodes:
        past = _Past.DATA if node.op is Op.INPUT and node not in floats else _Past(0)
        for arg in node.args:
            past |= pasts[arg] if node.op in _POINTWISE else pasts[arg] & _Past.DATA
        if node.op in REDUCTIONS:
            past |= _Past.SUM if node.op is Op.SUM_REDUCE else _Past.MAXIMUM
        pasts[node] = past
    return pasts


def _futures(nodes: Sequence[Node]) -> Mapping[Node, _Future]:
    futures = defaultdict[Node, _Future](lambda: _Future(0))
    for node in reversed(nodes):
        future = futures[node] if node.op in _POINTWISE else _Future(0)
        if node.op in REDUCTIONS:
            future = _Future.REDUCTION | (_Future.FACTOR if node.op is Op.SUM_REDUCE else future)
        elif node.op is Op.EXP2 and _Future.REDUCTION in future:
            future = _Future.REDUCTION | _Future.EXPONENT
        elif node.op in (Op.ADD, Op.LESS_THAN):
            future &= ~_Future.FACTOR
        for arg in node.args:
            futures[arg] |= future
    return futures
