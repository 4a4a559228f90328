"""A part of a traced graph that runs as one program, on PyTorch's own memory.

It is compiled when it is first called, for a wide range of sizes, and again only for a call that
no earlier program covers: sizes outside its dims, another layout, or other frozen tensors.
"""

import functools
import gc
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from snell.driver import settings
from snell.errors import ShapeError
from snell.interop.torch import dims, symbols, threads
from snell.interop.torch.arguments import Arguments, is_plain
from snell.interop.torch.dims import Dims, symbols_of
from snell.interop.torch.draws import LARGEST_SEED
from snell.interop.torch.frozen import Frozen
from snell.interop.torch.kinds import held, resident
from snell.interop.torch.options import Options
from snell.interop.torch.placeholders import Placeholders
from snell.interop.torch.results import Outputs
from snell.interop.torch.translate import RefusalError, Translator, traced
from snell.ir import dtypes
from snell.quantisation import quantise_products
from snell.runtime import forks
from snell.tensor.complex_numbers import as_pairs
from snell.tensor.graph import Graph

MOST_PROGRAMS = 32
# Nodes. Tracing so many leaves a full collection of garbage due, which would stall some later call.
WORTH_COLLECTING = 1000


class Segment:
    """Call it with its inputs and then the values of its symbols."""

    def __init__(
        self,
        nodes: Sequence[fx.Node],
        inputs: Sequence[fx.Node],
        outputs: Sequence[fx.Node],
        placeholders: Placeholders,
        options: Options,
    ) -> None:
        self.nodes, self.inputs, self.outputs, self.options = nodes, inputs, outputs, options
        self.symbols, self.placeholders = symbols_of(nodes), placeholders
        self.frozen = {n for n, node in enumerate(inputs) if node in placeholders.frozen}
        self.is_fixed = [not symbols.free(traced(node)) for node in inputs]
        self.calls: list[dims.Values] = []  # that it has been compiled for
        self.variants: list[_Variant] = []
        self.lock = forks.renewed(threading.Lock())

    def __call__(self, *arguments: Any) -> list[torch.Tensor]:
        tensors, sizes = arguments[: len(self.inputs)], arguments[len(self.inputs) :]
        with self.lock:
            found = next((x for x in self.variants if x.covers(tensors, sizes)), None)
            if found is None:
                self._forget(tensors)
                self.variants.insert(0, found := self._compile(tensors, sizes))
                if len(self.nodes) >= WORTH_COLLECTING:
                    gc.collect()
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
        placed = zip(
            [*self.inputs, *self.outputs], [*tensors, *map(traced, self.outputs)], strict=True
        )
        named = self.options.device_for({node.name: x.device for node, x in placed})
        device = settings.resolve(named).device
        self.calls.append(dict(zip(self.symbols, sizes, strict=True)))
        reach = dims.reach(device, self.placeholders.is_inference)
        chosen = Dims.of(self.symbols, self.inputs, self.calls, reach)
        while True:
            try:
                return _Variant(self, tensors, chosen, device)
            except RefusalError as refusal:
                if (narrower := chosen.narrowed_for(refusal.node)) is None:
                    raise
            except ShapeError:  # a value of snell's own may have too many elements to count
                if (narrower := chosen.shortened()) is None:
                    raise
            chosen = narrower


class _Variant:
    def __init__(
        self, segment: Segment, tensors: Sequence[torch.Tensor], chosen: Dims, device: str
    ) -> None:
        self.segment, self.sizes = segment, dims.Cover(chosen)
        self.weights, self.arguments = Frozen(), Arguments()
        graph, places = Graph(), {node: n for n, node in enumerate(segment.inputs)}

        def enter(node: fx.Node) -> Any:
            n, shape = places[node], translator.shape(traced(node))
            if n in segment.frozen and segment.is_fixed[n]:
                self.weights.add(n, tensors[n])
                return resident(functools.partial(graph.weight, node.name), tensors[n])
            is_parameter = node in segment.placeholders.parameters
            layout = self.arguments.add(n, node.name, tensors[n], segment.is_fixed[n], is_parameter)
            packed = layout.shape(shape) if layout else shape
            x = held(functools.partial(graph.input, node.name), packed, tensors[n])
            return layout.unpack(x, shape) if layout else x

        seed = functools.cache(lambda: graph.input("the seed", (), dtypes.i64))
        translator = Translator(chosen.declare(graph), enter, seed, graph.require)
        for node in segment.nodes:
            translator.add(node)

        self.overwritten: dict[fx.Node, int] = {}  # the place of the tensor that an output is
        for new, old in segment.placeholders.written.items():
            can_lend = device == "cpu" and is_plain(tensors[places[old]])
            if can_lend and graph._overwrite(translator[old], translator[new]):
                self.overwritten[new] = places[old]
        self.outputs = Outputs([x for x in segment.outputs if x not in self.overwritten], chosen)
        for node, order in self.outputs.orders.items():
            graph.output(node.name, as_pairs(translator[node].permute(order)))

        if segment.options.quant:
            quantise_products(graph, segment.options.quant)
        self.program = graph.compile(
            device=device, budget=segment.options.budget, threads=segment.options.threads
        )
        threads.share(self.program)
        self.is_random, used = translator.draws > 0, self.program._signatures["main"].dims
        self.dims = {name: place for name, place in self.sizes.places.items() if name in used}

    def covers(self, tensors: Sequence[torch.Tensor], sizes: Sequence[Any]) -> bool:
        return (
            self.sizes.holds(sizes)
            and self.arguments.fit(tensors)
            and self.weights.are_among(tensors)
        )

    def run(self, tensors: Sequence[torch.Tensor], sizes: Sequence[Any]) -> list[torch.Tensor]:
        arguments = self.arguments.by_name(tensors)
        arguments |= {name: sizes[place] for name, place in self.dims.items()}
        if self.is_random:
            arguments["the seed"] = torch.randint(LARGEST_SEED, (), device="cpu")
        found = self.outputs.tensors(self.program(**arguments), sizes)
        found |= {node: tensors[place] for node, place in self.overwritten.items()}
        return [found[node] for node in self.segment.outputs]
