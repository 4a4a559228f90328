"""Subscripts as users see them, and the methods and operators that change a tensor in place."""

import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, Self

from snell.ir import dtypes
from snell.tensor.base import fail, is_snells
from snell.tensor.extras.assignments import Assignments
from snell.tensor.ops.arithmetic import RECORDING, Operand, can_cast
from snell.tensor.ops.indexing import is_mask
from snell.tensor.surface import aliases
from snell.tensor.surface.boundary import (
    assign,
    frozen,
    handed_out,
    is_inside,
    new_tensor,
    overwrite,
)
from snell.tensor.surface.selections import Selection, refuse

Method = Callable[..., Any]


def _augmented(operation: Callable[[Any, Any], Any]) -> Method:
    """`x += y` is in place where it would be for the arrays that the caller of `jit` has.

    Elsewhere it is `x = x + y`: in a `Graph`, for JAX, and for NumPy's scalars.
    """

    def method(self: "Writes", other: Operand) -> Any:
        if is_snells(sys._getframe(1)):
            return NotImplemented
        result, memory, recording = operation(self, other), aliases.of(self).memory, RECORDING.get()
        if memory.is_given:
            if recording:
                recording.updated(memory.first)
            return result
        library = recording.library() if recording else None
        is_real = type(result) is type(self)
        fits = is_real and result._shape == self._shape and can_cast(result.dtype, self.dtype)
        if library == "jax" or not fits:  # PyTorch has no result for the latter
            return result
        is_writable = not memory.is_outside and not memory.lock
        if is_writable and (library == "torch" or (library and self.ndim)):
            return assign(self, result)
        aliases.rebind(self, result)
        return result

    return method


def _in_place(name: str) -> Method:
    def method(self: "Writes", *args: Any, **kwargs: Any) -> Any:
        return assign(self, getattr(self, name)(*args, **kwargs))

    method.__name__, method.__doc__ = f"{name}_", f"`{name}`, in place."
    return method


def _each(text: str) -> Iterator[Method]:
    return map(_in_place, text.split())


