"""The tangents of loops and branches: the same loop again, with a tangent beside each value."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from snell.autograd.loops import Reach
from snell.autograd.rules import zeros_like
from snell.tensor import Cond, Scan, Tensor, While, fresh

Push = Callable[[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]], list[Tensor | None]]
Tangents = Mapping[int, Tensor]  # by the place of an argument, or of a result


def tangents(loop: Any, given: Tangents, push: Push) -> Tangents:
    """Those of its results, from those of its arguments."""
    if isinstance(loop, Cond):
        return _cond(loop, {place - 1: x for place, x in given.items()}, push)
    step, carried = loop.step, len(loop.init)
    bound, moving = len(step.params), _moving(step, given, carried)
    carries, ys = [n for n in moving if n < carried], [n for n in moving if n >= carried]
    slices = [n for n in given if carried <= n < bound]
    captured = {n: x for n, x in given.items() if n >= bound}

    def both(*params: Tensor) -> list[Tensor]:
        rest = iter(params)
        primals = [next(rest) for _ in range(carried)]
        rates = dict(zip(carries, rest, strict=False))
        primals += [next(rest) for _ in range(carried, bound)]
        rates |= zip(slices, rest, strict=False)
        outputs, found = _applied(step, [*primals, *step.captures], rates | captured, moving, push)
        return [*outputs[:carried], *found]

    init = [*loop.init, *(given[n] if n in given else zeros_like(loop.init[n]) for n in carries)]
    if isinstance(loop, While):
        return dict(zip(carries, While(both, init).results[carried:], strict=True))
    new = Scan(both, init, [*loop.xs, *(given[n] for n in slices)], loop.length, loop.reverse)
    places = [*carries, *ys, *(len(step.outputs) + n for n in carries)]
    return dict(zip(places, [*new.last[carried:], *new.ys, *new.history[carried:]], strict=True))


def _cond(branch: Cond, given: Tangents, push: Push) -> Tangents:
    moving = sorted({place for side in branch.subgraphs for place in _moving(side, given, 0)})

    def rates(side: Any) -> Callable[[], list[Tensor]]:
        return lambda: _applied(side, branch.captures, given, moving, push)[1]

    results = Cond(branch.test, *map(rates, branch.subgraphs)).results if moving else []
    return dict(zip(moving, results, strict=True))


def _applied(
    body: Any, args: Sequence[Tensor], given: Tangents, moving: Sequence[int], push: Push
) -> tuple[list[Tensor], list[Tensor]]:
    """A body's outputs, and the tangents of those that are `moving`."""
    inputs = fresh(args)
    outputs = body(*inputs)
    wanted = [outputs[n] for n in moving]
    found = push(wanted, [inputs[n] for n in given], list(given.values()))
    return outputs, [zeros_like(y) if x is None else x for x, y in zip(found, wanted, strict=True)]


def _moving(body: Any, given: Iterable[int], carried: int) -> list[int]:
    """The outputs that get a tangent, once the carries have gone round."""
    reach = Reach(x.serial for x in (*body.params, *body.captures))
    reads, args = [reach(x) for x in body.outputs], set(given)
    while True:
        found = {n for n, read in enumerate(reads) if any(read >> arg & 1 for arg in args)}
        carries = {n for n in found | args if n < carried}
        if carries <= args:
            return sorted(found | carries)
        args |= carries
