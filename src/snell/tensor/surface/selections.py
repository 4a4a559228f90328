"""`x[mask]`, whose shape would depend on data, for the uses in which that shape never shows.

It keeps every element, with the mask beside them. That is enough to compute with each element, to
write the results back under the same mask, and to reduce them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

from snell.errors import DTypeError
from snell.ir import dtypes
from snell.ir.dtypes import DType
from snell.ir.graph import SOURCES, Node
from snell.tensor.base import Base, fail
from snell.tensor.surface.boundary import frozen, names

_OPERATORS = names("add sub mul truediv floordiv mod pow and or xor lshift rshift")
_COMPARISONS = names("lt le gt ge eq ne")
ELEMENTWISE = _COMPARISONS | names("""
    abs acos acosh add addcdiv addcmul asin asinh atan atan2 atanh bfloat16 bitwise_and bitwise_not
    bitwise_or bitwise_xor bool ceil clamp clamp_max clamp_min clip clone copysign cos cosh detach
    div double elu erf erfc erfinv exp exp2 expm1 float floor floor_divide fmax fmin fmod frac gelu
    half hypot int isfinite isinf isnan leaky_relu lerp lgamma log log10 log1p log2 logaddexp
    logical_and logical_not logical_or logical_xor logit logsigmoid long masked_fill maximum minimum
    mul nan_to_num neg pow reciprocal relu remainder round rsqrt sigmoid sign silu sin sinh softplus
    sqrt square sub tan tanh to trunc where xlogy
""")


def refuse(*_: Any) -> NoReturn:
    fail(
        "the shape of x[mask] would depend on data, so it can only be computed with element by"
        " element, reduced, or assigned under the same mask: use snell.where or masked_fill",
        DTypeError,
    )


class Selection(Base):
    """The masked dims of `values` are flattened into one, which is `place` from the end."""

    __slots__ = ("mask", "place", "values")
    __hash__ = Base.__hash__

    def __init__(self, values: Any, mask: Any, place: int) -> None:
        self.values, self.mask, self.place, self._graph = values, mask, place, mask.graph

    def __getattr__(self, name: str) -> Any:
        if name in ELEMENTWISE:
            return functools.partial(elementwise, name, self)
        if name.startswith("__"):
            raise AttributeError(name)
        refuse()

    @property
    def dtype(self) -> DType:
        dtype: DType = self.values.dtype
        return dtype

    @property
    def ndim(self) -> int:
        return int(self.values.ndim)

    def __repr__(self) -> str:
        return f"a selection from {self.values}"

    __getitem__ = __setitem__ = __len__ = __iter__ = __matmul__ = __rmatmul__ = refuse

    def clone(self) -> Selection:
        return self

    def detach(self) -> Selection:
        return Selection(self.values.detach(), self.mask, self.place)

    def under(self, mask: Any, place: int) -> Any:
        """Its values, for use beside those that this mask selects."""
        if (mask._shape, place) != (self.mask._shape, self.place):
            refuse()
        if _are_made_alike(mask._node, self.mask._node):
            return self.values
        problem = "x[mask] meets another selection, whose mask differs"
        return self.values._requiring(mask == self.mask, problem)

    # Reductions

    def _reduced(self, name: str, hidden: Any, dim: Any, keepdim: bool, **options: Any) -> Any:
        """`hidden` stands for each element that isn't selected."""
        dims, own = self.values._reduced(dim), self.ndim - self.place
        if own not in dims:
            result = getattr(self.values, name)(dims, keepdim, **options)
            place = self.place - (0 if keepdim else sum(x > own for x in dims))
            return Selection(result, self.mask, place)
        values = self.values.masked_fill(~self._spread(), hidden)
        return getattr(values, name)(dims, keepdim, **options)

    def _spread(self) -> Any:
        return self.mask.reshape(-1, *[1] * (self.place - 1)).expand_as(self.values)

    def sum(self, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
        return self._reduced("sum", 0, dim, keepdim, **options)

    def mean(self, dim: Any = None, keepdim: bool = False) -> Any:
        if self.ndim - self.place not in self.values._reduced(dim):
            return self._reduced("mean", 0, dim, keepdim)
        if not self.dtype.is_float:
            fail(f"a mean needs floats, not {self.dtype}: cast them first", DTypeError)
        total = self.sum(dim, keepdim, dtype=dtypes.widened(self.dtype))
        return (total / self._spread().sum(dim, keepdim)).to(self.dtype)

    def any(self, dim: Any = None, keepdim: bool = False) -> Any:
        return self._reduced("any", 0, dim, keepdim)

    def all(self, dim: Any = None, keepdim: bool = False) -> Any:
        return self._reduced("all", 1, dim, keepdim)

    def _extreme(self, name: str, dim: Any, keepdim: bool) -> Any:
        ends = (-math.inf, math.inf) if self.dtype.is_float else self.dtype.range
        result = self._reduced(name, ends[name == "amin"], dim, keepdim)
        if isinstance(result, Selection):
            return result
        return result._requiring(self.mask.any(), "there is no largest or smallest of no elements")

    def amax(self, dim: Any = None, keepdim: bool = False) -> Any:
        return self._extreme("amax", dim, keepdim)

    def amin(self, dim: Any = None, keepdim: bool = False) -> Any:
        return self._extreme("amin", dim, keepdim)

    def max(self, *args: Any, **kwargs: Any) -> Any:
        return refuse() if args or kwargs else self.amax()

    def min(self, *args: Any, **kwargs: Any) -> Any:
        return refuse() if args or kwargs else self.amin()


def _are_made_alike(first: Node, second: Node) -> bool:
    """As the two masks of `y[x > 0] = x[x > 0]` are."""
    pairs, seen = [(first, second)], set()
    for a, b in pairs:  # the list grows meanwhile
        if a is not b and (a, b) not in seen:
            seen.add((a, b))
            if a.op in SOURCES or (a.op, a.shape, a.dtype, a.attrs) != (
                b.op,
                b.shape,
                b.dtype,
                b.attrs,
            ):
                return False
            pairs += zip(a.args, b.args, strict=True)
    return True


def elementwise(name: str, *args: Any, **kwargs: Any) -> Any:
    """The method of this name, of operands of which at least one is a selection."""
    first = next(x for x in (*args, *kwargs.values()) if isinstance(x, Selection))

    def whole(x: Any) -> Any:
        if isinstance(x, Selection):
            return x.under(first.mask, first.place)
        shape = getattr(x, "shape", ())
        return refuse() if len(shape) >= first.place and shape[-first.place] != 1 else frozen(x)

    operand, *rest = map(whole, args)
    result = getattr(operand, name)(*rest, **{key: whole(x) for key, x in kwargs.items()})
    return Selection(result, first.mask, first.place)


def _operator(name: str) -> Callable[..., Any]:
    return lambda *args: elementwise(name, *args)


for _name in (*_OPERATORS, *(f"r{x}" for x in _OPERATORS), *_COMPARISONS, "neg", "abs", "invert"):
    setattr(Selection, f"__{_name}__", _operator(f"__{_name}__"))
