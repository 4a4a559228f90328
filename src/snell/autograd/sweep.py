"""The backward sweep: from the newest tensor to the oldest, each hands its gradient on by its rule.

What a `where` leaves out may be infinite, and zero times that is NaN. So a gradient carries its
tests with it through element-wise operations, and is only zeroed when it has to leave them.
"""

import functools
import heapq
import operator
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from snell.autograd import loops
from snell.autograd.rules import POINTWISE, RULES, Only, zeros_like
from snell.errors import DTypeError, GraphError, ShapeError
from snell.tensor import ComplexTensor, Op, Tensor, full, where

Tensors = Tensor | Sequence[Tensor] | Mapping[Any, Tensor]
_Condition = tuple[int, bool]  # a test's serial, and the outcome that lets a gradient through


class _Flow(NamedTuple):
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
    _check(outputs, "an output")
    _check(inputs, "an input")
    seeds = [_seed(x, cotangent) for x, cotangent in zip(outputs, cotangents, strict=True)]
    graphs = {x.graph for x in (*outputs, *inputs, *seeds)} - {None}
    if len(graphs) > 1:
        raise GraphError("a gradient can't be taken with a tensor that belongs to another graph")
    for graph in graphs:
        graph.phase()
    found = _sweep(outputs, seeds, {x.serial for x in inputs})
    return [found[x.serial] if x.serial in found else zeros_like(x) for x in inputs]


def _check(tensors: Sequence[Tensor], role: str) -> None:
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


def _sweep(
    outputs: Sequence[Tensor], seeds: Sequence[Tensor], wanted: set[int]
) -> dict[int, Tensor]:
    newest: list[tuple[int, Tensor]] = []
    flows: dict[int, list[_Flow]] = {}
    found: dict[int, Tensor] = {}
    oldest = min(wanted, default=0)
    reach, of_results = loops.Reach(wanted), dict[int, Tensor]()  # of the loop that is next

    def send(to: Tensor, flow: _Flow) -> None:
        if to.dtype.is_float and to.serial >= oldest:
            if to.serial not in flows:
                heapq.heappush(newest, (-to.serial, to))
            flows.setdefault(to.serial, []).append(flow)

    for output, seed in zip(outputs, seeds, strict=True):
        send(output, _Flow(seed))
    while newest:
        _, tensor = heapq.heappop(newest)
        flow = _merged(flows.pop(tensor.serial))
        if tensor.serial in wanted:
            found[tensor.serial] = flow.settled()
        made = tensor.definition
        if made and made.op is Op.RESULT:
            loop, place = made.attrs
            of_results[place] = flow.settled()
            if not newest or newest[0][1].serial < loop.results[0].serial:  # it has no more
                for n, grad in loops.gradients(loop, of_results, reach, vjp).items():
                    send(loop.args[n], _Flow(grad))
                of_results = {}
        elif made:
            flow = flow if made.op in POINTWISE else _Flow(flow.settled())
            parts = RULES[made.op](flow.grad, tensor, *made.args, *made.attrs)
            for arg, part in zip(made.args, parts, strict=False):
                if isinstance(part, Only):
                    send(arg, _Flow(part.grad, (*flow.masks, part)))
                elif part is not None:
                    send(arg, _Flow(part, flow.masks))
    return found


def _merged(flows: list[_Flow]) -> _Flow:
    """Their sum, which keeps the masks that they all have. One test may have come from several
    `where`s, as it does in a second derivative."""
    common = set.intersection(*(x.conditions for x in flows))
    masks = tuple(x for x in flows[0].masks if (x.test.serial, x.wanted) in common)
    return _Flow(functools.reduce(operator.add, (x.settled(common) for x in flows)), masks)
