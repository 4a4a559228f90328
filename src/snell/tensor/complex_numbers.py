"""The functions that make complex tensors and take them apart, under PyTorch's names."""

from typing import Any

from snell.errors import DTypeError
from snell.tensor.base import fail
from snell.tensor.complex.parts import is_complex, parts_of
from snell.tensor.complex.tensor import ComplexTensor
from snell.tensor.ops.arithmetic import Operand
from snell.tensor.tensor import Tensor


def as_tensor(x: Operand) -> Any:
    """A real or a complex one, from a tensor, an array or a number."""
    if isinstance(x, ComplexTensor):
        return x
    return complex(*parts_of(x)) if is_complex(x) else Tensor._tensor(x)


def complex(real: Operand, imag: Operand) -> ComplexTensor:  # noqa: A001
    return ComplexTensor(Tensor._tensor(real), imag)


def polar(abs: Operand, angle: Operand) -> ComplexTensor:  # noqa: A002
    turn = Tensor._tensor(angle)
    return ComplexTensor(turn.cos() * abs, turn.sin() * abs)


def view_as_complex(input: Operand) -> ComplexTensor:  # noqa: A002
    """From a real tensor whose last dim holds the two parts."""
    return ComplexTensor._from_pairs(Tensor._tensor(input))


def view_as_real(input: Operand) -> Tensor:  # noqa: A002
    """With the two parts along a new last dim."""
    pairs: Tensor = _complex_only(input, "view_as_real")._pairs()
    return pairs


def as_pairs(x: Operand) -> Any:
    """What a graph can take or give in its place. Anything real stays as it is."""
    return view_as_real(x) if is_complex(x) else x


def real(input: Operand) -> Tensor:  # noqa: A002
    part: Tensor = as_tensor(input).real
    return part


def imag(input: Operand) -> Tensor:  # noqa: A002
    part: Tensor = _complex_only(input, "imag").imag
    return part


def conj(input: Operand) -> Any:  # noqa: A002
    return as_tensor(input).conj()


def angle(input: Operand) -> Any:  # noqa: A002
    return as_tensor(input).angle()


def _complex_only(x: Operand, name: str) -> ComplexTensor:
    if not isinstance(found := as_tensor(x), ComplexTensor):
        fail(f"{name} takes a complex tensor, not {found}", DTypeError)
    return found
