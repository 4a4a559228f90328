"""`Tensor` and `Graph`: PyTorch's operations, written in the primitives.

Each module adds one family of methods to the class of the one before: `base`, `views`,
`arithmetic`, `functions`, `reductions` and `indexing`. The other families build on those, and
`tensor` joins them all.

The names here are those of `snell` that autograd is written in, and the records of loops. It can't
import `snell` itself, whose `jit` differentiates with it.
"""

from snell.ir.dtypes import f32
from snell.ir.graph import Op
from snell.tensor.complex.tensor import ComplexTensor
from snell.tensor.loops import trees
from snell.tensor.loops.checkpoints import has_oversized_history, in_blocks
from snell.tensor.loops.mapping import vmap
from snell.tensor.loops.records import Cond, Scan, While
from snell.tensor.loops.subgraph import fresh
from snell.tensor.rivals import only_for
from snell.tensor.tensor import Tensor, arange, full, where, zeros

__all__ = [
    "ComplexTensor",
    "Cond",
    "Op",
    "Scan",
    "Tensor",
    "While",
    "arange",
    "f32",
    "fresh",
    "full",
    "has_oversized_history",
    "in_blocks",
    "only_for",
    "trees",
    "vmap",
    "where",
    "zeros",
]
