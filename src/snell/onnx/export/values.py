"""A node's value in the file. Permuting it or repeating it writes nothing until that is needed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from snell.ir.symbolic import Shape, Size, as_expr, product
from snell.onnx.export.writer import Writer


@dataclass(frozen=True)
class Value:
    """`places` has, for each dim of the node, that of the stored tensor. It has None where the node
    has one element, or only repeats itself. The stored tensor's other dims have a size of one."""

    name: str
    stored: Shape
    places: tuple[int | None, ...]

    @staticmethod
    def of(name: str, shape: Shape) -> "Value":
        return Value(name, shape, tuple(None if x == 1 else n for n, x in enumerate(shape)))

    @property
    def varying(self) -> list[int]:
        return [dim for dim, place in enumerate(self.places) if place is not None]

    def size(self, dim: int) -> Size:
        place = self.places[dim]
        return 1 if place is None else self.stored[place]

    def taking(self, dims: Sequence[int | None]) -> "Value":
        """With these of its dims, and None for a new one."""
        return replace(self, places=tuple(None if x is None else self.places[x] for x in dims))


def merged(write: Writer, value: Value, groups: Sequence[Sequence[int]]) -> str:
    """A tensor with one dim for each group of the node's, which is one where those only repeat."""
    name, stored = value.name, value.stored
    order = [x for group in groups for dim in group if (x := value.places[dim]) is not None]
    if order != sorted(order):
        slots = iter(order)  # the dims of size one stay where they are
        perm = [next(slots) if n in order else n for n in range(len(stored))]
        name, stored = write("Transpose", name, perm=perm), tuple(stored[n] for n in perm)
    return write.reshape(name, stored, [product(map(value.size, group)) for group in groups])


def compact(write: Writer, value: Value) -> Value:
    """As it broadcasts to the node's shape."""
    dims = range(len(value.places))
    first = min(value.varying, default=len(dims))
    first = max(min(first, len(dims) - len(value.stored)), 0)  # ones that it has may stay
    name = merged(write, value, [[dim] for dim in dims[first:]])
    places = tuple(dim - first if dim in value.varying else None for dim in dims)
    return Value(name, tuple(as_expr(value.size(dim)) for dim in dims[first:]), places)


def whole(write: Writer, value: Value, shape: Shape) -> str:
    """In the node's own shape."""
    name = merged(write, value, [[dim] for dim in range(len(shape))])
    is_whole = all(value.size(dim) == size for dim, size in enumerate(shape))
    return name if is_whole else write("Expand", name, write.sizes(shape))


def split(
    write: Writer, name: str, stored: Shape, groups: Sequence[Sequence[int]], shape: Shape
) -> Value:
    """The inverse of `merged`, for a node of this shape."""
    groups = [[dim for dim in group if shape[dim] != 1] for group in groups]
    dims: list[int | None] = [dim for group in groups for dim in group or [None]]  # type: ignore[list-item]
    sizes = tuple(product([] if dim is None else [shape[dim]]) for dim in dims)
    places = tuple(dims.index(dim) if dim in dims else None for dim in range(len(shape)))
    return Value(write.reshape(name, stored, sizes), sizes, places)
