"""A scan as the plain loop, and if its step is affine, as its chunked forms too."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from snell.ir.digest import digest
from snell.ir.symbolic import Expr, as_expr
from snell.tensor.derivation import derivation
from snell.tensor.loops.records import Function, Scan
from snell.tensor.loops.recurrences import heuristics, passes, products
from snell.tensor.loops.recurrences.affine import Recurrence
from snell.tensor.loops.recurrences.monomials import NotAffineError
from snell.tensor.loops.subgraph import Subgraph
from snell.tensor.rivals import either
from snell.tensor.substitution import placeholder
from snell.tensor.tensor import Tensor, arange, cat

AS_WRITTEN = "step by step"
Tensors = Sequence[Tensor]


class _Form(NamedTuple):
    chunked: Callable[[Recurrence, Tensors, Tensors, Expr, int], list[Tensor]]
    block: int  # steps
    segment: int | None = None  # blocks that are taken together, if not all are


def in_rival_forms(
    step: Subgraph, init: Tensors, xs: Tensors, length: Expr, reverse: bool
) -> list[Tensor]:
    """The last carries and the ys."""
    forms = _chunked_forms(step, len(init), length)
    if not forms:
        return _results(Scan(step, init, xs, length, reverse))
    if step.trip is not None or not xs:  # blocks are cut from the xs, so there must be some
        step.params.append(placeholder((), arange(0)) if step.trip is None else step.trip)
        xs = [*xs, arange(length)]

    def rival(form: _Form | None, args: Tensors) -> list[Tensor]:
        def bound(*params: Tensor) -> list[Tensor]:
            return step(*params, *args[len(step.params) :])

        first, sequences = args[: len(init)], args[len(init) : len(step.params)]
        if form is None:
            return _results(Scan(bound, first, sequences, length, reverse))
        found = _in_parts(form, bound, first, _ordered(sequences, reverse))
        return [*found[: len(init)], *_ordered(found[len(init) :], reverse)]

    rivals = {AS_WRITTEN: None, **forms}
    inputs = [*step.params, *step.captures]
    likeness = digest(f"{derivation(step.outputs, inputs)} {inputs} {length.key} {reverse}")
    return either(
        f"scan {likeness[:12]}",  # equal layers are decided together
        {label: functools.partial(rival, form) for label, form in rivals.items()},
        [*init, *xs, *step.captures],
    )


def _chunked_forms(step: Subgraph, carried: int, length: Expr) -> dict[str, _Form]:
    """By label, from the likeliest."""
    try:
        recurrence = Recurrence(step, carried)
    except NotAffineError:
        return {}
    found = {}
    if recurrence.has_low_rank():
        for size in heuristics.product_blocks(recurrence, length):
            form = _Form(products.chunked, size, heuristics.segment(recurrence, length, size))
            found[f"matrix products over blocks of {size} steps"] = form
    elif recurrence.is_diagonal:
        for size in heuristics.pass_blocks(recurrence, length):
            found[f"two passes over blocks of {size} steps"] = _Form(passes.chunked, size)
    return found


def _results(loop: Scan) -> list[Tensor]:
    return [*loop.last, *loop.ys]


def _ordered(tensors: Tensors, reverse: bool) -> Tensors:
    return [x.flip(0) for x in tensors] if reverse else tensors


def _in_parts(form: _Form, step: Function, init: Tensors, xs: Tensors) -> list[Tensor]:
    """Whole segments, then the blocks that are left over, and then the steps."""
    carried, length = len(init), xs[0]._shape[0]

    def steps(first: Tensors, own: Tensors, count: Expr) -> list[Tensor]:
        return _results(Scan(step, first, own, count))

    def blocks(first: Tensors, own: Tensors, count: Expr) -> list[Tensor]:
        recurrence = Recurrence(Scan.traced(step, first, own), carried)
        return form.chunked(recurrence, first, own, count, form.block)

    def segment(*params: Tensor) -> list[Tensor]:
        return blocks(params[:carried], params[carried:], params[-1]._shape[0] // form.block)

    def segments(first: Tensors, own: Tensors, count: Expr) -> list[Tensor]:
        loop = Scan(segment, first, [x.unflatten(0, (count, longest)) for x in own], count)
        return [*loop.last, *(y.flatten(0, 1) for y in loop.ys)]

    longest = form.block * (form.segment or 1)
    runs = [(segments, longest), (blocks, form.block), (steps, 1)]
    done, left, parts = as_expr(0), length, []
    for run, span in runs if form.segment else runs[1:]:
        count, left = left // span, left % span
        if count != 0:
            found = run(init, [x._slice(0, done, count * span) for x in xs], count)
            init, done = found[:carried], done + count * span
            parts.append(found[carried:])
    # The parts' lengths add up to the whole, but those with a dim in them don't show it.
    return [*init, *(cat(ys)._slice(0, as_expr(0), length) for ys in zip(*parts, strict=True))]
