"""Has Dynamo trace a *step* for any size from its first call on.

A step is a function that keeps tensors in an object that it is given, as a decoder does in its KV
cache. Its sizes will change, and Dynamo would learn that of one size after another, with a new
trace and a stall for each. So they are entered in Dynamo's record of the sizes that it has seen
change, which holds for this function alone.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._dynamo import pgo
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.source import AttrSource, is_from_local_source
from torch._dynamo.symbolic_convert import tls
from torch._dynamo.variables import TensorVariable
from torch._guards import Source

from snell.interop.torch import symbols

LEAST_RANK = 2  # of a tensor that makes a step. Counters and running totals have less


def retrace_for_any_size(module: fx.GraphModule) -> None:
    """Raises what makes Dynamo begin again, if the graph is a step that has fixed sizes."""
    tracer = getattr(tls, "current_tx", None)
    may_change = torch._dynamo.config.automatic_dynamic_shapes  # not with `dynamic=False`
    if tracer is None or not may_change or torch.is_grad_enabled():
        return
    arguments = {
        node: node.meta["grapharg"].source
        for node in module.graph.find_nodes(op="placeholder")
        if "grapharg" in node.meta and is_given(node.meta["grapharg"].source)
    }
    holders = {x.name for x in (*_assigned(tracer), *_written(arguments))}
    if not holders:
        return
    seen = pgo.get_code_state()[pgo.CodeId.make(tracer.f_code, tracer.closure)].automatic_dynamic
    tensors = [x.name for node, x in arguments.items() if _has_fixed_sizes(node)]
    sizes = [seen[x] for x in tensors if x in seen and seen[x].size is not pgo.auto_dynamic]
    attributes = [entry for name, entry in seen.items() if name.rpartition(".")[0] in holders]
    numbers = [entry for entry in attributes if isinstance(entry.scalar, int)]
    for entry in sizes:
        entry.size = pgo.auto_dynamic
    for entry in numbers:  # such as a capacity
        entry.scalar = pgo.auto_dynamic
    if sizes or numbers:
        tracer.speculation_log.clear()  # the new trace may take another path
        # It is the one kind of restart that Dynamo lets a back end ask for.
        raise TensorifyScalarRestartAnalysis(restart_reason="the sizes of a step will change")


def is_given(source: Source | None) -> bool:
    """Whether it is reached from the function's arguments, and not through a module."""
    if source is None or not is_from_local_source(source):
        return False
    kind = source.guard_source
    return not (kind.is_specialized_nn_module() or kind.is_unspecialized_nn_module())


def _assigned(tracer: Any) -> Iterator[Source]:
    """The objects that get a tensor as an attribute."""
    for holder, attributes in tracer.output.side_effects.store_attr_mutations.items():
        tensors = (x for x in attributes.values() if type(x) is TensorVariable)
        if is_given(holder.source) and any(x.ndim >= LEAST_RANK for x in tensors):
            yield holder.source


def _written(arguments: dict[fx.Node, Source]) -> Iterator[Source]:
    """The objects with an attribute that is written in place."""
    for node, source in arguments.items():
        is_written = any(_writes(user) and user.args[0] is node for user in node.users)
        if is_written and isinstance(source, AttrSource) and len(_shape(node)) >= LEAST_RANK:
            yield source.base


def _writes(node: fx.Node) -> bool:
    is_in_place = node.op == "call_method" and str(node.target).endswith("_")
    return is_in_place or node.target is operator.setitem


def _shape(node: fx.Node) -> tuple[Any, ...]:
    return tuple(getattr(node.meta.get("example_value"), "shape", ()))


def _has_fixed_sizes(node: fx.Node) -> bool:
    """If one size is a symbol, Dynamo has been told which of them change. It fixes any 0 or 1."""
    return not symbols.free(_shape(node)) and any(size > 1 for size in _shape(node))
