"""What a real tensor does with a complex operand, and its side of the complex methods."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from snell.tensor.complex.parts import ComplexType, complex64, complex128, is_complex, parts_of
from snell.tensor.complex.tensor import ComplexTensor
from snell.tensor.ops.arithmetic import Operand
from snell.tensor.ops.elementary import Elementary


def _operator(name: str, reflection: str) -> Callable[..., Any]:
    """A real operator, which leaves a complex operand to do the work by its reflected one."""

    def method(self: "Mixing", other: Operand) -> Any:
        if not is_complex(other):
            return getattr(super(Mixing, self), name)(other)
        return getattr(self._complex_operand(other), reflection)(self)

    return method


class Mixing(Elementary):
    __slots__ = ()

    def _complex_operand(self, other: Operand) -> ComplexTensor:
        if isinstance(other, ComplexTensor):
            return other
        real, imag = parts_of(other)
        return ComplexTensor(self._tensor(real, self._float_type(real)), imag)

    if not TYPE_CHECKING:  # they keep the types that they have with real operands
        __add__ = __radd__ = _operator("__add__", "__add__")
        __mul__ = __rmul__ = _operator("__mul__", "__mul__")
        __sub__ = _operator("__sub__", "__rsub__")
        __pow__ = _operator("__pow__", "__rpow__")
        __eq__ = _operator("__eq__", "__eq__")
        __truediv__ = _operator("__truediv__", "__rtruediv__")
        __rsub__ = _operator("__rsub__", "__sub__")
        __rpow__ = _operator("__rpow__", "__pow__")
        __rtruediv__ = _operator("__rtruediv__", "__truediv__")
        __hash__ = Elementary.__hash__

    def to(self, dtype: Any = None, *rest: Any, copy: bool = False) -> Self:
        if not isinstance(dtype, ComplexType):
            return super().to(dtype, *rest, copy=copy)
        made: Any = ComplexTensor(super().to(dtype.part), 0)
        return made  # type: ignore[no-any-return]

    def cfloat(self) -> Any:
        return self.to(complex64)

    def cdouble(self) -> Any:
        return self.to(complex128)

    def is_complex(self) -> bool:
        return False

    @property
    def real(self) -> Self:
        return self

    def conj(self) -> Self:
        return self

    @property
    def mH(self) -> Self:  # noqa: N802
        return self.mT

    def angle(self) -> Self:
        x = self.to(self._float_type())
        return x.where(x.isnan(), 0).masked_fill(x < 0, math.pi)
