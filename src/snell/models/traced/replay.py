"""Builds a trace into a graph, with its weights in the number format that the user asked for."""

from collections.abc import Mapping, Sequence

from snell import ModelError, Tensor, nn
from snell.ir.graph import Node, Op
from snell.ir.symbolic import Size, Var
from snell.models.stored import StoredTensor
from snell.models.traced.trace import Hole, Product, Routed, Rows, Trace, guards_at, hole_of, remade
from snell.models.weights import Weights
from snell.tensor.base import ORIGIN


def replay(
    trace: Trace, weights: Weights, inputs: Mapping[str, Tensor], dims: Mapping[str, Size] = {}
) -> dict[str, Tensor]:
    """Its outputs. A dim of the trace's is given by name, unless it is a size of an input."""
    sizes = {dim: dims[dim.name] for dim in trace.function.dims if dim.name in dims}
    for name, node in trace.inputs.items():
        given = zip(node.shape, inputs[name].shape, strict=True)
        sizes |= {size.atom: x for size, x in given if isinstance(size.atom, Var)}
    built = Replay(trace, weights, sizes)
    built.values |= {node: inputs[name] for name, node in trace.inputs.items()}
    for node in trace.function.nodes:
        built.value(node)
    weights.graph._checks += [built.value(x)._node for x in trace.function.checks]
    return {name: built.value(node) for name, node in trace.function.outputs.items()}


class Replay:
    def __init__(self, trace: Trace, weights: Weights, sizes: Mapping[Var, Size]) -> None:
        self.weights, self.sizes = weights, sizes
        self.values: dict[Node, Tensor] = {}
        for guard in guards_at(trace.function, sizes):
            if guard.slack.hi < 0:
                raise ModelError(guard.message)
            weights.graph._guards.append(guard)

    def value(self, node: Node) -> Tensor:
        if node not in self.values:
            self.values[node] = self.made(node, [self.value(arg) for arg in node.args])
        return self.values[node]

    def made(self, node: Node, args: list[Tensor]) -> Tensor:
        if node.op is Op.WEIGHT and isinstance(node.attrs[1], StoredTensor):
            return self.weights.as_stored(node.attrs[1])
        if (hole := hole_of(node)) is None:
            return remade(node, args, self.sizes)
        token = ORIGIN.set(node.origin)
        try:
            return self.filled(hole, args)
        finally:
            ORIGIN.reset(token)

    def filled(self, hole: Hole, args: Sequence[Tensor]) -> Tensor:
        """The arguments may have more dims in front than they had in the trace."""
        weights = self.weights
        match hole, args:
            case Rows(matrix), [indices]:
                return nn.Embedding(weights.converted(matrix))(indices)
            case Product(matrix, is_exact), [x]:
                layer = weights.product(matrix, is_exact)
                if len(matrix.shape) > 2:
                    return layer(x)
                return layer(x.flatten(0, -2)).unflatten(0, x.shape[:-1])
            case Routed(matrix), [x, chosen]:
                each = chosen.shape[-1] if len(chosen._shape[-1].leaves) == 0 else 1
                routing = nn.Routing(chosen.reshape(-1, each), matrix.shape[0])
                tiles = routing.spread(x.reshape(-1, each, x.shape[-1]))
                answers = routing.collect(routing.linear(weights.converted(matrix))(tiles))
                return answers.reshape(*x.shape[:-1], -1)
        raise ModelError("only a language model's step can have a KV cache")
