"""What happens to every call that comes to a tensor's method from outside.

The method gets copies of the tensors, which no later write changes, and its result is a new tensor
or a view, just as in PyTorch. Keywords that nearly every function of PyTorch takes are seen to
here, such as `axis`, `device` and `out`.
"""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from types import FrameType, FunctionType, NoneType
from typing import Any, TypeVar, cast

import numpy as np

from snell.errors import DTypeError
from snell.ir.dtypes import DType
from snell.ir.symbolic import Expr, Shape
from snell.tensor.base import Base, as_dtype, fail, is_snells, is_symbol, is_torch_dtype
from snell.tensor.complex.parts import ComplexType
from snell.tensor.floats import LiveFloat
from snell.tensor.ops.arithmetic import RECORDING, can_cast
from snell.tensor.ops.views import Views
from snell.tensor.surface import aliases

_F = TypeVar("_F", bound=Callable[..., Any])
_PACKAGE = os.path.dirname(os.path.dirname(__file__))  # noqa: PTH120
_OUTSIDE = tuple(
    os.path.join(_PACKAGE, *name.split("/"))  # noqa: PTH118
    for name in ("namespace/", "surface/questions.py", "surface/selections.py", "surface/writes.py")
)
_PLAIN = frozenset({bool, int, float, str, NoneType, DType, Expr, slice})
_SYNONYMS = {"axis": "dim", "keepdims": "keepdim"}
# Where a result lives is the compiler's business, and any float can be differentiated.
_IGNORED = "device", "layout", "memory_format", "non_blocking", "pin_memory", "requires_grad"


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# In PyTorch, the results of these always share their first argument's memory,
VIEWS = names("""
    view view_as t T mT mH adjoint transpose permute movedim moveaxis swapaxes swapdims squeeze
    unsqueeze unflatten expand expand_as broadcast_to narrow select split split_with_sizes chunk
    unbind tensor_split hsplit vsplit dsplit diagonal unfold
""")
# those of these do if its strides allow,
_RESHAPES = names("reshape reshape_as flatten ravel contiguous")
# these share it in a way that views of a graph can't follow,
_OPAQUE_VIEWS = names("detach data as_strided")
# and these are the argument itself if they have nothing to do.
_CONVERSIONS = names("""
    to type type_as float double half bfloat16 long int short char byte bool cpu cuda positive
    __pos__ real conj
""")
# No gradient of these is made from a formula that holds their arguments.
_ARITHMETIC = names("__add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __rtruediv__")
# These read no element.
_FORMS = names("""
    shape dtype ndim dim size numel nelement ndimension element_size itemsize is_floating_point
    is_complex graph serial definition __init__ __repr__ __hash__ __len__
""")


@functools.cache
def is_inside(filename: str) -> bool:
    """Whether that file's code is written for tensors that never change."""
    return filename.startswith(_PACKAGE + os.sep) and not filename.startswith(_OUTSIDE)


