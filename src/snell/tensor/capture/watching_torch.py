"""Sees what PyTorch does with captured tensors while a function is traced."""

# mypy: allow-untyped-calls

import contextlib
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from snell.errors import UnsupportedError
from snell.tensor.base import Base, fail, is_symbol
from snell.tensor.capture.adoption import Adoptions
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
    torch: Any
    written: set[int]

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
        with _Mode(recording) as recording.torch:
            try:
                yield
            finally:
                recording.written, recording.torch = recording.torch.written(), None
        with _disable_current_modes():
            recording.is_volatile |= not torch.equal(random_state, torch.get_rng_state())


def name_of(func: Any) -> str:
    return str(func.__self__.__name__ if func.__name__ == "__get__" else func.__name__)


def targets(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """What a call changes in place, by its name and its keywords."""
    name = name_of(func)
    updates = name in _UPDATES or (name.endswith("_") and not name.endswith("__"))
    first = args[0] if args else kwargs.get("tensor", kwargs.get("input"))
    return list(tree_leaves(first if updates or kwargs.get("inplace") else kwargs.get("out")))


class _Mode(TorchFunctionMode):
    def __init__(self, recording: TorchWatcher) -> None:
        super().__init__()
        self._recording, self._has_gradients = recording, torch.is_grad_enabled()
        self._made: dict[int, object] = {}  # kept, so that no other tensor gets the same id
        self._has_autocast = torch.is_autocast_enabled("cpu")
        self.adoptions = Adoptions(lambda func, *rest: Base.__torch_function__(func, (), *rest))

    def written(self) -> set[int]:
        """The id of each of PyTorch's tensors that traced values have been written to."""
        return {key for key, x in self._made.items() if self.adoptions.is_adopted(x)}

    def stops_gradients(self) -> bool:
        if torch.is_autocast_enabled("cpu") and not self._has_autocast:
            fail("snell has no autocast: cast the tensors with to()", UnsupportedError)
        if torch.is_grad_enabled() or not self._has_gradients:
            return False
        if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
            fail(
                "snell can't use the backward of a torch.autograd.Function: call the jitted"
                " function under torch.no_grad(), or write it as in x + (f(x) - x).detach()",
                UnsupportedError,
            )
        return True

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        recording, kwargs, name = self._recording, kwargs or {}, name_of(func)
        is_form = name in _FORM and (recording.has_captured(args[0]) or id(args[0]) in self._made)
        if recording.is_busy or is_form:
            return func(*unwrapped(args), **kwargs)
        for target in targets(func, args, kwargs):
            recording.refuse_update(target)
        if any(is_symbol(x) or self.adoptions.is_adopted(x) for x in tree_leaves((args, kwargs))):
            return self._with_symbols(func, args, kwargs)
        args, kwargs = unwrapped(args), {key: unwrapped(x) for key, x in kwargs.items()}
        result = func(*args, **kwargs)
        given = tree_leaves((args, kwargs))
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
        self.adoptions.note(func, args, kwargs, result)
        return result

    def _with_symbols(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        for target in targets(func, args, kwargs):
            if isinstance(target, torch.Tensor):
                self.adoptions.adopt(target)
        if self.adoptions.adopted:
            args, kwargs = tree_map(self.adoptions.symbol, (args, kwargs))
        with self:  # snell may read a captured tensor, such as a mask
            return Base.__torch_function__(func, (), args, kwargs)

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
