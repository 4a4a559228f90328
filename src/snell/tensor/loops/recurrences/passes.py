"""The chunked form of any recurrence without feedback, in which all blocks take a step at once.

The first pass finds what each block does to a carry: it multiplies it by the product of its gates,
and adds what it would make from zero. A scan over the blocks then gives the carry that each starts
with, and a second pass runs the steps from there. That is twice the work, in far fewer trips.
"""

import functools
import operator
from collections.abc import Sequence

from snell.ir.symbolic import Expr
from snell.tensor.loops.mapping import Mapping, vmap
from snell.tensor.loops.records import Scan
from snell.tensor.loops.recurrences.affine import Recurrence
from snell.tensor.loops.recurrences.monomials import multiplied
from snell.tensor.ops.views import ONE, broadcast_shapes
from snell.tensor.tensor import Tensor, full, zeros

Pair = tuple[int, int]  # the places of a carry after some steps, and of one before them
Transition = dict[Pair, Tensor]  # how much of the one goes into the other


def chunked(
    recurrence: Recurrence, init: Sequence[Tensor], xs: Sequence[Tensor], count: Expr, size: int
) -> list[Tensor]:
    """The last carries and the ys, after `count` blocks of `size` steps."""
    step, carried, gates = recurrence.step, len(init), _gates(recurrence)
    blocks = [x.reshape(count, size, *x.shape[1:]) for x in xs]
    paths = _paths(gates, carried, size)
    start = _identity(gates, set().union(*paths), init, count)

    def run(first: Sequence[Tensor], xs: Sequence[Tensor]) -> Scan:
        return Scan(lambda *own: step(*own, *step.captures), first, xs, size)

    def compose(*params: Tensor) -> list[Tensor]:
        now = Mapping(zip(recurrence.slices, params[len(start) :], strict=True), count)
        so_far = dict(zip(start, params, strict=False))
        after = _composed({pair: now(x) for pair, x in gates.items()}, so_far)
        return [after.get(pair, _zeros_like(x)).expand_as(x) for pair, x in start.items()]

    def cross(*params: Tensor) -> list[Tensor]:
        after = list(params[carried : 2 * carried])
        for (new, old), product in zip(start, params[2 * carried :], strict=True):
            if (new, old) in paths[-1]:  # zero times a NaN would bring back what was forgotten
                after[new] = after[new] + product * params[old]
        return after

    offsets = vmap(lambda xs: run(list(map(_zeros_like, init)), xs).last)(blocks)
    products = Scan(compose, list(start.values()), [x.transpose(0, 1) for x in blocks], size).last
    across = Scan(cross, init, [*offsets, *products], count)
    ys = vmap(lambda first, xs: run(first, xs).ys)(across.history, blocks)
    return [*across.last, *(y.flatten(0, 1) for y in ys)]


def _gates(recurrence: Recurrence) -> Transition:
    """Those of one step. Each broadcasts against its carries."""
    found: dict[Pair, list[Tensor]] = {}
    for new, update in enumerate(recurrence.updates):
        for term in update.linear:
            assert term.carry is not None
            gate = multiplied(term.factors, update.tensor.dtype).aligned(update.at)
            found.setdefault((new, term.carry), []).append(gate)
    return {pair: functools.reduce(operator.add, terms) for pair, terms in found.items()}


def _composed(later: Transition, earlier: Transition) -> Transition:
    found: Transition = {}
    for (new, middle), gate in later.items():
        for old, product in ((pair[1], x) for pair, x in earlier.items() if pair[0] == middle):
            term = gate * product
            found[new, old] = found[new, old] + term if (new, old) in found else term
    return found


def _paths(gates: Transition, carried: int, size: int) -> list[set[Pair]]:
    """For each number of steps up to `size`, which carries go into which."""
    found = [{(place, place) for place in range(carried)}]
    for _ in range(size):
        found.append({(new, old) for new, via in gates for then, old in found[-1] if via == then})
    return found


def _identity(
    gates: Transition, pairs: set[Pair], init: Sequence[Tensor], count: Expr
) -> Transition:
    """That of no steps for each block, in the shapes that more steps will give it."""
    found = {}
    for new, old in sorted(pairs):
        shapes = (x._shape for (via, _), x in gates.items() if (new, via) in pairs)
        shape = (count, *broadcast_shapes((ONE,) * init[new].ndim, *shapes))
        found[new, old] = full(shape, int(new == old), dtype=init[new].dtype)
    return found


def _zeros_like(x: Tensor) -> Tensor:
    return zeros(x.shape, dtype=x.dtype)
