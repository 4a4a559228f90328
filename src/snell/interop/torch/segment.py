"""A part of a traced graph that runs as one program, on PyTorch's own memory.

It is compiled when it is first called, for a wide range of sizes, and again only for a call that
no earlier program covers: larger sizes, another layout, or other frozen tensors.
"""

import functools
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from snell.interop.torch import symbols
from snell.interop.torch.draws import LARGEST_SEED
from snell.interop.torch.frozen import Frozen
from snell.interop.torch.kinds import held, resident
from snell.interop.torch.options import Options
from snell.interop.torch.results import Result, geometry
from snell.interop.torch.translate import RefusalError, Translator, memory_order, traced
from snell.ir import dtypes
from snell.quantisation import quantise_products
from snell.runtime import arrays, forks
from snell.tensor.complex_numbers import as_pairs
from snell.tensor.graph import Graph
from snell.tensor.tensor import Tensor

HEADROOM, LEAST_LIMIT = 8, 1024  # a dim reaches so many times its first size, and at least so far
LARGEST_SIZE = 1 << 36  # a larger number is a constant of the program
MOST_PROGRAMS = 32


@dataclass(frozen=True)
class Strided:
    """How a tensor that isn't contiguous is passed as one that is, on the same memory."""

    order: tuple[int, ...] = ()
    repeated: tuple[int, ...] = ()  # dims with a stride of zero
    strides: tuple[int, ...] | None = None  # if it has gaps or overlaps

    @classmethod
    def of(cls, x: torch.Tensor, is_fixed: bool) -> "Strided | None":
        if x.is_contiguous():
            return None
        sizes = [n if step else 1 for n, step in zip(x.shape, x.stride(), strict=True)]
        order, is_dense = memory_order(sizes, x.stride())
        if not is_dense and is_fixed:
            return cls(strides=x.stride())
        return cls(tuple(order), tuple(n for n, step in enumerate(x.stride()) if not step))

    def pack(self, x: torch.Tensor) -> torch.Tensor:
        if self.strides:
            return x.as_strided(self.shape(x.shape), (1,))
        for dim in self.repeated:
            x = x.narrow(dim, 0, 1)
        return x.permute(self.order)

    def shape(self, sizes: Sequence[Any]) -> list[Any]:
        if self.strides:
            return [1 + sum((n - 1) * step for n, step in zip(sizes, self.strides, strict=True))]
        return [1 if dim in self.repeated else sizes[dim] for dim in self.order]

    def unpack(self, x: Tensor, sizes: Sequence[Any]) -> Tensor:
        if self.strides:
            return x.as_strided(sizes, self.strides)
        return x.permute([self.order.index(dim) for dim in range(x.ndim)]).expand(sizes)


class Segment:
    """Call it with its inputs and then the values of its symbols."""

    def __init__(
        self,
        nodes: Sequence[fx.Node],
        inputs: Sequence[fx.Node],
        outputs: Sequence[fx.Node],
        frozen: set[fx.Node],
        options: Options,
    ) -> None:
        self.nodes, self.inputs, self.outputs, self.options = nodes, inputs, outputs, options
        self.symbols = symbols_of(nodes)
        self.frozen = {n for n, node in enumerate(inputs) if node in frozen}
        self.is_fixed = [not symbols.free(traced(node)) for node in inputs]
        self.variants: list[_Variant] = []
        self.lock = forks.renewed(threading.Lock())

    def __call__(self, *arguments: Any) -> list[torch.Tensor]:
        tensors, sizes = arguments[: len(self.inputs)], arguments[len(self.inputs) :]
        with self.lock:
            found = next((x for x in self.variants if x.covers(tensors, sizes)), None)
            if found is None:
                self._forget(tensors)
                self.variants.insert(0, found := self._compile(tensors, sizes))
        return found.run(tensors, sizes)

    def _forget(self, tensors: Sequence[torch.Tensor]) -> None:
        """A frozen tensor that has changed after all is an ordinary input from now on."""
        for variant in self.variants:
            self.frozen -= variant.weights.changed(tensors)
        self.variants = [
            x
            for x in self.variants[: MOST_PROGRAMS - 1]
            if self.frozen.issuperset(x.weights.places) and x.weights.are_alive
        ]

    def _compile(self, tensors: Sequence[torch.Tensor], sizes: Sequence[Any]) -> "_Variant":
        """Where an operation needs a fixed size, one symbol after another becomes a constant."""
        values = dict(zip(self.symbols, sizes, strict=True))
        ranges = {
            x: _range(values[x], *symbols.bounds(x, known)) for x, known in self.symbols.items()
        }
        while True:
            try:
                return _Variant(self, tensors, values, ranges)
            except RefusalError as refusal:
                loose = [x for x in symbols_of([refusal.node]) if ranges[x][0] != ranges[x][1]]
                if not loose:
                    raise
                ranges[loose[-1]] = values[loose[-1]], values[loose[-1]]


