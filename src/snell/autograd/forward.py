"""Forward mode: from the oldest tensor to the newest, each gets its tangent from its arguments'.

It has almost no rules of its own. An element-wise rule multiplies by a slope, which is the same in
both directions. Any other rule is linear in the gradient, and its transpose is the forward rule.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from snell.autograd import forward_loops
from snell.autograd.flows import Flow, merged
from snell.autograd.rules import POINTWISE, RULES, Only, zeros_like
from snell.autograd.sweep import require_floats, sweep
from snell.errors import GraphError, ShapeError
from snell.tensor import Op, Tensor, full, trees


def jvp(outputs: Any, inputs: Any, tangents: Any, *, has_aux: bool = False) -> Any:
    """How fast the outputs change, if each input changes at the rate of its tangent.

    Each argument is a tensor, or a tuple, list or dict of them. With a function for `outputs`, and
    a tuple of its arguments for `inputs`, this is `torch.func.jvp`, and gives its result too.
    """
    if callable(outputs):
        return _of_function(outputs, inputs, tangents, has_aux)
    results, variables = trees.leaves(outputs), trees.leaves(inputs)
    if (rates := trees.matched(tangents, inputs)) is None:
        raise GraphError(f"{len(variables)} inputs need as many tangents, in the same structure")
    require_floats(variables, "an input")
    require_floats([x for x in results if not isinstance(x, Tensor)], "an output")
    seeds = [_seed(x, rate) for x, rate in zip(variables, rates, strict=True)]
    if len({x.graph for x in (*results, *variables, *seeds)} - {None}) > 1:
        raise GraphError("a tangent can't be taken with a tensor that belongs to another graph")
    found = pushed(results, variables, seeds)
    rates = [
        zeros_like(x) if rate is None else rate for x, rate in zip(results, found, strict=True)
    ]
    return trees.filled(outputs, rates)


def _of_function(function: Callable[..., Any], primals: Any, tangents: Any, has_aux: bool) -> Any:
    if not isinstance(primals, tuple):
        raise GraphError("a function's primals are a tuple of its arguments")
    # A new view of each, so that the function's other ways to the same tensor stay constant.
    arguments = trees.filled(primals, (full(x.shape, x)[None][0] for x in trees.leaves(primals)))
    result = function(*arguments)
    result, *aux = result if has_aux else (result,)
    return result, jvp(result, arguments, tangents), *aux


def _seed(variable: Tensor, tangent: Any) -> Tensor:
    if getattr(tangent, "shape", ()) not in ((), variable.shape):
        raise ShapeError(f"{variable} can't take a tangent of shape {tuple(tangent.shape)}")
    return full(variable.shape, tangent, dtype=variable.dtype)


def pushed(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], seeds: Sequence[Tensor]
) -> list[Tensor | None]:
    """The tangent of each output, or None if it depends on no input."""
    terms: dict[int, list[Flow]] = {}  # a tangent is their sum
    for x, seed in zip(inputs, seeds, strict=True):
        terms.setdefault(x.serial, []).append(Flow(seed))
    of_results: dict[Any, Mapping[int, Tensor]] = {}  # by loop, and then by place
    for tensor, made in _arguments_first(outputs, min(terms, default=0)):
        given = {n: terms[x.serial] for n, x in enumerate(made.args) if x.serial in terms}
        if given and made.op is Op.RESULT:
            loop, place = made.attrs
            if loop not in of_results:
                of_results[loop] = forward_loops.tangents(loop, _settled(given), pushed)
            found = [Flow(of_results[loop][place])] if place in of_results[loop] else []
        else:
            found = list(_terms(tensor, made, given)) if given else []
        if found:
            terms.setdefault(tensor.serial, []).extend(found)
    return [merged(terms[x.serial]).settled() if x.serial in terms else None for x in outputs]


def _arguments_first(outputs: Sequence[Tensor], oldest: int) -> Iterator[tuple[Tensor, Any]]:
    """Each float tensor on the way to the outputs, and its definition. Serials wouldn't order them,
    since a formula may be newer than the tensor that it defines."""
    seen: set[int] = set()
    pending: list[tuple[Tensor, Any]] = [(x, None) for x in outputs]
    while pending:
        tensor, made = pending.pop()
        if made:
            yield tensor, made
        elif tensor.dtype.is_float and tensor.serial > oldest and tensor.serial not in seen:
            seen.add(tensor.serial)
            if made := tensor.definition:
                pending += [(tensor, made), *((x, None) for x in made.args)]


def _terms(out: Tensor, made: Any, given: Mapping[int, list[Flow]]) -> Iterator[Flow]:
    if made.op in POINTWISE:
        for place, flow in zip(given, map(merged, given.values()), strict=True):
            parts = RULES[made.op](flow.grad, out, *made.args, *made.attrs)
            part = parts[place] if parts else None
            if isinstance(part, Only):
                yield Flow(part.grad, (*flow.masks, part))
            elif part is not None:
                yield Flow(part.to(out.dtype), flow.masks)
    elif made.op is Op.SUM_REDUCE:  # term by term, so that each stays a plain contraction
        yield from (Flow(flow.settled().sum(made.attrs)) for flow in given[0])
    elif (tangent := _linear(out, made, _settled(given))) is not None:
        yield Flow(tangent)


def _settled(given: Mapping[int, list[Flow]]) -> dict[int, Tensor]:
    return {place: merged(flows).settled() for place, flows in given.items()}


def _linear(out: Tensor, made: Any, tangents: Mapping[int, Tensor]) -> Tensor | None:
    match made.op, made.attrs:  # these two would come back as scatters
        case Op.WINDOW, (dim, step):
            return tangents[0].unfold(dim, out.shape[-1], step)
        case Op.SLICE, (dim, start, step) if step > 1:
            rest = tangents[0].narrow(dim, start, tangents[0].shape[dim] - start)
            return rest[(*[slice(None)] * dim, slice(0, None, step))].narrow(dim, 0, out.shape[dim])
    grad = out.detach()  # any new tensor of its shape would do
    parts = RULES[made.op](grad, out, *made.args, *made.attrs)
    grads, seeds = [], []
    for place, part in enumerate(parts):
        if part is not None and place in tangents:
            grads.append(Flow(part.grad, (part,)).settled() if isinstance(part, Only) else part)
            seeds.append(tangents[place])
    return sweep(grads, seeds, {grad.serial}).get(grad.serial)
