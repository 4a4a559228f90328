"""A complex tensor's two parts, its dtypes, and the operations that take each part alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np

from snell.errors import DTypeError, GraphError
from snell.ir.dtypes import DType, boolean, f16, f32, f64
from snell.ir.symbolic import Size
from snell.tensor.base import Base, fail
from snell.tensor.ops.arithmetic import RECORDING, Operand
from snell.tensor.ops.views import broadcast_shapes

PART = "what shares its memory with a complex tensor"


@dataclass(frozen=True, repr=False)
class ComplexType:
    part: DType

    def __repr__(self) -> str:
        return f"complex{2 * self.part.bits}"


complex32, complex64, complex128 = map(ComplexType, (f16, f32, f64))


def is_complex(x: object) -> bool:
    """Of a tensor, an array or a number."""
    if isinstance(x, Base | int | float):
        return False
    return isinstance(x, complex) or "complex" in str(getattr(x, "dtype", ""))


def parts_of(x: Operand) -> tuple[Operand, Operand | None]:
    """Anything real has None for its imaginary part. Under `jit`, an array may become an input."""
    if not is_complex(x):
        return x, None
    recording = RECORDING.get()
    is_array = not isinstance(x, Parts | complex | np.generic)
    if is_array and recording and (tensor := recording.operand(x)) is not None:
        x = tensor
    return x.real, x.imag


def _linear(name: str) -> Callable[..., Any]:
    """The method of this name, where that of real tensors is linear."""

    def method(self: Parts, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dtype := kwargs.get("dtype"), ComplexType):
            kwargs["dtype"] = dtype.part
        return self._each(lambda part: getattr(part, name)(*args, **kwargs))

    method.__name__ = name
    return method


class Parts:
    __slots__ = ("_interleaved", "imag", "real")
    __array_ufunc__ = None  # so that `array + tensor` comes to us

    def __init__(self, real: Operand, imag: Operand) -> None:
        """The parts are promoted and broadcast together. At least one is a tensor."""
        kind: Any = type(real if isinstance(real, Base) else imag)
        _, dtype = kind._common(real, imag)
        dtype = dtype if dtype in (f16, f64) else f32
        real, imag = kind._tensor(real, dtype), kind._tensor(imag, dtype)
        shape = broadcast_shapes(real._shape, imag._shape)
        self.real, self.imag = (x._broadcast(shape)._copy()._lock(PART) for x in (real, imag))
        self._interleaved: Any = None  # a tensor that has both parts already

    @classmethod
    def _from_pairs(cls, pairs: Any) -> Self:
        if pairs.dtype not in (f16, f32, f64):
            fail(
                f"the parts of a complex number are f16, f32 or f64, not {pairs.dtype}", DTypeError
            )
        if pairs.shape[-1:] != (2,):
            fail(f"shape {pairs.shape} doesn't end in 2, for the real and the imaginary part")
        made = cls(pairs.select(-1, 0), pairs.select(-1, 1))
        made._interleaved = pairs._lock(PART)
        return made

    def _pairs(self) -> Any:
        """With the parts along a new last dim."""

        def stacked() -> Any:
            return self.real._joined([x.unsqueeze(-1) for x in (self.real, self.imag)], self.ndim)

        return stacked() if self._interleaved is None else self._interleaved._as_if(stacked)

    def _each(self, function: Callable[[Any], Any]) -> Any:
        real, imag = function(self.real), function(self.imag)
        if isinstance(real, tuple):
            return tuple(map(type(self), real, imag))
        return self if real is self.real and imag is self.imag else type(self)(real, imag)

    # What it is

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.real.shape)

    @property
    def dtype(self) -> ComplexType:
        return ComplexType(self.real.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def graph(self) -> Any:
        return self.real.graph or self.imag.graph

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.real.size(dim)

    def numel(self) -> Any:
        return self.real.numel()

    def is_complex(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self.real)

    def __iter__(self) -> Iterator[Self]:
        return map(type(self), self.real, self.imag)

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}{list(self.shape)})"

    def __bool__(self) -> NoReturn:
        fail("a tensor has no value while its graph is being built: use snell.where", GraphError)

    def __setitem__(self, *_: Any) -> NoReturn:
        fail("a complex tensor can't be written: use snell.where, snell.cat or pad", GraphError)

    # Casts

    def to(self, dtype: DType | ComplexType) -> Any:
        """A cast to a real dtype drops the imaginary part."""
        if isinstance(dtype, ComplexType):
            return self._each(lambda part: part.to(dtype.part))
        if dtype == boolean:
            return self.real.to(dtype) | self.imag.to(dtype)
        return self.real.to(dtype)

    def type_as(self, other: Any) -> Any:
        return self.to(other.dtype)

    def cfloat(self) -> Any:
        return self.to(complex64)

    def cdouble(self) -> Any:
        return self.to(complex128)

    # Views and sums

    reshape = view = _linear("reshape")
    flatten, unflatten = _linear("flatten"), _linear("unflatten")
    squeeze, unsqueeze = _linear("squeeze"), _linear("unsqueeze")
    permute, transpose, movedim = _linear("permute"), _linear("transpose"), _linear("movedim")
    expand, repeat = _linear("expand"), _linear("repeat")
    narrow, select, __getitem__ = _linear("narrow"), _linear("select"), _linear("__getitem__")
    split, chunk, unbind = _linear("split"), _linear("chunk"), _linear("unbind")
    flip, roll, t = _linear("flip"), _linear("roll"), _linear("t")
    unfold, overlap_add = _linear("unfold"), _linear("overlap_add")
    diagonal, tril, triu = _linear("diagonal"), _linear("tril"), _linear("triu")
    gather, index_select = _linear("gather"), _linear("index_select")
    as_strided, repeat_interleave = _linear("as_strided"), _linear("repeat_interleave")
    contiguous, detach, _slice = _linear("contiguous"), _linear("detach"), _linear("_slice")
    clone = resolve_conj = _linear("clone")
    sum, mean, cumsum = _linear("sum"), _linear("mean"), _linear("cumsum")

    @property
    def T(self) -> Any:  # noqa: N802
        return self.t()

    @property
    def mT(self) -> Any:  # noqa: N802
        return self.transpose(-2, -1)

    def expand_as(self, other: Any) -> Any:
        return self.expand(other.shape)

    def view_as(self, other: Any) -> Any:
        return self.reshape(other.shape)

    def pad(self, pad: Sequence[Size], mode: str = "constant", value: complex | None = 0) -> Self:
        fill = complex(value or 0)
        return type(self)(self.real.pad(pad, mode, fill.real), self.imag.pad(pad, mode, fill.imag))
