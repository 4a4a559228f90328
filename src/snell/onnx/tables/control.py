"""Functions, branches and loops.

A branch or a loop becomes snell's own where its shapes are regular. Otherwise its test is a
question, and the operations that then run are put in its place, a trip at a time.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from snell.errors import ShapeError
from snell.ir import dtypes
from snell.ir.symbolic import as_expr
from snell.onnx import elements
from snell.onnx.files.model import ABSENT, CALL, COPY, TRIP, Body, Operation
from snell.onnx.sizes.questions import RUNNING, UnsettledError, dims, fitted, known, number, size
from snell.onnx.tables.registry import Inlined, operator, with_absent
from snell.onnx.tables.sequences import joined
from snell.onnx.values import Value
from snell.tensor.loops.control import cond, scan, while_loop
from snell.tensor.tensor import Tensor, zeros

MOST_TRIPS = 4096  # of a loop that is written out


class _IrregularError(Exception):
    """A subgraph can't be traced once for all of its runs."""


@operator(f"Identity {COPY}", keeps_types=True)
def _identity(x: Value = None) -> tuple[Value]:
    return (x,)


@operator(CALL, keeps_types=True, is_pure=False)
def _call(*_: Value, body: Body, operation: Operation) -> Inlined:
    return Inlined(body.inlined(operation, operation.inputs, operation.outputs, operation.key))


def _traced(body: Body, args: Sequence[Value], captures: Sequence[Value]) -> list[Tensor]:
    try:
        results = RUNNING.get().call(body, args, captures)
    except UnsettledError:
        raise _IrregularError from None
    if not all(isinstance(x, Tensor) for x in results):
        raise _IrregularError
    return results


@operator("If", is_pure=False)
def _if(
    test: Tensor,
    *,
    then_branch: Body,
    else_branch: Body,
    operation: Operation,
    captures: list[Value],
) -> Any:
    def branch(body: Body) -> Callable[[], list[Tensor]]:
        return lambda: _traced(body, (), captures)

    is_of_dims = test.graph is None and dims().are_examples_real
    if known(test) is None and not is_of_dims:
        try:
            with RUNNING.get().attempt():
                return tuple(cond(test, branch(then_branch), branch(else_branch)))
        except (_IrregularError, ShapeError):
            pass
    taken = then_branch if number(test) else else_branch
    return Inlined(taken.inlined(operation, (), operation.outputs, operation.key))