def frozen(value: Any) -> Any:
    """An argument as it is now."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if issubclass(kind, Base):
        if value._alias is not None:
            value._alias.check()
        return value._copy()
    if kind is list or kind is tuple:
        return kind(map(frozen, value))
    if is_torch_dtype(value):
        return ComplexType(as_dtype(value.to_real())) if value.is_complex else as_dtype(value)
    recording = RECORDING.get()
    if kind is LiveFloat:
        return value if recording and value.owner is recording.floats else float(value)
    symbol = recording.symbol(value) if recording else value
    return value if symbol is value else frozen(symbol)


def exposed(function: _F, name: str | None = None) -> _F:
    name = name or function.__name__

    @functools.wraps(function)
    def entrance(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        if is_inside(caller.f_code.co_filename):
            return function(*args, **kwargs)
        return _call(function, name, caller, args, kwargs)

    entrance.__name__ = name
    return cast(_F, entrance)


def expose(kind: type) -> None:
    """Puts the boundary before each public method and operator of a class."""
    members = {name: x for base in reversed(kind.__mro__) for name, x in vars(base).items()}
    for name, member in members.items():
        if isinstance(member, functools.partialmethod):
            member = _as_function(member)
        function = member.fget if isinstance(member, property) else member
        is_private = name.startswith("_") and not name.endswith("__")
        if is_private or name in _FORMS or not isinstance(function, FunctionType):
            continue
        if is_inside(function.__code__.co_filename):
            entrance = exposed(function, name)
            setattr(kind, name, entrance if member is function else property(entrance))


def _as_function(method: functools.partialmethod[Any]) -> Callable[..., Any]:
    def function(self: Any, *args: Any, **kwargs: Any) -> Any:
        return method.__get__(self, type(self))(*args, **kwargs)

    return function


def _call(
    function: Callable[..., Any],
    name: str,
    caller: FrameType,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    if name.endswith("__") and len(args) > 1 and _has_own_operators(args[1]):
        return NotImplemented
    options = {_SYNONYMS.get(key, key): x for key, x in kwargs.items() if key not in _IGNORED}
    target = args[0] if options.pop("inplace", False) else options.pop("out", None)
    freeze = _unread if name in VIEWS or name in _RESHAPES else frozen
    given, named = list(map(freeze, args)), {key: freeze(x) for key, x in options.items()}
    if recording := RECORDING.get():
        given, named = _with_floats(recording.floats, name, caller, given, named)
    try:
        result = function(*given, **named)
    except TypeError:
        if is_snells(caller) or _takes(function, given, named):
            raise
        if (method := torch_method(args[0] if args else None, name)) is None:
            raise
        return method(*args[1:], **kwargs)
    if name in _CONVERSIONS and result is given[0]:
        return args[0]
    result = _each(functools.partial(handed_out, name, args[0] if args else None), result)
    return result if target is None else assign(target, result)


def _with_floats(
    floats: Any, name: str, caller: FrameType, args: list[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    def held(x: Any) -> Any:
        return floats.held(x, caller) if issubclass(type(x), float | np.floating) else x

    if floats.is_holding and name != "tensor":  # whose dtype is that of a NumPy scalar
        args, kwargs = list(map(held, args)), {key: held(x) for key, x in kwargs.items()}
    if name not in _ARITHMETIC and LiveFloat in map(type, (*args, *kwargs.values())):
        floats.has_formulas = True
    return args, kwargs


def _has_own_operators(operand: object) -> bool:
    return issubclass(type(operand), Base) and not issubclass(type(operand), Views)


def _unread(value: Any) -> Any:
    """For a method that takes only the shapes of tensors."""
    return value._copy() if issubclass(type(value), Base) else frozen(value)


def _takes(function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def torch_method(tensor: Any, name: str) -> Callable[..., Any] | None:
    """PyTorch's own method, bound to a tensor of snell's, if the user has imported PyTorch."""
    method = getattr(getattr(sys.modules.get("torch"), "Tensor", None), name, None)
    if not callable(method) or not is_symbol(tensor):
        return None
    return lambda *args, **kwargs: Base.__torch_function__(method, (), (tensor, *args), kwargs)


def _each(function: Callable[[Any], Any], result: Any) -> Any:
    if issubclass(type(result), Views):
        return function(result)
    if not isinstance(result, tuple | list):
        return result
    items = [_each(function, x) for x in result]
    return getattr(type(result), "_make", type(result))(items)


def handed_out(name: str, base: Any, result: Any) -> Any:
    """A result of the method of this name, which shares what memory it does in PyTorch."""
    if name in VIEWS:
        shown = aliases.view(base, result, name)
    elif name in _RESHAPES:
        shown = aliases.view(base, result, name, _is_never_copied(name, base._shape, result._shape))
    else:
        shown = aliases.view(base, result, name, False) if name in _OPAQUE_VIEWS else result._copy()
    recording = RECORDING.get()
    if recording and recording.stops_gradients():
        shown._node = result.detach()._node
    return shown


def new_tensor(result: Any) -> Any:
    """A result that shares no memory."""
    return handed_out("", None, result)


def _is_never_copied(name: str, before: Shape, after: Shape) -> bool:
    """Whatever the strides are. That holds for a reshape that only splits dims."""
    if name in ("contiguous", "ravel"):
        return False
    wanted, parts = [x for x in before if x != 1], [x for x in after if x != 1]
    while wanted and parts:
        size, part = wanted.pop(), parts.pop()
        while part != size and parts:
            part *= parts.pop()
        if part != size:
            return False
    return True


def assign(target: Any, value: Any) -> Any:
    """Writes the result of an operation in place, by PyTorch's rules, and gives the target."""
    if isinstance(target, tuple | list):
        return getattr(type(value), "_make", tuple)(map(assign, target, value))
    if not isinstance(target, Base):
        fail(f"a result can be written to a tensor, and not to {type(target).__name__}", DTypeError)
    if value._shape != target._shape:
        fail(f"a result of shape {value.shape} can't be written to shape {target.shape}")
    if not can_cast(value.dtype, target.dtype):
        fail(
            f"a result of {value.dtype} can't be written to a tensor of {target.dtype}", DTypeError
        )
    overwrite(target, value.to(target.dtype))
    return target


def overwrite(target: Any, value: Any) -> None:
    recording = RECORDING.get()
    aliases.write(target, value, not (recording and recording.stops_gradients()))
