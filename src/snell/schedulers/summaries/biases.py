"""Masks that are added: where a score is so low that it is as good as -inf.

A score's *bias* is what is left of it without its sums, such as the products of queries and keys.
Those are sums of data, and far too small to make up for a bias near the lowest float.
"""

import math
from dataclasses import replace

from snell.compiler.kernel import masks, online, terms
from snell.compiler.kernel.terms import Apply, Axis, Const, Load, Reduce, Term, binary
from snell.compiler.roles import RESIDENT
from snell.ir import dtypes
from snell.ir.graph import Combiner, Op

FAR = -1e30  # below any sum of products of data, and above the lowest f32 or bf16


def live(score: Term, axis: Axis, over: tuple[Axis, ...] = ()) -> Term | None:
    """Where a score isn't far below zero, nor below its maximum `over` some axes, if it has a mask.

    So a row that is all at the lowest float stays live, and one that is all -inf doesn't.
    """
    bias = _bias(score) if score.dtype.is_float else score
    if bias == score or not any(_lowers(x, bias, axis) for x in masks.pointwise(bias)):
        return None
    floor: Term = Const(bias.dtype, FAR)
    if over:
        top = Reduce(bias.dtype, Combiner.MAX, over, bias)
        floor = binary(Op.ADD, floor, binary(Op.ADD, top, binary(Op.MUL, terms.magnitude(top), -1)))
    return masks.negated(terms.apply(Op.LESS_THAN, dtypes.boolean, (bias, floor), (True,)))


def _bias(score: Term) -> Term:
    """NaN, which counts as live, stands for a part that may be far from zero for other reasons."""
    match score:
        case _ if not masks.reduces(score):
            return score
        case Apply(args=args) if _passes_bias_on(score):
            return terms.rebuild(score, {x: _bias(x) for x in args})
        case Reduce(combiner=Combiner.MAX):
            return replace(score, body=_bias(online.offline(score).body))
    parts = terms.walk([score])
    is_maximum = (isinstance(x, Reduce) and x.combiner is Combiner.MAX for x in parts)
    return Const(score.dtype, math.nan if any(is_maximum) or any(map(_is_far, parts)) else 0)


def _passes_bias_on(term: Apply) -> bool:
    match term.op, term.args:
        case (Op.MUL | Op.DIV, (_, Const())) | (Op.MUL, (Const(), _)):
            return True
        case Op.SELECT, (test, _, _):
            return not masks.reduces(test)
    return term.op in (Op.ADD, Op.CAST) and term.args[0].dtype.is_float


def _is_far(term: Term) -> bool:
    return isinstance(term, Const) and term.value <= FAR


def _lowers(part: Term, bias: Term, axis: Axis) -> bool:
    """Whether a part may be far below zero, and take the bias with it. A layer's own bias won't."""
    if isinstance(part, Load):
        may_be_far = len(part.free) > 1 or part.buffer.role not in RESIDENT
    else:
        may_be_far = any(_is_far(x) and x != Const(x.dtype, -math.inf) for x in part.children)
    if not (may_be_far and part.dtype.is_float and axis in part.free):
        return False
    return masks.outcomes([bias], axis, {part: -math.inf}).get(bias) == -math.inf