class Writes(Assignments):
    __slots__ = ()

    def __getitem__(self, subscript: Any) -> Self:
        if is_inside(sys._getframe(1).f_code.co_filename):
            return super().__getitem__(subscript)
        part, indices = self._copy()._subscripted(frozen(subscript))
        if not indices:
            return handed_out("select", self, part)  # type: ignore[no-any-return]
        indices = part._with_known_masks(indices)
        if all(not index.ndim for index in indices.values()):  # which PyTorch takes as numbers
            return handed_out("select", self, part._picked(indices))  # type: ignore[no-any-return]
        frozen(self)
        if not any(map(is_mask, indices.values())):
            return new_tensor(part._picked(indices))  # type: ignore[no-any-return]
        part, indices = part._without_numbers(indices)
        if len(indices) > 1:
            refuse()
        ((dim, mask),) = indices.items()
        values = part._masked_dims_merged(dim, mask)
        return Selection(values, mask.flatten(), values.ndim - dim)  # type: ignore[return-value]

    def __setitem__(self, subscript: Any, value: Operand) -> None:
        part, indices = self._copy()._subscripted(frozen(subscript))
        target = aliases.view(self, part, "select")
        if isinstance(value, Selection):
            overwrite(target, part._with_selection(indices, value.under))
        elif aliases.is_written_back(target, value) and not indices:
            return
        else:
            overwrite(target, part._assigned(indices, frozen(value)))

    def __iter__(self) -> Iterator[Self]:
        is_plain = is_inside(sys._getframe(1).f_code.co_filename)
        return super().__iter__() if is_plain else (self[n] for n in range(len(self)))

    __iadd__, __isub__, __imul__ = map(_augmented, (operator.add, operator.sub, operator.mul))
    __itruediv__, __ifloordiv__ = map(_augmented, (operator.truediv, operator.floordiv))
    __imod__, __ipow__ = map(_augmented, (operator.mod, operator.pow))
    __iand__, __ior__, __ixor__ = map(_augmented, (operator.and_, operator.or_, operator.xor))
    __ilshift__, __irshift__ = map(_augmented, (operator.lshift, operator.rshift))

    def _lock(self, what: str) -> Self:
        """From now on, a write to its memory is refused."""
        aliases.of(self).memory.lock = what
        return self

    def copy_(self, src: Operand, non_blocking: bool = False) -> Self:
        overwrite(self, self._tensor(frozen(src), self.dtype).expand(self._shape))
        return self

    def fill_(self, value: Operand) -> Self:
        if getattr(value, "ndim", 0):
            fail(f"fill_ takes one value, and not shape {tuple(value.shape)}: use copy_")
        return self.copy_(value)

    def zero_(self) -> Self:
        return self.copy_(0)

    def fill_diagonal_(self, fill_value: Operand) -> Self:
        if self.ndim < 2 or (self.ndim > 2 and len(set(self._shape)) > 1):
            fail(f"shape {self.shape} is neither a matrix nor a cube, so it has no diagonal")
        first, *others = (self._positions(self._shape, dim) for dim in range(self.ndim))
        is_on = self._const(True, dtypes.boolean)
        for other in others:
            is_on = is_on & first.eq(other)
        return self.copy_(self.masked_fill(is_on, fill_value))

    add_, sub_, mul_, div_, pow_, neg_, abs_ = _each("add sub mul div pow neg abs")
    subtract_, multiply_, divide_, true_divide_ = _each("subtract multiply divide true_divide")
    floor_divide_, remainder_, fmod_, lerp_ = _each("floor_divide remainder fmod lerp")
    addcmul_, addcdiv_, addmm_, addmv_, addr_ = _each("addcmul addcdiv addmm addmv addr")
    addbmm_, baddbmm_, cumsum_, cumprod_ = _each("addbmm baddbmm cumsum cumprod")
    clamp_, clamp_min_, clamp_max_, clip_ = _each("clamp clamp_min clamp_max clip")
    round_, floor_, ceil_, trunc_, frac_, sign_ = _each("round floor ceil trunc frac sign")
    exp_, exp2_, expm1_, log_, log2_, log10_, log1p_ = _each("exp exp2 expm1 log log2 log10 log1p")
    square_, sqrt_, rsqrt_, reciprocal_, hypot_ = _each("square sqrt rsqrt reciprocal hypot")
    sin_, cos_, tan_, asin_, acos_, atan_, atan2_ = _each("sin cos tan asin acos atan atan2")
    sinh_, cosh_, tanh_, asinh_, acosh_, atanh_ = _each("sinh cosh tanh asinh acosh atanh")
    erf_, erfc_, erfinv_, lgamma_, digamma_, i0_ = _each("erf erfc erfinv lgamma digamma i0")
    relu_, sigmoid_, logit_, xlogy_, sinc_, ldexp_ = _each("relu sigmoid logit xlogy sinc ldexp")
    copysign_, nextafter_, heaviside_, nan_to_num_ = _each(
        "copysign nextafter heaviside nan_to_num"
    )
    eq_, ne_, lt_, le_, gt_, ge_, tril_, triu_ = _each("eq ne lt le gt ge tril triu")
    logical_and_, logical_or_, logical_xor_ = _each("logical_and logical_or logical_xor")
    bitwise_and_, bitwise_or_, bitwise_xor_ = _each("bitwise_and bitwise_or bitwise_xor")
    logical_not_, bitwise_not_, index_put_ = _each("logical_not bitwise_not index_put")
    masked_fill_, masked_scatter_, index_fill_ = _each("masked_fill masked_scatter index_fill")
    index_add_, index_copy_, index_reduce_ = _each("index_add index_copy index_reduce")
    scatter_, scatter_add_, scatter_reduce_ = _each("scatter scatter_add scatter_reduce")
