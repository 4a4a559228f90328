"""`Tensor` itself, its contractions, and the functions that make or join tensors."""

from __future__ import annotations

import math
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from snell.errors import ArgumentError, DTypeError
from snell.ir import dtypes
from snell.ir.dtypes import DType
from snell.ir.symbolic import Expr, ceil_div, maximum
from snell.tensor.base import as_shape, as_size, fail
from snell.tensor.complex.mixing import Mixing
from snell.tensor.complex.parts import is_complex
from snell.tensor.complex.tensor import ComplexTensor, linear, multilinear
from snell.tensor.extras.arranging import Arranging
from snell.tensor.extras.products import Products
from snell.tensor.ops.arithmetic import Operand
from snell.tensor.ops.losses import Losses
from snell.tensor.ops.norms import Norms
from snell.tensor.ops.resampling import Resampling
from snell.tensor.ops.scans import Scans
from snell.tensor.ops.scatters import Scatters
from snell.tensor.ops.sorting import Sorting
from snell.tensor.ops.views import broadcast_shapes
from snell.tensor.special.normal import Special
from snell.tensor.surface.boundary import expose, exposed
from snell.tensor.surface.questions import Questions, lacking
from snell.tensor.surface.writes import Writes


class Tensor(
    Questions,
    Writes,
    Products,
    Arranging,
    Mixing,
    Resampling,
    Scans,
    Scatters,
    Sorting,
    Norms,
    Losses,
    Special,
):
    """A value in a graph, with PyTorch's methods. Nothing is computed until a program runs."""

    __slots__ = ()

    def __matmul__(self, other: Operand) -> Tensor:
        if is_complex(other):
            return multilinear(Tensor.__matmul__, [self, other])
        a, b = self, self._tensor(other)
        if not a.ndim or not b.ndim:
            fail(f"matmul of {a.shape} and {b.shape}: both need at least one dim")
        if (left := a._shape[-1]) != (right := b._shape[max(b.ndim - 2, 0)]):
            fail(f"matmul of {a.shape} and {b.shape}: the inner sizes {left} and {right} differ")
        if a.dtype != b.dtype:
            fail(f"matmul of {a.dtype} and {b.dtype}: cast one of them first", DTypeError)
        if a.ndim == 1 or b.ndim == 1:
            return a._contract(b.mT if b.ndim > 1 else b, [-1])
        broadcast_shapes(a._shape[:-2], b._shape[:-2])
        return a.unsqueeze(-2)._contract(b.mT.unsqueeze(-3), [-1])

    def __rmatmul__(self, other: Operand) -> Tensor:
        if is_complex(other):
            return multilinear(Tensor.__rmatmul__, [self, other])
        return self._tensor(other) @ self

    matmul = mm = bmm = __matmul__

    def outer(self, vec2: Operand) -> Tensor:
        return einsum("i,j", self, vec2)

    def float(self) -> Tensor:
        return self.to(dtypes.f32)

    def double(self) -> Tensor:
        return self.to(dtypes.f64)

    def half(self) -> Tensor:
        return self.to(dtypes.f16)

    def bfloat16(self) -> Tensor:
        return self.to(dtypes.bf16)

    def int(self) -> Tensor:
        return self.to(dtypes.i32)

    def long(self) -> Tensor:
        return self.to(dtypes.i64)

    def bool(self) -> Tensor:
        return self.to(dtypes.boolean)


expose(Tensor)
ComplexTensor.__getattr__ = lacking  # type: ignore[attr-defined]


@exposed
def where(condition: Operand, input: Operand, other: Operand) -> Tensor:  # noqa: A002
    if is_complex(input) or is_complex(other):
        return linear(lambda a, b: where(condition, a, b), [input, other])
    return Tensor._select(condition, input, other)


@exposed
def full(size: Sequence[Any], fill_value: Operand, *, dtype: DType | None = None) -> Tensor:
    return Tensor._filled(size, fill_value, dtype)


@exposed
def zeros(*sizes: Any, size: Any = (), dtype: DType | None = None) -> Tensor:
    return full(as_shape(sizes or [size]), 0, dtype=dtype or dtypes.f32)


@exposed
def ones(*sizes: Any, size: Any = (), dtype: DType | None = None) -> Tensor:
    return full(as_shape(sizes or [size]), 1, dtype=dtype or dtypes.f32)


