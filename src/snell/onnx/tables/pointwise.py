"""Operators that take each element alone."""

import math
import operator as python
from collections.abc import Callable
from functools import reduce
from typing import Any

from snell.ir import dtypes
from snell.ir.symbolic import Expr
from snell.onnx import elements
from snell.onnx.sizes.questions import aligned, known, scalar
from snell.onnx.tables.registry import operator, table
from snell.tensor.tensor import Tensor, where

SAME = """
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor IsNaN Log Log1p Mish Neg
    Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh HardSwish
"""


def _unary(method: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: method(x)


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: function(*aligned(a, b))


def _chained(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *xs: reduce(function, aligned(*xs))


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a.div(b, rounding_mode=None if a.dtype.is_float else "trunc")


BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "Add": python.add,
    "Sub": python.sub,
    "Mul": python.mul,
    "Div": _divide,
    "And BitwiseAnd": python.and_,
    "Or BitwiseOr": python.or_,
    "Xor BitwiseXor": python.xor,
    "PRelu": lambda x, slope: where(x < 0, x * slope, x),
}
COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Equal": python.eq,
    "Less": python.lt,
    "LessOrEqual": python.le,
    "Greater": python.gt,
    "GreaterOrEqual": python.ge,
}
ACTIVATIONS: dict[str, Any] = {
    **{name: _unary(getattr(Tensor, name.lower())) for name in SAME.split()},
    "Elu": lambda x, alpha=1.0: x.elu(alpha),
    "Celu": lambda x, alpha=1.0: x.celu(alpha),
    "Selu": lambda x, alpha=1.6732631921768188, gamma=1.0507010221481323: x.elu(alpha, gamma),
    "LeakyRelu": lambda x, alpha=0.01: x.leaky_relu(alpha),
    "ThresholdedRelu": lambda x, alpha=1.0: x.where(x > alpha, 0),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (x * alpha + beta).clamp(0, 1),
    "Swish": lambda x, alpha=1.0: x.silu() if alpha == 1 else x * (x * alpha).sigmoid(),
    "Gelu": lambda x, approximate="none": x.gelu(approximate),
}
table(ACTIVATIONS, is_wide=True)
table({names: _binary(function) for names, function in BINARY.items()}, is_wide=True)
table({name: _binary(function) for name, function in COMPARISONS.items()})
table(
    {
        "Not BitwiseNot": lambda x: ~x,
        "Erf": lambda x: x.erf().to(x.dtype),
        "Max": _chained(Tensor.maximum),
        "Min": _chained(Tensor.minimum),
        "Sum": _chained(python.add),
        "Mean": lambda *xs: reduce(python.add, aligned(*xs)) / len(xs),
        "Where": lambda test, yes, no: where(*aligned(test, yes, no)),
        "BitCast": lambda x, to: (
            x.view(elements.dtype(to)) if x.dtype.bits > 1 else x.to(elements.dtype(to))
        ),
    }
)


@operator("Clip")
def clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:  # noqa: A002
    low, high = (scalar(bound) if isinstance(bound, Tensor) else bound for bound in (min, max))
    return x.clamp(low, high)


@operator("Pow", is_wide=True)
def _power(x: Tensor, exponent: Tensor) -> Tensor:
    x, exponent = aligned(x, exponent)
    found = known(exponent) if exponent.numel() == 1 and exponent.ndim <= x.ndim else None
    power: Any = found[0] if found and isinstance(found[0], int | float) else exponent
    if x.dtype.is_float:
        return x.pow(power).to(x.dtype)
    if exponent.dtype.is_integer:
        return x ** exponent.to(x.dtype)
    return x.double().pow(power).to(x.dtype)


@operator("Mod")
def _remainder(a: Tensor, b: Tensor, fmod: int = 0) -> Tensor:
    a, b = aligned(a, b)
    sizes = [known(x) or [None] for x in (a, b) if x.numel() == 1 and x.dtype.kind == "int"]
    match sizes:  # as primitives, the remainder of a size would ask for its sign
        case [[Expr() as size], [int() as divisor]] if not fmod and divisor > 0:
            return Tensor._tensor(size % divisor, a.dtype).expand((a + b)._shape)
    if fmod or not a.dtype.is_float:
        return a.fmod(b) if fmod else a % b
    return (a % b).copysign(b)


@operator("BitShift")
def _shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    x, count = aligned(x, count)
    return x << count if direction == "LEFT" else x >> count


@operator("IsInf")
def _is_infinite(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (x == -math.inf) & bool(detect_negative) | (x == math.inf) & bool(detect_positive)


@operator("Cast")
def _cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    return elements.typed(elements.converted(x, to, bool(saturate), round_mode), to)


@operator("CastLike")
def _cast_like(
    x: Tensor, _: Tensor, *, types: list[int], saturate: int = 1, round_mode: str = "up"
) -> Any:
    return _cast(x, to=types[1], saturate=saturate, round_mode=round_mode)


def widely(x: Tensor) -> Tensor:
    return x.to(dtypes.widened(x.dtype))
