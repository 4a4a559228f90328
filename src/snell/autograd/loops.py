"""The gradients of loops and branches, which are loops and branches themselves.

A backward step runs the forward step again, from the carries that it began with, and then goes
back through it. So only the carries are kept, and not even all of those if they are large.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from snell.autograd.rules import zeros_like
from snell.errors import GraphError
from snell.tensor import Cond, Op, Scan, Tensor, fresh, has_oversized_history, in_blocks

Vjp = Callable[[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]], list[Tensor]]
Grads = dict[int, Tensor]  # by the place of a result, or of an argument


class Reach:
    """Which of some tensors a gradient can get to from another, as a bit for each."""

    def __init__(self, serials: Iterable[int]) -> None:
        self._found = {serial: 1 << place for place, serial in enumerate(serials)}
        self._oldest = min(self._found, default=0)

    def __call__(self, tensor: Tensor) -> int:
        pending: list[tuple[Tensor, Sequence[Tensor] | None]] = [(tensor, None)]
        while pending:
            x, args = pending.pop()
            if args is not None:
                self._found[x.serial] = _union(self._found[arg.serial] for arg in args)
            elif x.serial not in self._found:
                made = x.definition if x.dtype.is_float and x.serial > self._oldest else None
                args = made.args if made else ()
                pending += [(x, args), *((arg, None) for arg in args)]
        return self._found[tensor.serial] * tensor.dtype.is_float


def _union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def gradients(loop: Any, cotangents: Grads, reach: Reach, vjp: Vjp) -> Grads:
    """Of those of the loop's arguments that lead to a tensor whose gradient is wanted."""
    wanted = [place for place, x in enumerate(loop.args) if reach(x)]
    if not wanted:
        return {}
    if isinstance(loop, Cond):
        return _cond(loop, cotangents, wanted, vjp)
    if not isinstance(loop, Scan):
        raise GraphError(
            "while_loop has no gradient, since it keeps no record of its trips: use scan with the"
            f" most steps that it may take, or detach its result\n  {loop.origin}"
        )
    if has_oversized_history(loop) and max(cotangents) < len(loop.step.outputs):
        return _pulled(lambda *args: in_blocks(loop, args), loop.args, cotangents, wanted, vjp)
    return _scan(loop, cotangents, wanted, vjp)


def _pulled(
    function: Callable[..., Sequence[Tensor]],
    args: Sequence[Tensor],
    cotangents: Mapping[int, Tensor],
    wanted: Sequence[int],
    vjp: Vjp,
) -> Grads:
    """Applies a function, and takes the cotangents of its outputs back to its arguments."""
    inputs = fresh(args)
    outputs = function(*inputs)
    seeded = [outputs[place] for place in cotangents]
    found = vjp(seeded, [inputs[place] for place in wanted], list(cotangents.values()))
    return dict(zip(wanted, found, strict=True))


def _cond(branch: Cond, cotangents: Grads, wanted: Sequence[int], vjp: Vjp) -> Grads:
    captures = [place - 1 for place in wanted]

    def backward(forward: Callable[..., Sequence[Tensor]]) -> Callable[[], list[Tensor]]:
        return lambda: list(_pulled(forward, branch.captures, cotangents, captures, vjp).values())

    yes, no = map(backward, branch.subgraphs)
    return dict(zip(wanted, Cond(branch.test, yes, no).results, strict=True))


def _scan(loop: Scan, cotangents: Grads, wanted: Sequence[int], vjp: Vjp) -> Grads:
    step, carried = loop.step, len(loop.init)
    bound = len(step.params)
    flowing = _flowing(loop, cotangents, wanted)
    carries = [place for place in flowing if place < carried]
    slices = [place for place in flowing if carried <= place < bound]
    captures = [place for place in flowing if place >= bound]
    stacked = {place: x for place, x in cotangents.items() if place >= carried}
    kept = [*loop.history, *loop.xs]

    def forward(*args: Tensor) -> list[Tensor]:
        return [*step(*args), *args[:carried]]

    def backward(*params: Tensor) -> list[Tensor]:
        rest = iter(params)
        seeds = dict(zip(carries, rest, strict=False))
        totals = dict(zip(captures, rest, strict=False))
        seeds |= zip(stacked, rest, strict=False)
        found = _pulled(forward, [*rest, *step.captures], seeds, flowing, vjp)
        sums = [_added(total, found[place]) for place, total in totals.items()]
        return [*(found[n] for n in carries), *sums, *(found[n] for n in slices)]

    if not flowing:
        return {}
    first = [cotangents[n] if n in cotangents else zeros_like(loop.init[n]) for n in carries]
    first += [zeros_like(loop.args[place]) for place in captures]
    back = Scan(backward, first, [*stacked.values(), *kept], loop.length, not loop.reverse)
    return dict(zip([*carries, *captures, *slices], back.results, strict=False))


def _flowing(loop: Scan, cotangents: Grads, wanted: Sequence[int]) -> list[int]:
    """The arguments on a path from a cotangent to what is wanted.

    A zero for any other would be work, and would turn an infinity that it meets into a NaN.
    """
    step, carried = loop.step, len(loop.init)
    reach = Reach(x.serial for x in (*step.params, *step.captures))
    reads = [reach(x) for x in (*step.outputs, *step.params[:carried])]
    reached = _union(reads[n] | (n < carried) << n for n in cotangents)
    leading = _union(1 << place for place in wanted)
    for _ in range(carried):
        reached |= _union(reads[n] for n in range(carried) if reached >> n & 1)
        leading |= _union(1 << n for n in range(carried) if reads[n] & leading)
    return [place for place in range(len(loop.args)) if (reached & leading) >> place & 1]


def _added(total: Tensor, term: Tensor) -> Tensor:
    """The gradient of a few rows of a table goes straight into those rows of the total."""
    made = term.definition
    if made and _adds_into_zeros(term):
        _, values, *at = made.args
        return total.scatter_nd(at, values, accumulate=True)
    if made and made.op is Op.ADD and any(map(_adds_into_zeros, made.args)):
        return functools.reduce(_added, made.args, total)
    return total + term


def _adds_into_zeros(x: Tensor) -> bool:
    made = x.definition
    if made is None or made.op is not Op.SCATTER or made.attrs != ("sum",):
        return False
    made = made.args[0].definition
    while made and made.op in (Op.EXPAND, Op.RESHAPE):
        made = made.args[0].definition
    return bool(made and made.op is Op.CONST and made.attrs == (0,))