@exposed
def arange(start: Any = 0, end: Any = None, step: Any = 1, *, dtype: DType | None = None) -> Tensor:
    """As `range`, but for floats too. Whole ends may be expressions in a graph's dims."""
    start, end = (0, start) if end is None else (start, end)
    if (isinstance(step, Expr) and step.leaves) or step == 0:
        fail(f"arange's step must be a number other than zero, not {step}", ArgumentError)
    if any(isinstance(x, float | np.floating) for x in (start, end, step)):
        return _fractions(start, end, step).to(dtype or dtypes.f32)
    first, last, stride = map(as_size, (start, end, step))
    count = maximum(ceil_div(last - first if stride.lo > 0 else first - last, abs(stride.lo)), 0)
    return (
        Tensor._iota(count, first) if stride == 1 else Tensor._iota(count) * stride.lo + first
    ).to(dtype or dtypes.i64)


def _fractions(start: Any, end: Any, step: Any) -> Tensor:
    if isinstance(start, Expr) or isinstance(end, Expr):
        fail("with a dim, arange takes whole numbers alone: scale its result, or use linspace")
    if not math.isfinite(steps := (end - start) / step):
        fail(f"arange can't count from {start} to {end} in steps of {step}", ArgumentError)
    return Tensor._iota(as_size(max(math.ceil(steps), 0))).double().mul(step).add(start)


@exposed
def cat(tensors: Sequence[Operand], dim: int = 0) -> Tensor:
    if any(map(is_complex, tensors)):
        return linear(lambda *parts: cat(parts, dim), tensors)
    return Tensor._cat(tensors, dim)


@exposed
def stack(tensors: Sequence[Operand], dim: int = 0) -> Tensor:
    if any(map(is_complex, tensors)):
        return linear(lambda *parts: stack(parts, dim), tensors)
    return cat([Tensor._tensor(x).unsqueeze(dim) for x in tensors], dim)


@exposed
def einsum(equation: str, *operands: Operand) -> Tensor:
    """As in PyTorch. Several operands are contracted from left to right."""
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        return einsum(equation, *operands[0])
    if any(map(is_complex, operands)):
        return multilinear(lambda *parts: einsum(equation, *parts), operands)
    tensors = [Tensor._tensor(x) for x in operands]
    inputs, output = _subscripts(equation, [x.ndim for x in tensors])
    dtype = Tensor._common(*tensors)[1]
    sizes: dict[str, Expr] = {}
    for x, letters in zip(tensors, inputs, strict=True):
        for letter, size in zip(letters, x._shape, strict=True):
            if size != 1 and sizes.setdefault(letter, size) != size:
                fail(f"einsum {equation!r}: {letter} has sizes {sizes[letter]} and {size}")
    result, held = _diagonal(tensors[0].to(dtype), inputs[0])
    for n in range(1, len(tensors)):
        x, letters = _diagonal(tensors[n].to(dtype), inputs[n])
        both = "".join(dict.fromkeys(held + letters))
        kept = "".join(dict.fromkeys(c for c in output + "".join(inputs[n + 1 :]) if c in both))
        order = kept + "".join(c for c in both if c not in kept)
        dims = range(len(kept), len(order))
        result, held = (
            _aligned(result, held, order)._contract(_aligned(x, letters, order), dims),
            kept,
        )
    rest = "".join(c for c in held if c not in output)
    result = _aligned(result, held, output + rest)
    return result.sum(range(len(output), result.ndim), dtype=dtype) if rest else result


def _subscripts(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """Each operand's letters and the result's, with digits for the dims of an ellipsis."""
    left, arrow, output = equation.replace(" ", "").partition("->")
    inputs, spare = left.split(","), 0
    for n, (text, rank) in enumerate(zip(inputs, ranks, strict=False)):
        missing = max(rank - len(text) + 3, 0) * ("..." in text)
        inputs[n], spare = (
            text.replace("...", string.digits[:missing][::-1], 1),
            max(spare, missing),
        )
    counts = Counter("".join(inputs))
    once = "".join(sorted(c for c in counts if counts[c] == 1 and c.isalpha()))
    output = (output if arrow else "..." + once).replace("...", string.digits[:spare][::-1], 1)
    letters = set(equation.replace("->", "").replace("...", "")) <= set(string.ascii_letters + ", ")
    if (
        not letters
        or list(map(len, inputs)) != list(ranks)
        or Counter(output) - Counter(set(counts))
    ):
        fail(f"einsum {equation!r} doesn't fit operands with {list(ranks)} dims")
    return inputs, output


def _diagonal(x: Tensor, letters: str) -> tuple[Tensor, str]:
    distinct = "".join(dict.fromkeys(letters))
    if distinct == letters:
        return x, letters
    shape = tuple(x._shape[letters.index(c)] for c in distinct)
    return x._gather([Tensor._positions(shape, distinct.index(c)) for c in letters]), distinct


def _aligned(x: Tensor, letters: str, order: str) -> Tensor:
    x = x.permute([letters.index(c) for c in order if c in letters])
    sizes = iter(x._shape)
    return x.reshape([next(sizes) if c in letters else 1 for c in order])
