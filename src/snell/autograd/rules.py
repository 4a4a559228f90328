"""The derivative of each primitive and view.

A rule takes the gradient of the result, the result, and then the operation's arguments and
attributes. It gives a gradient for each leading argument, or None where nothing flows.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from snell.tensor import Op, Tensor, arange, f32, only_for, zeros

LN2 = math.log(2)


class Only(NamedTuple):
    """A gradient that is zero wherever `test` isn't `wanted`, even if `grad` is NaN there."""

    grad: Tensor
    test: Tensor
    wanted: bool = True


Grads = Sequence[Tensor | Only | None]
_Rule = TypeVar("_Rule", bound=Callable[..., Grads])
RULES: dict[Op, Callable[..., Grads]] = {}
POINTWISE: set[Op] = set()


def derivative(*ops: Op, pointwise: bool = False) -> Callable[[_Rule], _Rule]:
    def enter(rule: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(ops, rule))
        POINTWISE.update(ops if pointwise else ())
        return rule

    return enter


@derivative(Op.INPUT, Op.WEIGHT, Op.STATE, Op.CONST, Op.IOTA, Op.AND, Op.LESS_THAN, Op.BITCAST)
def _nothing(*_: Any) -> Grads:
    return ()


# Element by element


@derivative(Op.LOG2, pointwise=True)
def _log2(grad: Tensor, out: Tensor, x: Tensor) -> Grads:
    return (grad / x * (1 / LN2),)


@derivative(Op.EXP2, pointwise=True)
def _exp2(grad: Tensor, out: Tensor, x: Tensor) -> Grads:
    return (grad * out * LN2,)


@derivative(Op.SIN, pointwise=True)
def _sin(grad: Tensor, out: Tensor, x: Tensor, is_cosine: int) -> Grads:
    return (-grad * x.sin() if is_cosine else grad * x.cos(),)


@derivative(Op.SQRT, pointwise=True)
def _sqrt(grad: Tensor, out: Tensor, x: Tensor) -> Grads:
    return (grad / out * 0.5,)


@derivative(Op.RECIP, pointwise=True)
def _recip(grad: Tensor, out: Tensor, x: Tensor) -> Grads:
    # A divisor that has overflowed has an infinite slope of its own, as in a saturated sigmoid.
    return (Only(-grad * out * out, x.isinf(), False),)


@derivative(Op.DIV, pointwise=True)
def _div(grad: Tensor, out: Tensor, a: Tensor, b: Tensor) -> Grads:
    return grad / b, Only(-(grad / b) * out, b.isinf(), False)


@derivative(Op.ADD, pointwise=True)
def _add(grad: Tensor, out: Tensor, a: Tensor, b: Tensor) -> Grads:
    return grad, grad


@derivative(Op.MUL, pointwise=True)
def _mul(grad: Tensor, out: Tensor, a: Tensor, b: Tensor) -> Grads:
    return grad * b, grad * a


@derivative(Op.MOD, pointwise=True)
def _mod(grad: Tensor, out: Tensor, a: Tensor, b: Tensor) -> Grads:
    return grad, grad * ((out - a) / b).round()


@derivative(Op.SELECT, pointwise=True)
def _select(grad: Tensor, out: Tensor, test: Tensor, a: Tensor, b: Tensor) -> Grads:
    return None, Only(grad, test), Only(grad, test, False)


@derivative(Op.CAST, pointwise=True)
def _cast(grad: Tensor, out: Tensor, x: Tensor, rounding: str | None) -> Grads:
    return () if rounding else (grad.to(x.dtype),)


# Along dims


def _spread(reduced: Tensor, x: Tensor, dims: Sequence[int]) -> Tensor:
    shape = [1 if n in dims else size for n, size in enumerate(x.shape)]
    return reduced.reshape(shape).expand_as(x)


@derivative(Op.SUM_REDUCE)
def _sum(grad: Tensor, out: Tensor, x: Tensor, *dims: int) -> Grads:
    return (_spread(grad, x, dims),)


@derivative(Op.MAX_REDUCE)
def _max(grad: Tensor, out: Tensor, x: Tensor, *dims: int) -> Grads:
    lower = x < _spread(out, x, dims)
    ties = (~lower).sum(dims, dtype=f32)
    return (Only(_spread((grad / ties).type_as(x), x, dims), lower, False),)


@derivative(Op.SCAN)
def _scan(grad: Tensor, out: Tensor, x: Tensor, dim: int, combiner: str) -> Grads:
    if combiner == "sum":
        return (grad.flip(dim).cumsum(dim).flip(dim),)
    return (zeros_like(x).scatter_add(dim, x.cummax(dim).indices, grad),)


# At indices


def zeros_like(x: Tensor) -> Tensor:
    return zeros(x.shape, dtype=x.dtype)


@derivative(Op.GATHER)
def _gather(grad: Tensor, out: Tensor, x: Tensor, *at: Tensor) -> Grads:
    return (zeros_like(x).scatter_nd(at, grad, accumulate=True),)


@derivative(Op.SCATTER)
def _scatter(grad: Tensor, out: Tensor, base: Tensor, values: Tensor, *rest: Any) -> Grads:
    *at, combiner = rest
    if combiner == "sum":
        return grad, grad.gather_nd(at)
    if combiner == "max":
        kept, won = ~(base < out), ~(values < out.gather_nd(at))
        share = grad / kept.int().scatter_nd(at, won, accumulate=True)
        return Only(share, kept), Only(share.gather_nd(at), won)
    turns = arange(values.numel()).reshape(values.shape)
    last = zeros(base.shape, dtype=turns.dtype).scatter_nd(at, turns).gather_nd(at)
    return grad.scatter_nd(at, 0), Only(grad.gather_nd(at), last == turns)


# Among rivals


@derivative(Op.EITHER)
def _either(grad: Tensor, out: Tensor, *rest: Any) -> Grads:
    name, *labels = rest[len(rest) // 2 :]
    return [only_for(grad, name, labels, label) for label in labels]


# Views


@derivative(Op.RESHAPE)
def _reshape(grad: Tensor, out: Tensor, x: Tensor) -> Grads:
    return (grad.view_as(x),)


@derivative(Op.PERMUTE)
def _permute(grad: Tensor, out: Tensor, x: Tensor, *order: int) -> Grads:
    return (grad.permute([order.index(dim) for dim in range(x.ndim)]),)


@derivative(Op.EXPAND)
def _expand(grad: Tensor, out: Tensor, x: Tensor) -> Grads:
    return (grad.sum([n for n in range(x.ndim) if x.shape[n] != out.shape[n]], keepdim=True),)


@derivative(Op.SLICE)
def _slice(grad: Tensor, out: Tensor, x: Tensor, dim: int, start: Any, step: int) -> Grads:
    if step < 0:  # only `flip` goes backwards
        return (grad.flip(dim),)
    rest = x.shape[dim] - start
    if step > 1:  # as windows of one element
        grad = grad.unsqueeze(-1).overlap_add(dim, rest, step)
    return (grad.pad([0, 0] * (x.ndim - dim - 1) + [start, rest - grad.shape[dim]]),)


@derivative(Op.PAD)
def _pad(grad: Tensor, out: Tensor, x: Tensor, dim: int, before: Any, value: float) -> Grads:
    return (grad.narrow(dim, before, x.shape[dim]),)


@derivative(Op.WINDOW)
def _window(grad: Tensor, out: Tensor, x: Tensor, dim: int, step: int) -> Grads:
    return (grad.overlap_add(dim, x.shape[dim], step),)
