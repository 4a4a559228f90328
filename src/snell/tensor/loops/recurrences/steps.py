"""The steps of a scan as three indices: a block, and two places in it."""

import math
from collections.abc import Iterable, Sequence

from snell.ir import dtypes
from snell.ir.dtypes import DType
from snell.ir.symbolic import Expr, as_expr
from snell.tensor.loops.mapping import Mapping
from snell.tensor.loops.recurrences.affine import Affine, Recurrence
from snell.tensor.loops.recurrences.monomials import (
    Factor,
    Index,
    Indices,
    added,
    contracted,
    multiplied,
    sizes,
)
from snell.tensor.tensor import Tensor, arange, where, zeros


class Steps:
    """Within a `block`, `i` is the place of a step that reads, and `j` of one that wrote."""

    def __init__(
        self, recurrence: Recurrence, xs: Sequence[Tensor], count: Expr, size: int
    ) -> None:
        self.block, self.i, self.j = Index(count), Index(as_expr(size)), Index(as_expr(size))
        self.size = size
        self.batch = Mapping(zip(recurrence.slices, xs, strict=True), count * size)

    def indices(self, value: Affine) -> Indices:
        return self.block, self.i, *value.at

    def of(self, factors: Iterable[Factor], place: Index) -> list[Factor]:
        """Factors of one step, for all steps. What is the same in each stays as it is."""
        found = []
        for factor in factors:
            whole, at = self.batch.changed(factor.tensor), (self.block, place, *factor.at)
            found.append(factor if whole is None else Factor(whole.reshape(sizes(at)), at))
        return found

    def constant(self, value: Affine) -> list[Factor]:
        """The parts of a value that have no carry in them, for all steps."""
        at, dtype = self.indices(value), value.tensor.dtype
        return [contracted(self.of(x, self.i), at, dtype) for x in value.constant]

    def settle(self, value: Affine, parts: Sequence[Factor]) -> None:
        """From here on, what the step makes from this value can be had for all steps."""
        at = self.indices(value)
        whole = added(parts, at).aligned(at).to(value.tensor.dtype).expand(sizes(at))
        self.batch.add(value.tensor, whole.flatten(0, 1))

    def _places(self, index: Index, order: Indices) -> Tensor:
        return Factor(arange(self.size, dtype=dtypes.i32), (index,)).aligned(order)

    def earlier(self, scores: Factor) -> Factor:
        """Zero, except where `j` is before `i`. Those are its last two indices."""
        at = (*(x for x in scores.at if x not in (self.i, self.j)), self.i, self.j)
        is_before = self._places(self.j, at) < self._places(self.i, at)
        return Factor(where(is_before, scores.aligned(at), 0), at)

    def finite(
        self, factors: Sequence[Factor], kept: Indices, dtype: DType
    ) -> tuple[list[Factor], list[Factor]]:
        """The product of what steps wrote, with zero for an infinity or a NaN, and a part to add to
        their reads, which is NaN at the steps after one of those.

        A product of matrices multiplies later writes by zero, and zero times a NaN is a NaN.
        """
        if not factors:
            return [], []
        written = multiplied(factors, dtype)
        is_finite = Factor(written.tensor * 0 <= 0, written.at)
        cleaned = Factor(where(is_finite.tensor, written.tensor, 0), written.at)

        at = tuple(dict.fromkeys([*written.at, self.j]))
        steps_left = where(is_finite.aligned(at), 0, self.size - self._places(self.j, at))
        dims = [dim for dim, x in enumerate(at) if x not in kept]
        first = Factor(steps_left.amax(dims), tuple(x for x in at if x in kept))

        at = tuple(x for x in kept if x in (*first.at, self.i))
        is_after = self.size - self._places(self.i, at) < first.aligned(at)
        return [cleaned], [Factor(where(is_after, math.nan, zeros((), dtype=dtype)), at)]
