"""Keeps random numbers right while PyTorch cuts a joint graph into its forward and backward pass.

The cut merges equal calls of most random operators, and may repeat any of them in the backward
pass. So while it is made, each is a function of its own, of a seed that is an input. One that ends
up in both passes stays so, and draws the same numbers twice. The others become operators again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_leaves

from snell.interop.torch import tables

LARGEST_SEED = 1 << 62
Passes = tuple[fx.GraphModule, fx.GraphModule]


class Draw:
    """A random operator, which takes a seed before its own arguments."""

    def __init__(self, op: Any, number: int, device: torch.device) -> None:
        self.op, self.number, self.device = op, number, device
        self.__name__ = f"draw_{number}"

    def __call__(self, seed: torch.Tensor | None, /, *args: Any, **kwargs: Any) -> Any:
        """For an operator that falls back. PyTorch's generator is left as it was."""
        if seed is None or is_fake(seed):
            return self.op(*args, **kwargs)
        generator = torch.default_generator
        if self.device.type == "cuda":
            generator = torch.cuda.default_generators[self.device.index or 0]
        state = generator.get_state()
        try:
            generator.manual_seed(int(seed) + self.number)
            return self.op(*args, **kwargs)
        finally:
            generator.set_state(state)


def is_random(node: fx.Node) -> bool:
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_tagged or _takes_a_seed(node.target)


def _takes_a_seed(op: Any) -> bool:
    entry = tables.find(op)
    return entry is not None and "seed" in entry.extras


def cut_apart(joint: fx.GraphModule, cut: Callable[[], Passes]) -> Passes:
    nodes = list(filter(is_random, joint.graph.nodes))
    if not nodes:
        return cut()
    seed = _seed_input(joint.graph)
    for number, node in enumerate(nodes, 1):
        # Fused attention is tagged as random, and snell computes it only where it isn't.
        is_seeded = _takes_a_seed(node.target) or not tables.find(node.target)
        first = next(x for x in tree_leaves(node.meta["val"]) if isinstance(x, torch.Tensor))
        node.target = Draw(node.target, number, first.device)
        node.args = seed if is_seeded else None, *node.args
    forward, backward = cut()
    repeated = _draws(forward).keys() & _draws(backward).keys()
    for module in (forward, backward):
        for draw, node in _draws(module).items():
            if draw not in repeated or node.args[0] is None:
                node.target, node.args = draw.op, node.args[1:]
    _draw_seed(forward.graph, seed.name)
    forward.recompile()
    backward.recompile()
    return forward, backward


def _draws(module: fx.GraphModule) -> dict[Draw, fx.Node]:
    return {node.target: node for node in module.graph.nodes if isinstance(node.target, Draw)}


def _seed_input(graph: fx.Graph) -> fx.Node:
    """It follows the other inputs, which are known by their places."""
    mode = detect_fake_mode()
    assert mode is not None
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]), mode:
        seed = graph.placeholder("seed_of_draws")
        seed.meta["val"] = torch.empty((), dtype=torch.int64, device="cpu")
    return seed


def _draw_seed(graph: fx.Graph, name: str) -> None:
    """The forward pass draws the seed that it seemed to be given."""
    inputs = graph.find_nodes(op="placeholder")
    (given,) = (x for x in inputs if x.name == name)
    if given.users:
        with graph.inserting_after(inputs[-1]):
            randint = torch.ops.aten.randint.default
            drawn = graph.call_function(
                randint, (LARGEST_SEED, []), {"device": torch.device("cpu")}
            )
        drawn.meta["val"] = given.meta["val"]
        given.replace_all_uses_with(drawn)
    graph.erase_node(given)