class _Loop:
    def __init__(
        self,
        run: Callable[[list[Value]], list[Tensor]],
        limit: Any,
        test: Any,
        carries: Sequence[Value],
    ) -> None:
        self.run, self.carries = run, list(carries)
        self.limit = None if limit is None else limit.reshape(())
        self.test = Tensor._tensor(True) if test is None else test.reshape(())

    def trip(
        self, count: Tensor, carries: list[Tensor]
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Whether another follows, the next carries, and what is stacked."""
        test, *rest = self.run([count, Tensor._tensor(True), *carries])
        if any(
            a._shape != b._shape or a.dtype != b.dtype for a, b in zip(carries, rest, strict=False)
        ):
            raise _IrregularError
        return test.reshape(()), rest[: len(carries)], rest[len(carries) :]

    def counted(self, trips: Any) -> tuple[Tensor, ...]:
        def step(carries: list[Tensor], count: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            return self.trip(count, carries)[1:]

        length = trips if dims().at_most(0, trips, usually=True) else as_expr(0)
        carries, stacks = scan(step, self.carries, Tensor._iota(length))
        return *carries, *stacks

    def tested(self) -> tuple[Tensor, list[Tensor]]:
        """The number of trips, and the last carries."""

        def goes_on(state: Any) -> Any:
            return state[1] if self.limit is None else state[1] & (state[0] < self.limit)

        def step(state: Any) -> Any:
            return state[0] + 1, *self.trip(state[0], state[2])[:2]

        count, _, carries = while_loop(goes_on, step, (Tensor._tensor(0), self.test, self.carries))
        return count, carries

    def results(self) -> tuple[Tensor, ...]:
        if not all(isinstance(x, Tensor) for x in self.carries):
            raise _IrregularError
        any_trip = RUNNING.get().graph._argument(0, (), dtypes.i64)
        unknowns = [RUNNING.get().graph._argument(0, x._shape, x.dtype) for x in self.carries]
        test, _, stacked = self.trip(any_trip, unknowns)
        runs_to_limit = self.limit is not None and known(self.test) == known(test) == [True]
        if runs_to_limit and (stacked or known(self.limit)):  # type: ignore[arg-type]
            return self.counted(size(self.limit))  # type: ignore[arg-type]
        count, carries = self.tested()
        # A stack's length has to be known before it is filled, so the loop runs twice.
        return self.counted(size(count)) if stacked else tuple(carries)


@operator("Loop", keeps_types=True, is_pure=False)
def _loop(
    *args: Value,
    body: Body,
    operation: Operation,
    captures: list[Value],
) -> Any:
    limit, test, *carries = with_absent(args, len(body.inputs))
    loop = _Loop(lambda args: _traced(body, args, captures), limit, test, carries)
    try:
        with RUNNING.get().attempt():
            return loop.results()
    except _IrregularError:
        stacks = [f"{operation.key} stack {n}" for n in range(len(body.outputs) - 1 - len(carries))]
        given = [*operation.inputs, *[ABSENT] * len(body.inputs)][: len(body.inputs)]
        first = replace(operation, kind=TRIP, inputs=(*given, *stacks))
        empties = [operation.helper("SequenceEmpty", (), name) for name in stacks]
        return Inlined([*empties, first.having({"body": body, "trip": 0})])


@operator(TRIP, keeps_types=True, is_pure=False)
def _trip(*given: Value, body: Body, trip: int, operation: Operation) -> Any:
    """Of a loop that is written out. After the carries come the sequences that will be stacked."""
    limit, test, *rest = with_absent(given, len(operation.inputs))
    carried = len(body.inputs) - 2
    if (limit is not None and not number(limit.reshape(()) > trip)) or (
        test is not None and not number(test)
    ):
        declared = body.elements[1 + carried :]
        sequences = zip(rest[carried:], declared, strict=True)
        return *rest[:carried], *(
            joined(x, axis=0, new_axis=1) if x else zeros(0, dtype=elements.dtype(kind or 1))
            for x, kind in sequences
        )
    if trip == MOST_TRIPS:
        raise NotImplementedError(
            f"its shapes change from trip to trip, for over {MOST_TRIPS} trips"
        )
    prefix = f"{operation.key} trip {trip}"
    count, truth = f"{prefix} count", f"{prefix} truth"
    made = [f"{prefix} result {n}" for n in range(len(body.outputs))]
    rows, stacks = made[1 + carried :], operation.inputs[2 + carried :]
    grown = [f"{name} stacked" for name in rows]
    following = replace(operation, inputs=(operation.inputs[0], *made[: 1 + carried], *grown))
    return Inlined(
        [
            operation.helper("Constant", (), count, value_int=trip),
            operation.helper("Equal", (count, count), truth),
            *body.inlined(
                operation, (count, truth, *operation.inputs[2 : 2 + carried]), made, prefix
            ),
            *(
                operation.helper("SequenceInsert", x[:2], x[2])
                for x in zip(stacks, rows, grown, strict=True)
            ),
            following.having({"body": body, "trip": trip + 1}),
        ]
    )


@operator("Scan", is_pure=False)
def _scan(
    *given: Tensor,
    body: Body,
    num_scan_inputs: int,
    opset: int,
    captures: list[Value],
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    def nth(items: Sequence[int], n: int) -> int:
        return items[n] if items else 0

    def step(carries: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = _traced(body, [*carries, *slices], captures)
        nexts = [fitted(new, old._shape) for new, old in zip(results, carries, strict=False)]
        return nexts, results[len(carries) :]

    if opset < 9:
        raise NotImplementedError("before opset 9 it has a batch")
    carried, xs = len(given) - num_scan_inputs, list[Tensor]()
    for n, x in enumerate(given[carried:]):
        x = x.movedim(nth(scan_input_axes, n), 0)
        x = fitted(x, [xs[0]._shape[0], *[None] * (x.ndim - 1)]) if xs else x
        xs.append(x.flip(0) if nth(scan_input_directions, n) else x)
    try:
        carries, stacks = scan(step, list(given[:carried]), xs)
    except _IrregularError:
        raise NotImplementedError("a size within its body depends on data") from None
    turned = (x.flip(0) if nth(scan_output_directions, n) else x for n, x in enumerate(stacks))
    return *carries, *(x.movedim(0, nth(scan_output_axes, n)) for n, x in enumerate(turned))
