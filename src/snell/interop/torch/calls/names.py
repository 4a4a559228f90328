"""Finds what a call of PyTorch's is in snell. It comes here by way of `__torch_function__`."""

import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

import torch

from snell.errors import SnellError
from snell.tensor import tensor as basics
from snell.tensor.base import ORIGIN, Base, is_snells, is_symbol
from snell.tensor.capture.watching_torch import name_of, targets
from snell.tensor.complex_numbers import as_tensor
from snell.tensor.namespace import factories, joins, methods
from snell.tensor.ops.arithmetic import RECORDING
from snell.tensor.surface import aliases
from snell.tensor.tensor import Tensor

# A function whose name no method has may take other arguments than snell's, as `embedding` does.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{x: y for x, y in vars(methods).items() if x[0] != "_" and hasattr(torch.Tensor, x)},
    **{x: getattr(joins, x) for x in joins.__all__},
    **{x: getattr(basics, x) for x in ("cat", "einsum", "full", "stack", "where")},
    **{x: getattr(factories, x) for x in ("full_like", "ones_like", "zeros_like", "empty_like")},
    **{x: getattr(factories, x) for x in ("as_tensor", "asarray", "tensor")},
    "tensordot": methods.tensordot,
}
_TAKE_A_FORM = {"to", "type_as", "view_as", "reshape_as", "expand_as"}


def call(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if not RECORDING.get() and any(
        isinstance(x, torch.Tensor) for x in targets(func, args, kwargs)
    ):
        return NotImplemented  # so `w += x` is `w = w + x`, and PyTorch refuses other writes
    frame = _users_frame()
    line = f"at {frame.f_code.co_filename}:{frame.f_lineno}, in {frame.f_code.co_name}"
    token = ORIGIN.set(ORIGIN.get() or line)
    try:
        return _call(func, args, kwargs, frame)
    finally:
        ORIGIN.reset(token)


def _call(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], frame: FrameType) -> Any:
    if func.__name__ == "__get__":
        return getattr(args[0], name_of(func))
    own = _own(func, args)
    if own is None:
        return _traced(func, args, kwargs, frame)
    try:
        return own(*args, **kwargs)
    except (
        TypeError,
        IndexError,
        SnellError,
    ) as refusal:  # PyTorch's may take more than snell's does
        try:
            return _traced(func, args, kwargs, frame)
        except Exception:
            if isinstance(refusal, SnellError):
                raise refusal from None
            raise


def _traced(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], frame: FrameType) -> Any:
    with torch._C.DisableTorchFunction():  # what follows is none of the function's own doing
        from snell.interop.torch.calls import traced  # which takes seconds

        return traced.call(func, args, kwargs, frame)


def _own(func: Any, args: Sequence[Any]) -> Callable[..., Any] | None:
    name = func.__name__
    if getattr(torch, name, None) is func:
        return _FUNCTIONS.get(name)
    if not getattr(func, "__qualname__", "").startswith(("Tensor.", "TensorBase.")):
        return None
    if name in _TAKE_A_FORM and isinstance(args[0], torch.Tensor):
        return lambda x, *rest, **options: func(x, *map(_form, rest), **options)
    is_augmented = name.startswith("__i") and hasattr(Tensor, f"__{name[3:]}")
    if is_augmented or not hasattr(Tensor, name):
        return None

    def method(x: Any, *rest: Any, **options: Any) -> Any:
        return getattr(x if is_symbol(x) else aliases.given(as_tensor(x)), name)(*rest, **options)

    return method


def _form(x: Any) -> Any:
    """A tensor of PyTorch's, for a method that reads only its argument's shape and dtype."""
    if not isinstance(x, Base):
        return x
    return torch.zeros((), dtype=getattr(torch, x.dtype.numpy.name)).expand(x.shape)


def _users_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and (is_snells(frame) or _is_pytorchs(frame)):
        frame = frame.f_back
    return frame


def _is_pytorchs(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(torch.__path__[0])
