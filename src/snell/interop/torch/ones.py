"""Finds the dims at whose size of 1 a module does something else than its trace.

PyTorch traces as if every dynamic size were 2 or more, and so records no test for 1, as in
`if x.shape[0] == 1` or `x.squeeze()`. The module and the trace are therefore both run at that size.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from snell.interop.torch import symbols
from snell.interop.torch.translate import traced
from snell.runtime import arrays

# Of a result's norm, by the bytes of the narrowest float. Decompositions round otherwise.
TOLERANCES = {2: 5e-2, 4: 1e-3, 8: 1e-6}
Dims = tuple[symbols.Symbol, ...]


class _AsTraced(fx.Interpreter):
    """Each tensor keeps the dims that it was traced with, as it does in a program."""

    def __init__(self, module: fx.GraphModule, sizes: Any) -> None:
        super().__init__(module)
        self.sizes = sizes

    def run_node(self, n: fx.Node) -> Any:
        result, expected = super().run_node(n), traced(n)
        if isinstance(expected, torch.Tensor) and result.ndim != expected.ndim:
            return result.reshape([symbols.value(size, self.sizes) for size in expected.shape])
        return result


class Trial:
    def __init__(self, model: torch.nn.Module, arguments: Any, program: Any) -> None:
        self.model, self.arguments, self.program = model, arguments, program
        self.specs = program.graph_signature.input_specs
        self.stored = {**program.state_dict, **program.constants}
        inputs = zip(program.graph.find_nodes(op="placeholder"), self.specs, strict=True)
        self.given = [traced(node) for node, spec in inputs if spec.kind is InputKind.USER_INPUT]
        self.examples = {x: symbols.example(x, env) for x, env in symbols.free(self.given).items()}
        values = pytree.tree_leaves([traced(node) for node in program.graph.nodes])
        floats = (x for x in values if isinstance(x, torch.Tensor) and x.is_floating_point())
        self.tolerance = TOLERANCES[max(min((x.itemsize for x in floats), default=8), 2)]

    def departures(self, dims: Dims) -> list[Dims]:
        """Each of these dims that can't be 1, or else all of them, if they can't be so at once."""
        found: list[Dims] = [(dim,) for dim in dims if self._departs((dim,))]
        return [dims] if not found and len(dims) > 1 and self._departs(dims) else found

    def _departs(self, dims: Dims) -> bool:
        """A difference that there is at 2 as well has another cause, such as random numbers."""
        return self._differs(dict.fromkeys(dims, 1)) and not self._differs(dict.fromkeys(dims, 2))

    def _differs(self, sizes: dict[symbols.Symbol, int]) -> bool:
        sizes = self.examples | sizes
        ours = self._outcome(partial(self._run_trace, sizes), sizes)
        if ours is None:
            return False
        theirs = self._outcome(self._run_module, sizes)
        return theirs is None or len(ours) != len(theirs) or not all(map(self._agree, ours, theirs))

    def _outcome(self, run: Callable[[list[Any]], Any], sizes: Any) -> list[torch.Tensor] | None:
        """The results, unless it raises."""
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                pairs = zip(pytree.tree_leaves(self.arguments), self.given, strict=True)
                results = run([_resized(*pair, sizes) for pair in pairs])
                return [torch.as_tensor(x) for x in pytree.tree_leaves(results) if x is not None]
        except Exception:
            return None

    def _run_trace(self, sizes: Any, leaves: list[Any]) -> list[Any]:
        given = iter(leaves)
        inputs = [
            next(given) if spec.kind is InputKind.USER_INPUT else self.stored[spec.target]
            for spec in self.specs
        ]
        specs = self.program.graph_signature.output_specs
        results = zip(_AsTraced(self.program.graph_module, sizes).run(*inputs), specs, strict=True)
        return [x for x, spec in results if spec.kind is OutputKind.USER_OUTPUT]

    def _run_module(self, leaves: list[Any]) -> Any:
        """A copy of it, since it may write its buffers. The copy shares the parameters."""
        written = self.program.graph_signature.parameters_to_mutate.values()
        shared = {id(x): x for name, x in self.model.named_parameters() if name not in written}
        args, kwargs = pytree.tree_unflatten(leaves, pytree.tree_structure(self.arguments))
        return copy.deepcopy(self.model, shared)(*args, **kwargs)

    def _agree(self, ours: torch.Tensor, theirs: torch.Tensor) -> bool:
        if ours.is_complex() and theirs.is_complex():
            ours, theirs = map(arrays.to_pairs, (ours, theirs))
        if ours.shape != theirs.shape or not theirs.is_floating_point():
            return ours.equal(theirs)
        a, b = (x.double().nan_to_num(0, 0, 0) for x in (ours, theirs))
        return bool((a - b).norm() <= self.tolerance * b.norm())


def _resized(example: Any, value: Any, sizes: Any) -> Any:
    """Floats are stirred, since two paths may well agree on an example of zeros or ones."""
    if not isinstance(example, torch.Tensor):
        return symbols.value(value, sizes) if isinstance(value, symbols.SYMBOLIC) else example
    shape: Sequence[int] = [symbols.value(size, sizes) for size in value.shape]
    x = example[tuple(slice(size) for size in shape)].clone(memory_format=torch.contiguous_format)
    return x * 0.75 + torch.rand(shape, device="cpu").to(x) / 4 if x.is_floating_point() else x
