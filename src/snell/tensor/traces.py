"""Traces a Python function into a block, once for each kind of arguments."""

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from snell.errors import ArgumentError
from snell.ir import dtypes
from snell.ir.dtypes import Array
from snell.runtime import arrays, settings
from snell.runtime.block import Block
from snell.tensor.graph import Graph
from snell.tensor.tensor import Tensor

MOST_TRACES = 256  # kept for one function; the least recently used goes first


class Form(NamedTuple):
    """Stands for an array among the arguments."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class Output:
    """Stands for one of the block's outputs in what the function returned."""

    place: int


class TracedBlock(Block):
    """One that still has its tensors, from which its derivatives can be made."""

    def __init__(
        self,
        title: str,
        graph: Graph,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        chosen: settings.Settings,
    ) -> None:
        super().__init__(title, graph._between(inputs, outputs), chosen)
        self.graph, self.inputs, self.outputs = graph, inputs, outputs


Trace = tuple[TracedBlock | None, Any]  # no block if the function returned no tensor


def _map(leaf: Callable[[Any], Any], tree: Any) -> Any:
    """The same tuples, lists and dicts, with `leaf` applied to everything else."""
    if isinstance(tree, dict):
        return {key: _map(leaf, value) for key, value in tree.items()}
    if isinstance(tree, (list, tuple)):
        items = [_map(leaf, item) for item in tree]
        return getattr(type(tree), "_make", type(tree))(items)
    return leaf(tree)


def flatten(tree: Any) -> tuple[Any, list[Any]]:
    """Its structure, which has None for each leaf, and its leaves."""
    leaves: list[Any] = []
    return _map(leaves.append, tree), leaves


def fill(result: Any, outputs: Sequence[Any]) -> Any:
    if isinstance(result, Output):
        return outputs[result.place]
    return _map(lambda x: outputs[x.place] if isinstance(x, Output) else x, result)


class Traces:
    def __init__(
        self, fn: Callable[..., Any], device: str | None, budget: float | None, threads: int | None
    ) -> None:
        self.title: str = getattr(fn, "__name__", type(fn).__name__)
        self._fn, self._options = fn, (device, budget, threads)
        self._known: dict[object, Trace] = {}
        self._lock = threading.RLock()

    def find(self, structure: Any, leaves: Sequence[Any]) -> Trace:
        """For a flattened (args, kwargs), with a form in place of each array."""
        return self._find((repr(structure), *map(_kind, leaves)), structure, leaves)

    def find_positional(self, args: Sequence[Array]) -> Trace:
        """The same, and sooner, for a call with nothing but NumPy arrays."""
        structure, text = _positional(len(args))
        key = text, *[(Form, (x.shape, x.dtype)) for x in args]
        return self._find(key, structure, (Form(x.shape, x.dtype) for x in args))

    def _find(self, key: object, structure: Any, leaves: Iterable[Any]) -> Trace:
        known = self._known
        with self._lock:
            known[key] = found = known.pop(key, None) or self._trace(structure, list(leaves))
            if len(known) > MOST_TRACES:
                del known[next(iter(known))]
        return found

    def _trace(self, structure: Any, leaves: list[Any]) -> Trace:
        graph, inputs, outputs = Graph(), list[Tensor](), list[Tensor]()

        def enter(value: Any) -> Any:
            if not isinstance(value, Form):
                return value
            inputs.append(graph._argument(len(inputs), value.shape, dtypes.from_numpy(value.dtype)))
            return inputs[-1]

        def leave(value: Any) -> Any:
            if not isinstance(value, Tensor) and not arrays.is_array(value):
                return value
            outputs.append(Tensor._tensor(value))
            return Output(len(outputs) - 1)

        args, kwargs = _map(lambda _: enter(leaves.pop(0)), structure)
        result = _map(leave, self._fn(*args, **kwargs))
        if not outputs:
            return None, result
        chosen = settings.resolve(*self._options)
        return TracedBlock(self.title, graph, inputs, outputs, chosen), result


@functools.cache
def _positional(count: int) -> tuple[Any, str]:
    structure, _ = flatten(((0,) * count, {}))
    return structure, repr(structure)


def _kind(leaf: Any) -> object:
    """What a trace may depend on."""
    try:
        hash(leaf)
    except TypeError:
        raise ArgumentError(
            f"an argument must be an array or hashable, and {type(leaf).__name__} is neither"
        ) from None
    return type(leaf), repr(leaf) if isinstance(leaf, float) else leaf
