"""What a client sees of a saved program, and how several requests become one call of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from snell import ArgumentError
from snell.ir import dtypes
from snell.ir.dtypes import Array
from snell.ir.graph import Function, Node
from snell.runtime.signature import Signature

DATATYPES = {
    x: "BOOL" if x.kind == "bool" else f"{x.kind.replace('float', 'fp').upper()}{x.bits}"
    for x in dtypes.DTYPES
    if not x.is_field
} | {dtypes.bf16: "BF16"}
Arrays = Mapping[str, Array]


@dataclass(frozen=True)
class Bound:
    """The arguments of one request, which fit its entry point."""

    inputs: Arrays
    dims: Mapping[str, int]


class Interface:
    """Of one entry point. Rows along `batch_dim` mustn't depend on each other."""

    def __init__(self, function: Function, batch_dim: str | None) -> None:
        self.signature, self.outputs = Signature(function), function.outputs
        self.inputs, self.dim = self.signature.inputs, self.signature.dims.get(batch_dim or "")
        for name, node in (*self.inputs.items(), *self.outputs.items()):
            if node.dtype not in DATATYPES:
                raise ArgumentError(f"{name!r} is {node.dtype}, which the protocol can't carry")
        if self.dim and function.updates:
            raise ArgumentError("a graph that updates state can't be batched")
        self.input_axes = {name: self._axis(name, x) for name, x in self.inputs.items()}
        self.output_axes = {name: self._axis(name, x) for name, x in self.outputs.items()}
        for name in (x for x, axis in self.output_axes.items() if self.dim and axis is None):
            raise ArgumentError(f"output {name!r} has no dim {self.dim}, so it can't be batched")

    def _axis(self, name: str, node: Node) -> int | None:
        axes = [n for n, size in enumerate(node.shape) if self.dim in size.leaves]
        if axes and (len(axes) > 1 or node.shape[axes[0]].atom != self.dim):
            raise ArgumentError(
                f"{name!r} has the shape {node.shape}, so it can't be batched along {self.dim}"
            )
        return axes[0] if axes else None

    def bind(self, arguments: Mapping[str, Any]) -> Bound:
        inputs, sizes = self.signature.bind(arguments)
        return Bound(inputs, dict(zip(self.signature.dims, sizes, strict=True)))

    def rows(self, bound: Bound) -> int:
        return bound.dims[self.dim.name] if self.dim else 1

    def can_join(self, batch: Sequence[Bound], other: Bound) -> bool:
        """If there is room, and all but its rows are the same."""
        if not self.dim or sum(map(self.rows, (*batch, other))) > self.dim.hi:
            return False
        first, shared = batch[0], (x for x, axis in self.input_axes.items() if axis is None)
        return {**first.dims, self.dim.name: 0} == {**other.dims, self.dim.name: 0} and all(
            first.inputs[x].tobytes() == other.inputs[x].tobytes() for x in shared
        )

    def joined(self, batch: Sequence[Bound]) -> dict[str, Any]:
        arguments: dict[str, Any] = {**batch[0].inputs, **batch[0].dims}
        if self.dim and len(batch) > 1:
            arguments[self.dim.name] = sum(map(self.rows, batch))
            for name, axis in self.input_axes.items():
                if axis is not None:
                    arguments[name] = np.concatenate([x.inputs[name] for x in batch], axis)
        return arguments

    def parted(self, batch: Sequence[Bound], outputs: Arrays) -> list[Arrays]:
        if len(batch) == 1:
            return [outputs]
        ends = np.cumsum([self.rows(x) for x in batch[:-1]])
        parts = {
            name: np.split(x, ends, self.output_axes[name] or 0) for name, x in outputs.items()
        }
        return [{name: x[n] for name, x in parts.items()} for n in range(len(batch))]
