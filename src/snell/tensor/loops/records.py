"""A loop or a branch as it was traced, over flat lists of tensors.

Each of its `results` has the definition `(Op.RESULT, record.args, (record, place))`. A transform
makes another record, whose function calls this one's subgraphs as it would any function.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from snell.ir.symbolic import Expr, Size, as_expr
from snell.tensor.base import origin
from snell.tensor.derivation import derivation
from snell.tensor.loops import lowering
from snell.tensor.loops.subgraph import Outcome, Subgraph
from snell.tensor.tensor import Tensor, arange

Function = Callable[..., Sequence[Tensor]]


def graph_of(*tensors: Tensor) -> Any:
    return next((x.graph for x in tensors if x.graph), None)


class Record:
    args: tuple[Tensor, ...]
    results: list[Tensor]
    subgraphs: tuple[Subgraph, ...]
    origin: str  # the user's line

    def again(self, args: Sequence[Tensor]) -> Record:
        """The same loop over other arguments, of the same shapes."""
        raise NotImplementedError

    def _finish(self, lowered: lowering.Lowered) -> None:
        self.origin = origin()
        # All have the graph of any, since a result that is only an initial value may have none.
        graph: Any = graph_of(*self.args, *lowered.results) or self.subgraphs[0].graph
        for check in lowered.checks:
            graph._checks.append(Tensor(check, graph)._defined(Outcome(self, None))._node)
        self.results = [
            Tensor(x._node, graph)._defined(Outcome(self, place))
            for place, x in enumerate(lowered.results)
        ]

    @cached_property
    def _derivations(self) -> list[str]:
        return [derivation(x.outputs, [*x.params, *x.captures]) for x in self.subgraphs]

    def __repr__(self) -> str:
        """Those that agree in this have the same derivatives."""
        return f"{type(self).__name__}{self._derivations}"


class Scan(Record):
    """`step` takes the carries and a slice of each of `xs`, and gives the next carries and the ys.

    The results are the `last` carries, the stacked `ys`, and the `history`: each carry as every
    step found it. What nothing reads is never stored.
    """

    def __init__(
        self,
        step: Function | Subgraph,
        init: Sequence[Tensor],
        xs: Sequence[Tensor],
        length: Size,
        reverse: bool = False,
    ) -> None:
        self.step = step if isinstance(step, Subgraph) else self.traced(step, init, xs)
        self.init, self.xs, self.reverse = list(init), list(xs), reverse
        self.length: Expr = as_expr(length)
        if self.step.trip is not None:
            self.step.params.append(self.step.trip)
            self.xs.append(arange(self.length))
        self.subgraphs, self.args = (self.step,), (*self.init, *self.xs, *self.step.captures)
        self._finish(lowering.scan(self.step, self.init, self.xs, self.length, reverse))
        carried, given = len(self.init), len(self.step.outputs)
        self.last, self.ys = self.results[:carried], self.results[carried:given]
        self.history = self.results[given:]

    @staticmethod
    def traced(step: Function, init: Sequence[Tensor], xs: Sequence[Tensor]) -> Subgraph:
        forms = [*((x.shape, x) for x in init), *((x.shape[1:], x) for x in xs)]
        return Subgraph(step, forms, graph_of(*init, *xs), repeats=True)

    def parted(self, args: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """Something for each argument, as those of the carries, of `xs` and of the captures."""
        carried, bound = len(self.init), len(self.step.params)
        return list(args[:carried]), list(args[carried:bound]), list(args[bound:])

    def again(self, args: Sequence[Tensor], length: Size | None = None) -> Scan:
        init, xs, captures = self.parted(args)
        length = self.length if length is None else length
        return Scan(lambda *own: self.step(*own, *captures), init, xs, length, self.reverse)

    def __repr__(self) -> str:
        return f"{super().__repr__()} {len(self.init)} {self.length} {self.reverse}"


class While(Record):
    """`step` takes the carries and gives the next, for as long as the first of them is true."""

    def __init__(self, step: Function, init: Sequence[Tensor]) -> None:
        self.step, self.init = self.traced(step, init), list(init)
        self.subgraphs, self.args = (self.step,), (*self.init, *self.step.captures)
        self._finish(lowering.while_loop(self.step, self.init))

    @staticmethod
    def traced(step: Function, init: Sequence[Tensor]) -> Subgraph:
        return Subgraph(step, [(x.shape, x) for x in init], graph_of(*init), repeats=True)

    def again(self, args: Sequence[Tensor]) -> While:
        init, captures = args[: len(self.init)], args[len(self.init) :]
        return While(lambda *own: self.step(*own, *captures), init)


class Cond(Record):
    """Its two `subgraphs` have no parameters, and the same `captures`."""

    def __init__(self, test: Tensor, yes: Function | Subgraph, no: Function | Subgraph) -> None:
        self.test = test
        self.subgraphs = tuple(
            x if isinstance(x, Subgraph) else Subgraph(x, (), test.graph) for x in (yes, no)
        )
        self.captures = list({x._node: x for own in self.subgraphs for x in own.captures}.values())
        for branch in self.subgraphs:
            branch.captures = self.captures
        self.args = test, *self.captures
        self._finish(lowering.cond(test, self.subgraphs))

    def again(self, args: Sequence[Tensor]) -> Cond:
        (test, *captures), (yes, no) = args, self.subgraphs
        return Cond(test, lambda: yes(*captures), lambda: no(*captures))