def symbols_of(nodes: Sequence[fx.Node]) -> dict[symbols.Symbol, Any]:
    near = dict.fromkeys(x for node in nodes for x in (*node.all_input_nodes, node))
    return symbols.free([traced(node) for node in near])


def _range(value: Any, low: float, high: float) -> tuple[Any, Any]:
    if not isinstance(value, int) or not 0 <= value <= LARGEST_SIZE:
        return value, value
    limit = max(HEADROOM << (value - 1).bit_length(), LEAST_LIMIT)
    return int(min(max(low, 0), value)), int(min(high, limit))


class _Variant:
    def __init__(
        self,
        segment: Segment,
        tensors: Sequence[torch.Tensor],
        values: Mapping[symbols.Symbol, Any],
        ranges: Mapping[symbols.Symbol, tuple[Any, Any]],
    ) -> None:
        self.segment, self.ranges = segment, list(ranges.values())
        self.weights = Frozen()
        self.passed: dict[int, str] = {}
        self.layouts: dict[int, Strided | None] = {}
        self.results = functools.lru_cache(maxsize=256)(self._results)
        graph, places = Graph(), {node: n for n, node in enumerate(segment.inputs)}
        sizes = {
            symbol: graph.dim(f"size{n}", min=low, max=high) if low < high else low
            for n, (symbol, (low, high)) in enumerate(ranges.items())
        }

        def enter(node: fx.Node) -> Any:
            n, shape = places[node], translator.shape(traced(node))
            if n in segment.frozen and segment.is_fixed[n]:
                self.weights.add(n, tensors[n])
                return resident(functools.partial(graph.weight, node.name), tensors[n])
            self.passed[n] = node.name
            self.layouts[n] = layout = Strided.of(tensors[n], segment.is_fixed[n])
            packed = layout.shape(shape) if layout else shape
            x = held(functools.partial(graph.input, node.name), packed, tensors[n])
            return layout.unpack(x, shape) if layout else x

        seed = functools.cache(lambda: graph.input("the seed", (), dtypes.i64))
        translator = Translator(sizes, enter, seed, graph.require)
        for node in segment.nodes:
            translator.add(node)
        self.orders = [memory_order(*geometry(x, values)[:2])[0] for x in segment.outputs]
        for node, order in zip(segment.outputs, self.orders, strict=True):
            graph.output(node.name, as_pairs(translator[node].permute(order)))
        if segment.options.quant:
            quantise_products(graph, segment.options.quant)
        placed = zip(
            [*segment.inputs, *segment.outputs],
            [*tensors, *map(traced, segment.outputs)],
            strict=True,
        )
        device = segment.options.device_for({node.name: x.device for node, x in placed})
        self.program = graph.compile(
            device=device, budget=segment.options.budget, threads=segment.options.threads
        )
        self.is_random, used = translator.draws > 0, self.program._signatures["main"].dims
        self.dims = {n: f"size{n}" for n in range(len(ranges)) if f"size{n}" in used}

    def covers(self, tensors: Sequence[torch.Tensor], sizes: Sequence[Any]) -> bool:
        is_fixed = self.segment.is_fixed
        return (
            all(Strided.of(tensors[n], is_fixed[n]) == x for n, x in self.layouts.items())
            and all(map(_within, sizes, self.ranges))
            and self.weights.are_among(tensors)
        )

    def run(self, tensors: Sequence[torch.Tensor], sizes: Sequence[Any]) -> list[torch.Tensor]:
        arguments: dict[str, Any] = {name: sizes[n] for n, name in self.dims.items()}
        for n, name in self.passed.items():
            x = layout.pack(tensors[n]) if (layout := self.layouts[n]) else tensors[n]
            x = arrays.to_pairs(x) if x.is_complex() else x
            arguments[name] = arrays.to_numpy(x, name) if x.is_cpu else x  # which binds sooner
        if self.is_random:
            arguments["the seed"] = torch.randint(LARGEST_SEED, (), device="cpu")
        outputs = self.program(**arguments)
        return [x.tensor(outputs[x.name]) for x in self.results(tuple(sizes))]

    def _results(self, sizes: tuple[Any, ...]) -> list[Result]:
        values = dict(zip(self.segment.symbols, sizes, strict=True))
        pairs = zip(self.segment.outputs, self.orders, strict=True)
        return [Result(node, order, values) for node, order in pairs]


def _within(value: Any, bounds: tuple[Any, Any]) -> bool:
    return (
        repr(value) == repr(bounds[0])
        if isinstance(value, float)
        else bounds[0] <= value <= bounds[1]
    )
