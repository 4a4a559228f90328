"""From a PyTorch module whose weights are in files to a `Trace`."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensorMode
from torch.export.graph_signature import InputKind, OutputKind

from snell import Graph, ModelError, Tensor
from snell.interop.torch import export
from snell.interop.torch.kinds import element_type, held, resident
from snell.interop.torch.translate import Translator, origin, traced
from snell.ir.graph import CONTROL, Function, Node, Op
from snell.ir.symbolic import as_expr
from snell.models.stored import StoredTensor
from snell.models.traced.trace import Hole, Product, Routed, Rows, Trace
from snell.models.tracing.loading import InFile
from snell.models.tracing.rearranging import rearranged, rearranges
from snell.tensor import closing
from snell.tensor.base import ORIGIN

aten = torch.ops.aten
_PRODUCTS = aten.mm.default, aten.addmm.default, aten.bmm.default
_RANKINGS = aten.topk, aten.sort, aten.argsort, aten.argmax, aten.max


class Recorder(Translator):
    """Leaves a hole for each product with a weight, and for each look-up in one."""

    def __init__(
        self, sizes: Any, program: Any, inputs: Mapping[fx.Node, str], graph: Graph
    ) -> None:
        super().__init__(sizes, self._entered, _no_seed, graph.require)
        self.graph, self.inputs = graph, inputs
        self.held: dict[fx.Node, torch.Tensor] = {}  # the weights that aren't in files
        self.stored: dict[fx.Node, StoredTensor] = {}  # those that are, and their rearrangements
        self.routers = _ranked(program.graph)
        self._weights: dict[str, Tensor] = {}

    def _entered(self, node: fx.Node) -> Any:
        if node in self.inputs:
            make = functools.partial(self.graph.input, self.inputs[node])
            return held(make, self.shape(traced(node)), traced(node))
        if node in self.stored:
            return self._weight(self.stored[node]).to(element_type(traced(node)))
        if node not in self.held:
            raise NotImplementedError("it holds other graphs")
        if name := getattr(self.held[node], "lacking", None):
            raise ModelError(f"the checkpoint lacks the tensor {name}")
        return resident(Tensor._tensor, self.held[node])

    def _weight(self, stored: StoredTensor) -> Tensor:
        if stored.name not in self._weights:
            self._weights[stored.name] = self.graph.weight(stored.name, stored)
        return self._weights[stored.name]

    def add(self, node: fx.Node) -> None:
        token = ORIGIN.set(origin(node))
        try:
            if (found := self.taken_over(node)) is not None:
                self.values[node] = found
                return
        finally:
            ORIGIN.reset(token)
        super().add(node)
        self._follow(node)

    def _follow(self, node: fx.Node) -> None:
        operands = node.all_input_nodes
        if rearranges(node.target) and operands and all(x in self.stored for x in operands):
            look_up: Any = self.stored.__getitem__
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), look_up)
            found = rearranged(node.target, args, kwargs, traced(node))
            if isinstance(found, StoredTensor):
                self.stored[node] = found

    def taken_over(self, node: fx.Node) -> Tensor | None:
        args: Any = node.args
        if node.target is aten.embedding.default and args[0] in self.stored:
            return self.hole(Rows(self.stored[args[0]]), [self[args[1]]], node)
        if node.target not in _PRODUCTS or node.kwargs:
            return None
        *bias, left, right = args
        if right in self.stored and left not in self.stored:
            hole = Product(self.stored[right].transposed(), is_exact=node in self.routers)
            product = self.hole(hole, [self[left]], node)
            return product + self[bias[0]] if bias else product
        if node.target is aten.bmm.default:
            return self._routed(node, left, right)
        return None

    def _routed(self, node: fx.Node, left: fx.Node, right: fx.Node) -> Tensor | None:
        """A product of vectors and matrices that are picked from a stack, on either side."""
        for picked, vectors, dim in ((left, right, -1), (right, left, -2)):
            indexing: Any = picked.args
            is_pick = picked.target is aten.index.Tensor and len(indexing[1]) == 1
            if is_pick and indexing[0] in self.stored and self[vectors].shape[dim] == 1:
                stack, x = self.stored[indexing[0]], self[vectors].squeeze(dim)
                hole = Routed(stack if picked is left else stack.transposed())
                shape = x.shape[0], hole.matrix.shape[1]
                return self.hole(hole, [x, self[indexing[1][0]]], node, shape).unsqueeze(dim)
        return None

    def hole(
        self, hole: Hole, args: Sequence[Tensor], node: fx.Node, shape: Sequence[Any] | None = None
    ) -> Tensor:
        sizes = tuple(map(as_expr, self.shape(traced(node)) if shape is None else shape))
        return Tensor._make(Op.INPUT, args, sizes, element_type(traced(node)), [hole])


def _no_seed() -> Tensor:
    raise NotImplementedError("it draws random numbers")


def _ranked(graph: fx.Graph) -> set[fx.Node]:
    """The products whose results are ranked, as a router's are, with no other product between."""
    pending = [x for x in graph.nodes if getattr(x.target, "overloadpacket", None) in _RANKINGS]
    seen = set(pending)
    while pending:
        if (node := pending.pop()).target not in _PRODUCTS:
            pending += (fresh := set(node.all_input_nodes) - seen)
            seen |= fresh
    return {x for x in seen if x.target in _PRODUCTS}


