"""Conditions on values, which a call checks. `ir/checks.py` says how a graph holds one."""

from typing import Self

from snell.errors import DTypeError
from snell.ir import checks, dtypes
from snell.ir.graph import Op
from snell.ir.symbolic import as_expr
from snell.tensor.base import ORIGIN, fail, origin
from snell.tensor.ops.reductions import Reductions


class Checks(Reductions):
    __slots__ = ()

    def _verdict(self, message: str) -> Self:
        """Zero if every element is true. If not, to compute it is a `CheckError`."""
        if self.dtype != dtypes.boolean:
            fail(f"a condition is a tensor of bools, not {self}", DTypeError)
        message = checks.one_line(message)
        failing = checks.failing_index(message)
        index = self._select(self.all(), 0, self._const(failing, dtypes.i64))
        places = self._iota(as_expr(2))  # with only one, the result wouldn't depend on the index
        token = ORIGIN.set(checks.origin(message, origin()))
        try:
            return self._make(Op.GATHER, [places, index], (), dtypes.i64, [failing])
        finally:
            ORIGIN.reset(token)

    def _requiring(self, condition: Self, message: str) -> Self:
        """The same values. Constants have no graph to hold the check, so they carry it along."""
        if graph := condition.graph or self.graph:
            graph.require(condition, message)
            return self
        return self._select(condition._verdict(message).eq(0), self, 0)
