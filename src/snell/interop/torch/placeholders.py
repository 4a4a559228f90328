"""What PyTorch knows of a graph's arguments: which are parameters, and which it writes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import fx
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput, PlainAOTInput

from snell.interop.torch.steps import is_given


@dataclass(frozen=True)
class Placeholders:
    is_inference: bool
    parameters: frozenset[fx.Node] = frozenset()  # and buffers, but for those that the graph writes
    frozen: frozenset[fx.Node] = frozenset()  # with the graph's constants
    written: Mapping[fx.Node, fx.Node] = field(default_factory=dict)  # by its new value

    @classmethod
    def in_training(cls, graph: fx.Graph) -> Self:
        return cls(False, frozen=frozenset(graph.find_nodes(op="get_attr")))

    @classmethod
    def in_inference(cls, graph: fx.Graph, passed: set[int], freeze: bool) -> Self:
        """`passed` has the places of Dynamo's arguments that are no module's."""
        known = torch._guards.TracingContext.get().fw_metadata
        assert known is not None
        nodes = graph.find_nodes(op="placeholder")
        steady = set(known.static_input_indices).difference(known.mutated_inp_runtime_indices)
        others = set(map(PlainAOTInput, passed))
        parameters = frozenset(
            x for n, x in enumerate(nodes) if n in steady and x.meta.get("desc") not in others
        )
        constants = frozenset(graph.find_nodes(op="get_attr"))
        frozen = constants | parameters if freeze else constants
        return cls(True, parameters, frozen, _written(graph, known))


def passed(module: fx.GraphModule) -> set[int]:
    """The places of the tensors that a caller passes. To PyTorch, one whose address is marked as
    static is like a parameter, but the next call may bring another, as it does a new KV cache."""
    found = set()
    for place, node in enumerate(module.graph.find_nodes(op="placeholder")):
        argument = node.meta.get("grapharg")
        is_argument = argument is not None and is_given(argument.source)
        if is_argument and not isinstance(argument.example, torch.nn.Parameter):
            found.add(place)
    return found


def _written(graph: fx.Graph, known: Any) -> dict[fx.Node, fx.Node]:
    """PyTorch copies each new value to its argument after the call, unless it is that tensor."""
    nodes, output = graph.find_nodes(op="placeholder"), graph.output_node()
    if len(nodes) != len(known.input_info) or "desc" not in output.meta:
        return {}
    values: Any = output.args[0]
    results = dict(zip(output.meta["desc"], values, strict=True))
    found = {}
    for node, facts in zip(nodes, known.input_info, strict=True):
        new = results.get(InputMutationAOTOutput(node.meta.get("desc")))
        if new is not None and not (facts.mutates_metadata or facts.mutates_storage_metadata):
            found[new] = node
    return found
