"""Lets a function write traced values into a tensor that it has made with PyTorch.

From the first such write on, one of snell's tensors stands for that memory, and every view of it
that PyTorch has made is made again from that one.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from snell.errors import GraphError
from snell.ir.graph import Node
from snell.runtime import arrays
from snell.tensor.base import fail
from snell.tensor.surface import aliases
from snell.tensor.tensor import Tensor, zeros

_RESHAPES = "reshape", "reshape_as", "flatten", "ravel", "contiguous"


class _Root(NamedTuple):
    tensor: torch.Tensor
    birth: Node  # which was made at the same time


class _View(NamedTuple):
    """A call whose first argument is the tensor that it is a view of."""

    func: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    place: int  # among the results


class Adoptions:
    """`call` makes a call of PyTorch's on snell's tensors."""

    def __init__(self, call: Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]) -> None:
        self._call = call
        self._roots: dict[int, _Root] = {}  # by their memory
        self._views: dict[int, _View] = {}  # by their id, as these are:
        self._symbols: dict[int, Tensor] = {}
        self.adopted: set[int] = set()  # memories

    def note(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        """Of a call on PyTorch's own tensors. The caller keeps its results alive."""
        given = [x for x in tree_leaves((args, kwargs)) if _memory(x)]
        for place, x in enumerate(tree_leaves(result)):
            if not (memory := _memory(x)) or any(x is y for y in given):
                continue
            if args and _memory(args[0]) == memory:
                self._views[id(x)] = _View(func, args, kwargs, place)
            elif memory not in map(_memory, given) and not func.__name__.startswith("__get__"):
                self._roots.setdefault(memory, _Root(x, Tensor._tensor(0)._node))

    def adopt(self, x: torch.Tensor) -> None:
        if (memory := _memory(x)) in self.adopted:
            return
        root = self._roots.get(memory)
        if root is None or not x.untyped_storage().resizable():  # as it isn't once NumPy has it
            fail(
                "the function writes traced values in place into a PyTorch tensor whose memory"
                " isn't its own: write into a clone() of it, and return that",
                GraphError,
            )
        first = Tensor._tensor(root.tensor)
        is_blank = arrays.is_plain(x) and arrays.is_zero(arrays.to_numpy(root.tensor, "a tensor"))
        symbol = zeros(first.shape, dtype=first.dtype) if is_blank else first.clone()
        aliases.of(symbol).memory.first = root.birth
        self._symbols[id(root.tensor)] = symbol
        self.adopted.add(memory)

    def is_adopted(self, x: object) -> bool:
        return bool(self.adopted) and _memory(x) in self.adopted

    def symbol(self, x: Any) -> Any:
        """The tensor of snell's that stands for it, or else itself."""
        if not self.is_adopted(x):
            return x
        if id(x) not in self._symbols:
            if id(x) not in self._views:
                fail("this tensor shares memory with one that was changed in place", GraphError)
            func, (base, *rest), kwargs, place = self._views[id(x)]
            if func.__name__ in _RESHAPES:  # which is known by now to have made a view
                func, rest, kwargs = torch.Tensor.view, [tuple(x.shape)], {}
            result = self._call(func, (self.symbol(base), *rest), kwargs)
            self._symbols[id(x)] = tree_leaves(result)[place]
        return self._symbols[id(x)]


def _memory(x: Any) -> int:
    """Zero for anything but a plain tensor."""
    if type(x) is not torch.Tensor:
        return 0
    with torch._C.DisableTorchFunction():
        is_plain = x.layout == torch.strided and torch._C._has_storage(x)
        return x.untyped_storage()._cdata if is_plain else 0
