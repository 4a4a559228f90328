"""What a forward pass saves for its backward pass. snell chooses, and PyTorch cuts the graph."""

import math
import operator
from functools import partial
from typing import Any

import torch
from functorch.compile import min_cut_rematerialization_partition
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from snell.compiler.graph.heuristics import oversized
from snell.compiler.graph.rematerialise import Price, keep_price, repeat_price, repeated
from snell.interop.torch import draws, symbols
from snell.interop.torch.kinds import held
from snell.interop.torch.translate import RefusalError, Translator, is_assertion, is_view, traced
from snell.ir import dtypes
from snell.ir.graph import Node
from snell.tensor.complex.parts import parts_of
from snell.tensor.graph import Graph


def partition_joint(
    joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, may_fall_back: bool, **rest: Any
) -> Any:
    forward = _forward(joint.graph, num_fwd_outputs)
    prices = _prices(forward, may_fall_back)
    readers = (x for x in joint.graph.nodes if x not in prices and x.op != "output")
    readers = (x for x in readers if not symbols.is_number(traced(x)) and not is_assertion(x))
    wanted = dict.fromkeys(x for node in readers for x in node.all_input_nodes if x in prices)
    again = repeated(prices, wanted)
    for node in (x for x in prices if x.op == "call_function"):
        if node in again:  # a choice of the user's own, by `torch.utils.checkpoint`, stands
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
        elif prices[node].keep < math.inf and (node in wanted or again.intersection(node.users)):
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
    cut = partial(
        min_cut_rematerialization_partition, joint, inputs, num_fwd_outputs=num_fwd_outputs, **rest
    )
    passes = draws.cut_apart(joint, cut)
    _check_once(*passes)
    return passes


def _check_once(forward: fx.GraphModule, backward: fx.GraphModule) -> None:
    """PyTorch repeats an assertion in the backward pass, if what was saved allows for that."""
    made = {x.name for x in forward.graph.nodes if is_assertion(x)}
    for node in [x for x in backward.graph.nodes if is_assertion(x) and x.name in made]:
        backward.graph.erase_node(node)
    if made:
        backward.graph.eliminate_dead_code()
        backward.recompile()


def _forward(graph: fx.Graph, count: int) -> list[fx.Node]:
    """The tensors, and lists of them, that the forward pass's results need or bring along."""
    live = set(torch.utils._pytree.tree_leaves(graph.output_node().args)[:count])
    assertions = filter(is_assertion, graph.nodes)
    live.update(x for x in assertions if x.meta.get("partitioner_tag") != "is_backward")
    for node in reversed(graph.nodes):
        live.update(node.all_input_nodes if node in live else ())
    live.update(x for x in graph.nodes if x.target is operator.getitem and x.args[0] in live)
    return [x for x in graph.nodes if x in live and _tensors(traced(x))]


def _tensors(value: Any) -> list[Any]:
    return [x for x in torch.utils._pytree.tree_leaves(value) if isinstance(x, torch.Tensor)]


def _prices(forward: list[fx.Node], may_fall_back: bool) -> dict[fx.Node, Price[fx.Node]]:
    """From a trial translation, at the sizes that were traced."""
    graph, sizes = Graph(), dict[symbols.Symbol, Any]()
    seed = graph.input("seed", (), dtypes.i64)

    def blank(node: fx.Node) -> Any:
        if not isinstance(value := traced(node), torch.Tensor):
            raise NotImplementedError
        return held(partial(graph.input, f"of {node.name}"), trial.shape(value), value)

    trial = Translator(sizes, blank, lambda: seed, may_fall_back=may_fall_back)
    order: dict[Node, None] = {}
    work: dict[fx.Node, float] = {}
    for node in forward:
        for x in (node, *node.all_input_nodes):
            sizes |= {s: symbols.example(s, known) for s, known in symbols.free(traced(x)).items()}
        work[node] = math.inf
        try:
            if node.op == "call_function":
                trial.add(node)
                fresh = _unseen(trial.values[node], order)
                if not draws.is_random(node):
                    work[node] = sum(repeat_price(x) for x in fresh if x.args)
        except (RefusalError, NotImplementedError):
            trial.values.pop(node, None)
    large = oversized(list(order))

    def price(node: fx.Node) -> Price[fx.Node]:
        args = [x for x in node.all_input_nodes if x in work]
        made, value = trial.values.get(node), traced(node)
        if is_view(node):
            return Price(args, math.inf, 0)
        if not isinstance(value, torch.Tensor):  # several results, which are kept one by one
            return Price(args, math.inf, work[node])
        if node.op != "call_function" or made is None:
            return Price(args, 0, math.inf)
        return Price(args, sum(keep_price(x, x in large) for x in _nodes(made)), work[node])

    return {node: price(node) for node in forward}


def _nodes(values: Any) -> list[Node]:
    """Those of these tensors. A complex one has two."""
    tensors = torch.utils._pytree.tree_leaves(values)
    return [part._node for x in tensors for part in parts_of(x) if part is not None]


def _unseen(values: Any, seen: dict[Node, None]) -> list[Node]:
    """The nodes behind these tensors that are new. They join `seen`, each after its arguments."""
    found, pending = set[Node](), _nodes(values)
    while pending:
        if (node := pending.pop()) not in seen and node not in found:
            found.add(node)
            pending += node.args
    seen |= dict.fromkeys(fresh := sorted(found, key=lambda x: x.serial))
    return fresh
