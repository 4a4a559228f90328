"""What every estimate starts from: a size for each symbolic dim, and a cost for each primitive."""

from snell.ir.graph import Op
from snell.ir.symbolic import Expr, Var

TYPICAL_DIM = 256  # the size that a bucket is planned and timed at, if it holds it
TYPICAL_TRIPS = 16  # of a loop that ends when its data says
WIDENING_COST = 0.25  # such a cast is usually part of a load
ACCESS_COST = 0.5  # loads and stores run beside the arithmetic
# In simple instructions. Any other primitive takes one.
OPERATION_COSTS = {
    Op.BITCAST: 0,
    Op.DIV: 6,
    Op.RECIP: 6,
    Op.SQRT: 8,
    Op.EXP2: 12,
    Op.LOG2: 20,
    Op.MOD: 20,
    Op.SIN: 40,
}


def typical(dim: Var) -> int:
    return min(max(dim.lo, TYPICAL_DIM * dim.unit), dim.hi)


def typical_size(size: Expr) -> int:
    return max(size.evaluate({dim: typical(dim) for dim in size.leaves}), 1)
