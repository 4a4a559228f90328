"""How much arithmetic a term is, whatever the device."""

import math

from snell.compiler.estimates import ACCESS_COST, OPERATION_COSTS, WIDENING_COST, typical_size
from snell.compiler.kernel import terms
from snell.compiler.kernel.terms import Apply, Load, Pass, Reduce, Store, Term
from snell.ir.graph import Op


def term_cost(term: Term) -> float:
    """Roughly the instructions for one element of a term, without its children's."""
    match term:
        case Load() | Store():
            return ACCESS_COST
        case Apply(op=Op.CAST, args=(x,)) if term.dtype.bits > x.dtype.bits:
            return WIDENING_COST
        case Apply(op=Pass() as op):
            return 0 if op is Pass.ONLINE else 1
        case Apply(op=Op() as op):
            return OPERATION_COSTS.get(op, 1)
    return 0


def operations(root: Term) -> float:
    """For all its elements at typical sizes, if no term is computed twice."""
    total = 0.0
    for term in terms.walk([root]):
        axes, cost = (term.span, 1) if isinstance(term, Reduce) else (term.free, term_cost(term))
        total += cost * math.prod(typical_size(axis.extent) for axis in axes)
    return total