def record(
    module: torch.nn.Module,
    inputs: Mapping[str, torch.Tensor],
    dims: Mapping[str, Mapping[int, Any]] = {},
    recorder: type[Recorder] = Recorder,
) -> Trace:
    """The module takes a dict of tensors, and gives one.

    `dims` has a `torch.export.Dim` for each size of an input that may vary. In the trace, each is
    named for the first size that it gives, as in `input_ids.1`.
    """
    weights: dict[str, torch.Tensor] = dict(module.named_parameters(remove_duplicate=False))
    weights |= dict(module.named_buffers(remove_duplicate=False))
    dynamic_shapes = ({name: dims.get(name) for name in inputs},)
    with _faked(module):
        program = export.exported(module, (dict(inputs),), {}, dynamic_shapes)
    signature, graph, nodes = program.graph_signature, Graph(), list(program.graph.nodes)
    specs = dict(zip(nodes, signature.input_specs, strict=False))
    arguments = (node for node, spec in specs.items() if spec.kind is InputKind.USER_INPUT)
    given = dict(zip(arguments, inputs, strict=True))
    translator = recorder(export.dims_of(graph, given, dynamic_shapes), program, given, graph)
    names: dict[int, str] = {}  # tied weights go by the first of theirs
    for node, spec in (x for x in specs.items() if x[0] not in given):
        tensor = weights[spec.target] if spec.target in weights else program.constants[spec.target]
        if isinstance(tensor, InFile):
            name = names.setdefault(id(tensor), spec.target.partition(".")[2])
            translator.stored[node] = tensor.stored.named(name)
        else:
            translator.held[node] = tensor
    export.assume(graph, given, translator.sizes)
    for node in (x for x in nodes if x.op == "call_function"):
        if export.needs_translating(node, translator.sizes):
            translator.add(node)
    outputs = iter(export.output_names(program.call_spec.out_spec))
    for spec, node in zip(signature.output_specs, nodes[-1].args[0], strict=True):
        if spec.kind is not OutputKind.USER_OUTPUT:
            raise ModelError(f"it writes to {spec.target}\n  {origin(node)}")
        graph.output(next(outputs), translator[node])
    return Trace(_closed(graph))


def _closed(graph: Graph) -> Function:
    """As a graph closes its own function, but that a hole is no input of the graph's."""
    roots = [*graph._outputs.values(), *graph._checks]
    old = closing.ancestry(roots)
    plain: dict[Node, Node] = {}  # without the formulas for gradients, which can't be pickled
    for x in old:
        args = tuple(plain[arg] for arg in x.args)
        plain[x] = Node(x.op, args, x.shape, x.dtype, x.attrs, x.origin)
    new = closing.distinct(list(plain.values()), map(plain.__getitem__, roots))
    nodes = tuple(dict.fromkeys(new.values()))
    for node in (x for x in nodes if x.op in CONTROL):
        raise ModelError(f"it has a loop or a branch on the values of tensors\n  {node.origin}")
    needs = [*(guard for node in old for guard in node.guards), *graph._guards]
    guards = tuple({guard.slack: guard for guard in needs}.values())
    outputs = {name: new[plain[node]] for name, node in graph._outputs.items()}
    return Function(nodes, outputs, {}, tuple(graph._dims.values()), guards)


@contextlib.contextmanager
def _faked(module: torch.nn.Module) -> Iterator[None]:
    """Meanwhile, its weights that are in files are tensors that PyTorch knows to have no values."""
    slots: list[Any] = [x for part in module.modules() for x in (part._parameters, part._buffers)]
    found = [(x, name, tensor) for x in slots for name, tensor in x.items()]
    fakes: dict[int, Any] = {}
    with FakeTensorMode():
        for slot, name, tensor in (x for x in found if isinstance(x[2], InFile)):
            fake = torch.empty(tensor.shape, dtype=tensor.dtype)
            if isinstance(tensor, torch.nn.Parameter):
                fake = torch.nn.Parameter(fake, requires_grad=False)
            slot[name] = fakes.setdefault(id(tensor), fake)
    try:
        yield
    finally:
        for slot, name, tensor in found:
            slot[name] = tensor
