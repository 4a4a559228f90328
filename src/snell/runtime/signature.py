"""Checks a call's arguments against its function, and works out the symbolic dims from them."""

import operator
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from snell.errors import ArgumentError, DTypeError, ShapeError
from snell.ir.dtypes import Array, u64
from snell.ir.graph import Function, Node, Op
from snell.ir.symbolic import Shape, Var
from snell.runtime import arrays
from snell.runtime.dlpack import Borrowed

_KINDS = {"bool": "b", "uint": "biu", "int": "biu", "float": "biuf"}  # that Python values may have


def checked(value: Any, node: Node, what: str) -> Array:
    """An array must have the node's dtype. Python numbers and lists are converted if they fit."""
    array = arrays.to_numpy(value, what)
    if node.dtype == u64 and array.dtype.kind == "f" and not arrays.is_array(value):
        exact = np.array(value, object)  # NumPy makes floats of a list that passes 2**63
        if all(type(x) is int and x >= 0 for x in exact.flat):
            array = exact.astype(np.uint64)
    if array.dtype != node.dtype.numpy:
        converts = not arrays.is_array(value) and (
            array.dtype.kind in _KINDS[node.dtype.kind] or not array.size
        )
        if converts and array.size and not node.dtype.is_float:
            converts = node.dtype.holds((int(array.min()), int(array.max())))
        if not converts:
            given = array.dtype if arrays.is_array(value) else f"{value!r:.60}"
            raise DTypeError(f"{what} must be {node.dtype}, and got {given}")
        array = array.astype(node.dtype.numpy)
    return array if array.flags.c_contiguous else np.array(array, order="C")


class Signature:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.inputs = {node.name: node for node in function.sources(Op.INPUT)}
        self.dims = {dim.name: dim for dim in function.dims}
        self._dtypes = [(name, node.dtype.numpy) for name, node in self.inputs.items()]
        forms: dict[Shape, int] = {}  # a model has hundreds of inputs, and few shapes
        self._forms = [forms.setdefault(x.shape, len(forms)) for x in self.inputs.values()]
        self._solve = lru_cache(maxsize=1024)(self._sizes)

    def bind(
        self,
        arguments: Mapping[str, Any],
        adopt: Callable[[Any, str], Borrowed | None] = lambda *_: None,
    ) -> tuple[dict[str, Any], tuple[int, ...]]:
        """Inputs become NumPy arrays, but for those that a device can `adopt` where they are."""
        named = [name for name in self.dims if name in arguments]
        is_complete = len(arguments) == len(self.inputs) + len(named)
        if is_complete and (shapes := self._shapes(arguments)) is not None:
            ready = dict(arguments)
            for name in named:
                del ready[name]
            return ready, self._solve(shapes, self._given(arguments, named))
        named = [name for name in arguments if name not in self.inputs]
        for name in (name for name in named if name not in self.dims):
            raise ArgumentError(f"there is no input {name!r}; the inputs are {list(self.inputs)}")
        for name in (name for name in self.inputs if name not in arguments):
            raise ArgumentError(f"input {name!r} is missing")
        inputs: dict[str, Array | Borrowed] = {}
        for name, node in self.inputs.items():
            value, what = arguments[name], f"input {name!r}"
            inputs[name] = found = adopt(value, what) or checked(value, node, what)
            if found.dtype != node.dtype.numpy:
                raise DTypeError(f"{what} must be {node.dtype}, and got {found.dtype}")
        shapes = tuple(array.shape for array in inputs.values())
        return inputs, self._solve(shapes, self._given(arguments, named))

    def _given(self, arguments: Mapping[str, Any], named: list[str]) -> tuple[tuple[Var, int], ...]:
        try:
            return tuple((self.dims[name], operator.index(arguments[name])) for name in named)
        except TypeError:
            raise ArgumentError(f"dims are whole numbers: check {', '.join(named)}") from None

    def _shapes(self, arguments: Mapping[str, Any]) -> tuple[tuple[int, ...], ...] | None:
        """Those of the inputs, if all are arrays that kernels can read."""
        shapes = []
        for name, dtype in self._dtypes:
            x = arguments.get(name)
            if type(x) is not np.ndarray or x.dtype != dtype or not x.flags.c_contiguous:
                return None
            shapes.append(x.shape)
        return tuple(shapes)

    def _sizes(
        self, shapes: tuple[tuple[int, ...], ...], given: tuple[tuple[Var, int], ...]
    ) -> tuple[int, ...]:
        distinct: dict[tuple[int, tuple[int, ...]], tuple[Node, tuple[int, ...]]] = {}
        for form, node, shape in zip(self._forms, self.inputs.values(), shapes, strict=True):
            distinct.setdefault((form, shape), (node, shape))
        sizes, pairs = dict(given), distinct.values()
        # Each pass finds the dims that are the only unknown in some size.
        for _ in range(len(self.dims) - len(sizes)):
            for size, actual in (
                x for node, shape in pairs for x in zip(node.shape, shape, strict=False)
            ):
                rest = size.substitute(sizes)
                if len(rest.leaves) == 1 and (stride := rest.stride(dim := min(rest.leaves))):
                    sizes[dim] = (actual - rest.evaluate({dim: 0})) // stride
        for node, shape in pairs:
            if node.shape == shape:
                continue
            expected = [size.substitute(sizes) for size in node.shape]
            if len(shape) != len(expected) or any(
                x.is_constant and x != n for x, n in zip(expected, shape, strict=True)
            ):
                known = "".join(
                    f", {dim} = {sizes[dim]}"
                    for dim in sizes
                    if any(dim in x.leaves for x in node.shape)
                )
                raise ShapeError(
                    f"input {node.name!r} has shape {shape}, and must have {node.shape}{known}"
                )
        for dim in self.function.dims:
            if dim not in sizes:
                raise ArgumentError(
                    f"no input's shape gives dim {dim}: pass it by name, as {dim}=..."
                )
            if not dim.lo <= sizes[dim] <= dim.hi:
                limit = (
                    f"past its maximum of {dim.hi}"
                    if sizes[dim] > dim.hi
                    else f"below its minimum of {dim.lo}"
                )
                raise ShapeError(f"dim {dim} is {sizes[dim]}, {limit}")
        for guard in self.function.guards:
            if guard.slack.evaluate(sizes) < 0:
                known = ", ".join(f"{dim} = {sizes[dim]}" for dim in sorted(guard.slack.leaves))
                raise ShapeError(f"with {known}: {guard.message}")
        return tuple(sizes[dim] for dim in self.function.dims)
