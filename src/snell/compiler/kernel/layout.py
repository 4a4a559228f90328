"""Where each element of a stored value lies: its dims split, reordered, padded and packed."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property, lru_cache

from snell.compiler.roles import Role
from snell.ir.dtypes import DType, Range
from snell.ir.symbolic import Expr, Shape, as_expr, ceil_div, maximum, product, recombine

ALIGNMENT = 64  # bytes. Every buffer that snell owns starts at a multiple,
SLACK = 512  # and has so many bytes after it, which a kernel may read and ignore


@dataclass(frozen=True)
class Layout:
    """Digits, slowest first. The digit (dim, unit) counts steps of `unit` along `dim`.

    So ((0, 16), (1, 1), (0, 1)) holds a matrix 16 rows at a time, column by column.
    In a `packed` layout the last digit picks one of the fields that together fill whole bytes.
    Each of those bytes lies in a plane of its own: three planes hold four fields of six bits.
    """

    digits: tuple[tuple[int, int], ...]
    packed: int = 0  # bits in a field

    @staticmethod
    def ordered(dims: Sequence[int]) -> Layout:
        return Layout(tuple((dim, 1) for dim in dims))

    @staticmethod
    def plain(shape: Sized) -> Layout:
        return Layout.ordered(range(len(shape)))

    def packing(self, bits: int) -> Layout:
        """With neighbouring steps of the slowest digit in the same bytes."""
        (dim, unit), *rest = self.digits
        return Layout(((dim, unit * 8 // math.gcd(bits, 8)), *rest, (dim, unit)), bits)

    @property
    def planes(self) -> int:
        return self.packed // math.gcd(self.packed, 8) or 1

    @property
    def is_split(self) -> bool:
        return any(unit > 1 for _, unit in self.digits)

    def __str__(self) -> str:
        names = (f"{dim}/{unit}" if unit > 1 else str(dim) for dim, unit in self.digits)
        return " ".join(names) + (" packed" if self.packed else "")

    def _radix(self, dim: int, unit: int) -> int | None:
        """How many values a digit takes; None for the leading digit of its dim."""
        return min((u // unit for d, u in self.digits if d == dim and u > unit), default=None)

    @lru_cache(maxsize=1024)  # noqa: B019
    def sizes(self, shape: Shape) -> Shape:
        return tuple(as_expr(self._radix(d, u) or ceil_div(shape[d], u)) for d, u in self.digits)

    def locate(self, shape: Shape, index: Sequence[Expr]) -> tuple[Expr, Expr]:
        """An element's offset, and its field within the byte there."""
        digits = []
        for dim, unit in self.digits:
            radix = self._radix(dim, unit)
            digits.append(index[dim] // unit % radix if radix else index[dim] // unit)
        field = digits.pop() if self.packed else as_expr(0)
        offset = as_expr(0)
        for digit, size in zip(digits, self.sizes(shape), strict=False):
            offset = offset * size + digit
        return recombine(offset), field


@dataclass(frozen=True)
class Buffer:
    name: str
    shape: Shape
    dtype: DType
    role: Role
    layout: Layout
    range: Range | None = None  # what its integers are known to lie in

    @staticmethod
    def plain(name: str, shape: Iterable[Expr], dtype: DType, role: Role) -> Buffer:
        sizes = tuple(shape)
        return Buffer(name, sizes, dtype, role, Layout.plain(sizes))

    @cached_property
    def key(self) -> str:
        shape = [size.key for size in self.shape]
        return f"{self.name} {shape} {self.dtype} {self.role} {self.layout} {self.range}"

    def __hash__(self) -> int:
        return hash(self.key)

    def __str__(self) -> str:
        plain = self.layout == Layout.plain(self.shape)
        layout = "" if plain else f", laid out as {self.layout}"
        return f"{self.name}: {self.role} {self.dtype}{list(self.shape)}{layout}"

    @cached_property
    def nbytes(self) -> Expr:
        sizes = self.layout.sizes(tuple(maximum(size, 1) for size in self.shape))
        counts = (*sizes[:-1], as_expr(self.layout.planes)) if self.layout.packed else sizes
        return product(counts) * self.dtype.itemsize


def decodes(reads: Collection[Buffer]) -> bool:
    """Whether what is made from these is a quantised weight, or some step towards its values."""
    return all(x.role is Role.WEIGHT for x in reads) and any(x.dtype.bits <= 8 for x in reads)
