"""What a tensor is after `x[subscript] = value`, where the subscript has tensors in it."""

from collections.abc import Callable
from typing import Self

from snell.errors import DTypeError
from snell.ir import dtypes
from snell.ir.symbolic import Expr, Shape
from snell.tensor.base import Base, fail
from snell.tensor.ops.arithmetic import Operand
from snell.tensor.ops.indexing import is_mask
from snell.tensor.ops.losses import Losses
from snell.tensor.ops.placing import Placing
from snell.tensor.ops.views import ONE, broadcast_shapes

Indices = dict[int, Operand]  # as `_subscripted` gives them


class Assignments(Placing, Losses):
    __slots__ = ()

    def _as_values(self, shape: Shape) -> Self:
        """As the values of an assignment, which may have more leading dims of size one."""
        extra = max(self.ndim - len(shape), 0)
        pairs = zip(reversed(self._shape), (*reversed(shape), *[1] * extra), strict=False)
        if any(own not in (1, wanted) for own, wanted in pairs):
            fail(f"values of shape {self.shape} can't be assigned to shape {shape}")
        return self.reshape(self._shape[extra:]).expand(shape)

    def _assigned(self, indices: Indices, value: Operand) -> Self:
        new = self._tensor(value, self.dtype)
        if not indices:
            return new._as_values(self._shape)
        masks = [dim for dim, index in indices.items() if is_mask(index)]
        if len(masks) == 1 and all(not indices[dim].ndim for dim in indices.keys() - masks):
            tensors = {dim: self._tensor(index) for dim, index in indices.items()}
            part, rest = self._without_numbers(tensors)
            ((dim, mask),) = rest.items()
            place = part.ndim - dim - mask.ndim + 1
            if new.ndim < place or new._shape[-place] == 1:
                return self._with_selection(tensors, lambda *_: new)
            if isinstance(indices[masks[0]], Base):
                return self._scattered_at(self._counted(tensors, new._shape[-place]), new)
        tensors = self._with_known_masks(indices)
        counts = [x._shape[-1] for x in tensors.values() if x.ndim and not is_mask(x)]
        if any(map(is_mask, tensors.values())):
            tensors = self._counted(tensors, broadcast_shapes(*((x,) for x in counts), (ONE,))[0])
        return self._scattered_at(tensors, new)

    def _scattered_at(self, tensors: dict[int, Self], new: Self) -> Self:
        places = self._subscript_places(tensors)
        return self._scatter(places, new._as_values(places[0]._shape), None)

    def _with_selection(self, indices: Indices, values: Callable[[Self, int], Self]) -> Self:
        """`values` gives one for each element, from the flat mask and its place from the end."""
        tensors = {dim: self._tensor(index) for dim, index in indices.items()}
        part, rest = self._without_numbers(tensors)
        if len(rest) != 1 or not is_mask(mask := next(iter(rest.values()))):
            fail("x[mask] can only be assigned under one mask: use snell.where", DTypeError)
        (dim,) = rest
        old, flat = part._masked_dims_merged(dim, mask), mask.flatten()
        new = values(flat, old.ndim - dim).to(self.dtype)._as_values(old._shape)
        new = self._select(self._along(flat, old._shape, dim), new, old).reshape(part._shape)
        numbers = {dim: index for dim, index in tensors.items() if not index.ndim}
        return self._scattered_at(numbers, new) if numbers else new

    def _masked_dims_merged(self, dim: int, mask: Self) -> Self:
        return self.flatten(dim, dim + mask.ndim - 1)

    def _without_numbers(self, tensors: dict[int, Self]) -> tuple[Self, dict[int, Self]]:
        """The part that the indices of no dims pick, and the other indices for that part."""
        numbers = {dim: index for dim, index in tensors.items() if not index.ndim}
        rest = {dim - sum(x < dim for x in numbers): y for dim, y in tensors.items() if y.ndim}
        return self._picked(numbers), rest

    def _counted(self, tensors: dict[int, Self], count: Expr) -> dict[int, Self]:
        """With each mask as the positions that it selects, of which each call checks the count."""
        if count == 1:
            fail(
                "beside a mask that is data, only an index of several elements tells how many it"
                " selects: join them into one mask, or use snell.where",
                DTypeError,
            )
        found: dict[int, Self] = {}
        for dim, index in tensors.items():
            found.update(enumerate(index._true_places(count) if is_mask(index) else [index], dim))
        return found

    def _true_places(self, count: Expr) -> list[Self]:
        flat, problem = self.flatten(), f"a mask must select {count} places, one for each value"
        ranks = flat.cumsum(0).where(flat, 0).clamp_max(count)  # the first is a spare
        ranks = ranks._requiring(flat.sum().eq(count), problem)
        blank = self._const(0, dtypes.i64, (count + 1,))
        places = (self._positions(self._shape, dim).flatten() for dim in range(self.ndim))
        return [blank._scatter([ranks], x, None)[1:] for x in places]
