"""From a traced body to the nodes of a loop or a branch, and of the work around it."""

from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple

from snell.ir import dtypes
from snell.ir.bodies import results
from snell.ir.graph import Guard, Node, Op
from snell.ir.symbolic import Expr
from snell.tensor import closing
from snell.tensor.base import at_least
from snell.tensor.loops import motion
from snell.tensor.loops.motion import Flat
from snell.tensor.loops.subgraph import Subgraph, now
from snell.tensor.tensor import Tensor, zeros


class Lowered(NamedTuple):
    results: list[Tensor]
    checks: list[Node]  # the control node, if it must run whether or not its results are read


def scan(
    step: Subgraph, init: Sequence[Tensor], xs: Sequence[Tensor], length: Expr, reverse: bool
) -> Lowered:
    """Its results are the last carries, the ys, and the history of each carry."""
    carried = len(init)
    stacked = [*step.outputs[carried:], *step.params[:carried]]

    def skipped() -> list[Tensor]:
        return [*init, *(zeros(length, *x.shape, dtype=x.dtype) for x in stacked)]

    if length.hi <= 0:
        return Lowered(skipped(), [])
    flat = Flat.of(step, init, [*step.outputs[:carried], *stacked])
    if length.lo <= 0:
        flat = flat.unguarded_if_empty(length)
    carries, slices = flat.params[:carried], flat.params[carried:]
    moves = motion.Moves(flat, carried, xs, length)
    sliced = moves.before()
    outputs = [*flat.outputs[:carried], *moves.stacked]
    attrs = length, carried, len(sliced), reverse
    inside = flat.varying([*carries, *slices]) - sliced.keys()
    args = [*init, *sliced.values()]
    guards = at_least(length, 0, f"scan's length {length} is negative")
    loop = _control(Op.LOOP, attrs, args, [*carries, *sliced], [(flat, outputs, inside)], guards)
    lowered = loop._replace(results=moves.after(init, loop.results))
    lowered = _with_fixed_carries(lowered, flat, init)
    if length.lo > 0:
        return lowered
    return _unless_skipped(lowered, flat, lambda: Tensor._tensor(length) > 0, skipped)


def while_loop(step: Subgraph, init: Sequence[Tensor]) -> Lowered:
    flat = Flat.of(step, init, step.outputs)
    body = flat, flat.outputs, flat.varying(flat.params)
    loop = _with_fixed_carries(_control(Op.WHILE, (), init, flat.params, [body]), flat, init)
    return _unless_skipped(loop, flat, lambda: init[0], lambda: list(init))


def cond(test: Tensor, branches: Sequence[Subgraph]) -> Lowered:
    return _branching(test, [Flat.of(x, (), x.outputs) for x in branches])


def _branching(test: Tensor, flats: Sequence[Flat]) -> Lowered:
    """Only what is computed at load time leaves a branch."""
    bodies = [(x, x.outputs, set(x.nodes) - x.folded()) for x in flats]
    return _control(Op.COND, (), [test], [], bodies)


def _with_fixed_carries(loop: Lowered, flat: Flat, init: Sequence[Tensor]) -> Lowered:
    """One that no step changes is its first value, so the loop needn't hold it."""
    found = list(loop.results)
    for place, first in enumerate(init):
        if flat.outputs[place] is first._node:
            found[place] = first
    return loop._replace(results=found)


def _unless_skipped(
    loop: Lowered, flat: Flat, runs: Callable[[], Tensor], skipped: Callable[[], list[Tensor]]
) -> Lowered:
    """What was hoisted out of a loop must cost nothing, and raise nothing, if it takes no trip."""
    if not flat.has_costly_invariants():
        return loop
    taken = Flat.made(flat.start, [], loop.results, loop.checks, [], flat.graph)
    start = now()
    return _branching(runs(), [taken, Flat.made(start, [], skipped(), [], [], flat.graph)])


def _control(
    op: Op,
    attrs: Sequence[Any],
    args: Sequence[Tensor],
    params: Sequence[Node],
    bodies: Sequence[tuple[Flat, Sequence[Node], Set[Node]]],
    own_guards: Sequence[Guard] = (),
) -> Lowered:
    """Each body comes with its outputs, and the nodes that are computed inside it."""
    captured, guards = dict[Node, None](), list(own_guards)
    for flat, outputs, inside in bodies:
        roots = [*outputs, *flat.checks]
        edge = {x for x in (*roots, *(arg for y in inside for arg in y.args)) if x not in inside}
        for node in closing.ancestry(roots, edge):
            if node in inside or node.op in (Op.CONST, Op.IOTA):
                guards += node.guards
            elif node not in params:
                captured[node] = None
    inputs = [*params, *captured]
    closed = [closing.body(inputs, outputs, x.checks, x.marks) for x, outputs, _ in bodies]
    graph = next((x.graph for x, _, _ in bodies if x.graph), None)
    operands = [*args, *(Tensor(x, graph) for x in captured)]
    made = Tensor._make(op, operands, (), dtypes.boolean, (*attrs, *closed), tuple(guards), graph)
    given = [Tensor._make(x.op, [made], x.shape, x.dtype, x.attrs) for x in results(made._node)]
    return Lowered(given, [made._node] * any(x.checks for x, _, _ in bodies))
