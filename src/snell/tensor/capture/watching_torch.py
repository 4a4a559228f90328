"""Sees what PyTorch does with captured tensors while a function is traced."""

# mypy: allow-untyped-calls

import contextlib
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from snell.tensor.base import Base
from snell.tensor.capture.reach import Reach
from snell.tensor.capture.watching import Watcher, unwrapped, view_for

_FORM = {"shape", "ndim", "dtype", "size", "dim", "numel", "__len__", "is_floating_point"}
_FORM |= {"__hash__", "device", "is_cpu"}
_BEYOND_CONTENTS = {"grad", "requires_grad", "grad_fn"}  # which no guard looks at
_OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
_UPDATES = {"__setitem__", "__set__", *(f"__i{name}__" for name in _OPERATORS)}


class TorchWatcher(Watcher, Protocol):
    """The parts of a `Recording` that PyTorch's functions are reported to."""

    reach: Reach
    freezes: bool
    is_busy: bool
    is_volatile: bool
    has_derived: bool

    def has_captured(self, value: object) -> bool: ...
    def refuse_update(self, array: Any) -> None: ...


@contextlib.contextmanager
def watched(recording: TorchWatcher, captured: Sequence[Any]) -> Iterator[None]:
    """Tensors are read for real, unless they are PyTorch's own stand-ins, as under its `export`."""
    tensors = [x for x in captured if isinstance(x, torch.Tensor)]
    are_real = all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in tensors)
    with _disable_current_modes() if are_real else contextlib.nullcontext():
        with _disable_current_modes():
            random_state = torch.get_rng_state()
        with _Mode(recording):
            yield
        with _disable_current_modes():
            recording.is_volatile |= not torch.equal(random_state, torch.get_rng_state())


class _Mode(TorchFunctionMode):
    def __init__(self, recording: TorchWatcher) -> None:
        super().__init__()
        self._recording, self._has_gradients = recording, torch.is_grad_enabled()
        self._made: dict[int, object] = {}  # kept, so that no other tensor gets the same id

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        recording, args, kwargs = self._recording, unwrapped(args), kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if recording.is_busy or (name in _FORM and recording.has_captured(args[0])):
            return func(*args, **kwargs)
        updates = name in _UPDATES or (name.endswith("_") and not name.endswith("__"))
        for target in tree_leaves(
            args[0] if updates or kwargs.get("inplace") else kwargs.get("out")
        ):
            recording.refuse_update(target)
        result = func(*args, **kwargs)
        given = tree_leaves((args, kwargs))
        if any(isinstance(x, Base) for x in given):
            return result  # NotImplemented, so that the symbol's own operator runs
        if args and result is args[0] and recording.has_captured(result):
            return result  # as `w.float()` and `w.contiguous()` may be
        if not kwargs and self._note_views(name, args, result):
            return result
        recording.has_derived |= not recording.freezes
        recording.is_volatile |= name in _BEYOND_CONTENTS and not recording.freezes
        for x in given:
            if isinstance(x, torch.Generator) and id(x) in recording.reach.instances:
                recording.is_volatile = True
            if isinstance(x, torch.Tensor) and id(x) not in self._made:
                recording.read(x)
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and not recording.has_captured(x):
                self._made[id(x)] = x
        return result

    def _note_views(self, name: str, args: Sequence[Any], result: Any) -> bool:
        """Whether the result is views of a captured tensor, which snell can take itself."""
        is_rows = name == "unbind" and args[1:] in ((), (0,))  # as a loop over a tensor takes
        if is_rows and result and self._is_view(args, result[0]):
            for n, row in enumerate(result):
                self._recording.viewed(args[0], row, operator.itemgetter(n))
            return True
        view = view_for(name, args[1:], result) if self._is_view(args, result) else None
        if view:
            self._recording.viewed(args[0], result, view)
        return view is not None

    def _is_view(self, args: Sequence[Any], result: Any) -> bool:
        if not args or not self._recording.has_captured(args[0]):
            return False
        return (
            isinstance(result, torch.Tensor)
            and result.dtype == args[0].dtype
            and result.untyped_storage() is args[0].untyped_storage()
            and torch.is_grad_enabled() == self._has_gradients
        )
