"""A gradient or a tangent on its way, with the tests that it has passed.

What a `where` leaves out may be infinite, and zero times that is NaN. So a gradient carries its
tests with it through element-wise operations, and is only zeroed when it has to leave them.
"""

import functools
import operator
from collections.abc import Container
from typing import NamedTuple

from snell.autograd.rules import Only
from snell.tensor import Tensor, where

_Condition = tuple[int, bool]  # a test's serial, and the outcome that lets a gradient through


class Flow(NamedTuple):
    grad: Tensor
    masks: tuple[Only, ...] = ()  # the outermost first

    @property
    def conditions(self) -> set[_Condition]:
        return {(test.serial, wanted) for _, test, wanted in self.masks}

    def settled(self, keep: Container[_Condition] = ()) -> Tensor:
        grad = self.grad
        for _, test, wanted in reversed(self.masks):
            if (test.serial, wanted) not in keep:
                grad = where(test, grad, 0) if wanted else where(test, 0, grad)
        return grad


def merged(flows: list[Flow]) -> Flow:
    """Their sum, which keeps the masks that they all have. One test may have come from several
    `where`s, as it does in a second derivative."""
    common = set.intersection(*(x.conditions for x in flows))
    masks = tuple(x for x in flows[0].masks if (x.test.serial, x.wanted) in common)
    return Flow(functools.reduce(operator.add, (x.settled(common) for x in flows)), masks)
