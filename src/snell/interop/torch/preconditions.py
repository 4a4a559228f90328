"""The values that eager's kernels refuse, as assertions that are traced ahead of the operator.

A rule takes the operator's arguments, and gives each condition with its message. An index needs no
rule where snell reads at it just as it is given, since every read is checked.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from snell.linalg.functions import NOT_DEFINITE, SINGULAR
from snell.tensor.ops.losses import NO_PROBABILITY

Conditions = Iterator[tuple[Any, str]]
_Rule = TypeVar("_Rule", bound=Callable[..., Conditions])
RULES: dict[str, Callable[..., Conditions]] = {}


def require(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Of the operator with this name, whether or not it works in place."""
    rule = RULES.get(name.removesuffix("_"))
    for holds, message in rule(*args, **kwargs) if rule else ():
        if isinstance(holds, Tensor):
            torch.ops.aten._assert_async.msg(holds.all(), message)
        elif not holds:
            torch.ops.aten._assert_async.msg(torch.full((), False), message)


def factorisation_succeeded(info: Tensor, name: str) -> None:
    """In place of `_linalg_check_errors`, which only PyTorch can run."""
    problem = NOT_DEFINITE if "cholesky" in name else SINGULAR.format(name.rpartition(".")[2])
    torch.ops.aten._assert_async.msg((info == 0).all(), problem)


def _before(names: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _is_fraction(x: Any) -> Any:
    return (x >= 0) & (x <= 1)


@_before("binary_cross_entropy")
def _binary_cross_entropy(x: Tensor, target: Tensor, *_: Any, **__: Any) -> Conditions:
    yield _is_fraction(x), NO_PROBABILITY.format("input")
    yield _is_fraction(target), NO_PROBABILITY.format("target")


@_before("multilabel_margin_loss_forward")
def _multilabel_margin_loss(x: Tensor, target: Tensor, *_: Any, **__: Any) -> Conditions:
    classes = x.shape[-1] if x.ndim else 1
    yield (target >= -1) & (target < classes), "multilabel_margin_loss: a target is out of range"


@_before("one_hot")
def _one_hot(input: Tensor, num_classes: int = -1) -> Conditions:  # noqa: A002
    yield input >= 0, "one_hot: Class values must be non-negative."
    if num_classes != -1:
        yield input < num_classes, "one_hot: Class values must be smaller than num_classes."


@_before("quantile nanquantile")
def _quantile(input: Tensor, q: Any, *_: Any, **__: Any) -> Conditions:  # noqa: A002
    yield _is_fraction(q), "quantile: q values must be in the range [0, 1]"


@_before("max_unpool2d max_unpool3d")
def _max_unpool(_: Tensor, indices: Tensor, size: Sequence[Any], *__: Any) -> Conditions:
    places = size[0] * size[1] * (size[2] if len(size) > 2 else 1)
    yield (indices >= 0) & (indices < places), "max_unpool: found an invalid max index"


@_before("repeat_interleave")
def _repeat_interleave(repeats: Tensor, *rest: Any, **_: Any) -> Conditions:
    if not rest:  # the other overloads come down to this one
        yield repeats >= 0, "repeat_interleave: repeats can not be negative"


@_before("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(_: Tensor, __: Tensor, offsets: Tensor, *___: Any, **____: Any) -> Conditions:
    yield offsets[:-1] <= offsets[1:], "embedding_bag: offsets must not decrease"


@_before("bernoulli")
def _bernoulli(x: Tensor, p: Any = None, **_: Any) -> Conditions:
    yield _is_fraction(x if p is None else p), "bernoulli: probabilities must be between 0 and 1"


@_before("uniform")
def _uniform(_: Tensor, low: float = 0, high: float = 1, **__: Any) -> Conditions:
    yield low <= high, "uniform: the range ends before it starts"


@_before("masked_fill")
def _masked_fill(x: Tensor, _: Tensor, value: Any, **__: Any) -> Conditions:
    if x.is_floating_point() and isinstance(value, int | float):
        overflows = torch.finfo(x.dtype).max < abs(value) < math.inf
        yield not overflows, f"masked_fill: {value} can't be a {x.dtype} without overflow"


@_before("normal")
def _normal(mean: Any, std: Any = 1, *_: Any, **__: Any) -> Conditions:
    if isinstance(std, Tensor):
        yield std >= 0, "normal expects all elements of std >= 0.0"
