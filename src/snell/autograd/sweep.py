"""The backward sweep: from the newest tensor to the oldest, each hands its gradient on."""

import heapq
from collections.abc import Mapping, Sequence
from typing import Any

from snell.autograd import loops
from snell.autograd.flows import Flow, merged
from snell.autograd.rules import POINTWISE, RULES, Only, zeros_like
from snell.errors import DTypeError, GraphError, ShapeError
from snell.tensor import ComplexTensor, Op, Tensor, full

Tensors = Tensor | Sequence[Tensor] | Mapping[Any, Tensor]


def grad(loss: Tensor, inputs: Tensors) -> Any:
    """The gradient of a scalar for a tensor, or for each in a list or a dict.

    One that the loss doesn't depend on gets zeros.
    """
    if isinstance(loss, Tensor) and loss.numel() != 1:
        raise ShapeError(
            f"a loss is a scalar, and this one has shape {loss.shape}: take its sum or its mean,"
            " or use vjp"
        )
    return vjp([loss], inputs, [1.0])


def vjp(outputs: Tensor | Sequence[Tensor], inputs: Tensors, cotangents: Any) -> Any:
    """As `grad`, of the sum of each output times its cotangent, which is held constant."""
    if isinstance(outputs, Tensor):
        outputs, cotangents = [outputs], [cotangents]
    if isinstance(inputs, Mapping):
        return dict(zip(inputs, vjp(outputs, list(inputs.values()), cotangents), strict=True))
    if not isinstance(inputs, Sequence):
        return vjp(outputs, [inputs], cotangents)[0]
    if any(isinstance(x, ComplexTensor) for x in inputs):  # by PyTorch's convention
        parts = [(x.real, x.imag) if isinstance(x, ComplexTensor) else (x,) for x in inputs]
        slopes = iter(vjp(outputs, [x for own in parts for x in own], cotangents))
        return [
            ComplexTensor(next(slopes), next(slopes)) if own[1:] else next(slopes) for own in parts
        ]
    if not isinstance(cotangents, Sequence) or len(cotangents) != len(outputs):
        raise GraphError(f"{len(outputs)} outputs need a list of as many cotangents")
    require_floats(outputs, "an output")
    require_floats(inputs, "an input")
    seeds = [_seed(x, cotangent) for x, cotangent in zip(outputs, cotangents, strict=True)]
    graphs = {x.graph for x in (*outputs, *inputs, *seeds)} - {None}
    if len(graphs) > 1:
        raise GraphError("a gradient can't be taken with a tensor that belongs to another graph")
    for graph in graphs:
        graph.phase()
    found = sweep(outputs, seeds, {x.serial for x in inputs})
    return [found[x.serial] if x.serial in found else zeros_like(x) for x in inputs]


def require_floats(tensors: Sequence[Tensor], role: str) -> None:
    for x in tensors:
        if not isinstance(x, Tensor):
            kind = x.__class__.__name__  # a captured array's own, and not its stand-in's
            raise DTypeError(f"{role} of a gradient is a snell tensor, not {kind}")
        if not x.dtype.is_float:
            raise DTypeError(f"only floats have gradients, and {role} is {x}")


def _seed(output: Tensor, cotangent: Any) -> Tensor:
    if getattr(cotangent, "shape", ()) not in ((), output.shape):
        raise ShapeError(f"{output} can't take a cotangent of shape {tuple(cotangent.shape)}")
    return full(output.shape, cotangent, dtype=output.dtype)


def sweep(
    outputs: Sequence[Tensor], seeds: Sequence[Tensor], wanted: set[int]
) -> dict[int, Tensor]:
    newest: list[tuple[int, Tensor]] = []
    flows: dict[int, list[Flow]] = {}
    found: dict[int, Tensor] = {}
    oldest = min(wanted, default=0)
    reach, of_results = loops.Reach(wanted), dict[int, Tensor]()  # of the loop that is next

    def send(to: Tensor, flow: Flow) -> None:
        if to.dtype.is_float and to.serial >= oldest:
            if to.serial not in flows:
                heapq.heappush(newest, (-to.serial, to))
            flows.setdefault(to.serial, []).append(flow)

    for output, seed in zip(outputs, seeds, strict=True):
        send(output, Flow(seed))
    while newest:
        _, tensor = heapq.heappop(newest)
        flow = merged(flows.pop(tensor.serial))
        if tensor.serial in wanted:
            found[tensor.serial] = flow.settled()
        made = tensor.definition
        if made and made.op is Op.RESULT:
            loop, place = made.attrs
            of_results[place] = flow.settled()
            if not newest or newest[0][1].serial < loop.results[0].serial:  # it has no more
                for n, grad in loops.gradients(loop, of_results, reach, vjp).items():
                    send(loop.args[n], Flow(grad))
                of_results = {}
        elif made:
            flow = flow if made.op in POINTWISE else Flow(flow.settled())
            parts = RULES[made.op](flow.grad, tensor, *made.args, *made.attrs)
            for arg, part in zip(made.args, parts, strict=False):
                if isinstance(part, Only):
                    send(arg, Flow(part.grad, (*flow.masks, part)))
                elif part is not None:
                    send(arg, Flow(part, flow.masks))
    return found
