"""A PyTorch module as a `Graph`, through `torch.export`."""

import functools
import inspect
import itertools
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import astuple
from typing import Any, cast

import torch
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from snell.errors import ArgumentError, ModelError, UnsupportedError
from snell.interop.torch import assertions, ones, symbols, tables, tracing
from snell.interop.torch.kinds import held, resident
from snell.interop.torch.loops import control, recurrent
from snell.interop.torch.translate import Translator, is_assertion, is_check, traced
from snell.ir import dtypes
from snell.ir.graph import Guard
from snell.ir.symbolic import as_expr
from snell.tensor.complex.parts import is_complex
from snell.tensor.complex_numbers import as_pairs
from snell.tensor.graph import Graph

HEADROOM, LEAST_LIMIT = 8, 4096  # of a dim with no maximum: times its example, and at least


def export(model: Any, inputs: Any, dynamic_shapes: Any, state: Collection[str]) -> Graph:
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(inputs, Mapping):
        args, kwargs = (), dict(inputs)
    else:
        args, kwargs = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}
    program = exported(model, args, kwargs, dynamic_shapes)
    control.forget_unread_numbers(program.graph)
    signature, graph, nodes = program.graph_signature, Graph(), list(program.graph.nodes)
    specs = dict(zip(nodes, signature.input_specs, strict=False))
    results = list(zip(signature.output_specs, nodes[-1].args[0], strict=True))
    stored = {**program.state_dict, **program.constants}
    changing = {spec.target for spec, _ in results if spec.kind is not OutputKind.USER_OUTPUT}
    for name in sorted(set(state) - stored.keys()):
        raise ArgumentError(f"state names {name!r}, and the model has no such buffer")
    arguments = (node for node, spec in specs.items() if spec.kind is InputKind.USER_INPUT)
    given = dict(zip(arguments, _input_names(model, args, kwargs), strict=True))
    sources: dict[int, Any] = {}

    def enter(node: fx.Node) -> Any:
        if node not in specs:
            raise NotImplementedError("it holds other graphs")
        if node in given:
            make = functools.partial(graph.input, given[node])
            return held(make, translator.shape(traced(node)), traced(node))
        tensor = stored[name := specs[node].target]
        if id(tensor) not in sources:  # tied weights are kept once
            source = graph.state if name in changing or name in state else graph.weight
            sources[id(tensor)] = resident(functools.partial(source, name), tensor)
        return sources[id(tensor)]

    seed = functools.cache(lambda: graph.input("seed", (), dtypes.i64))
    translator = Translator(dims_of(graph, given, dynamic_shapes), enter, seed, graph.require)
    assume(graph, given, translator.sizes)
    _refuse_ones(graph, ones.Trial(model, (args, kwargs), program), translator.sizes)
    for node in (x for x in given if isinstance(traced(x), torch.Tensor)):
        translator[node]
    for node in (x for x in nodes if x.op == "call_function"):
        if needs_translating(node, translator.sizes):
            translator.add(node)

    names = iter(output_names(program.call_spec.out_spec))
    written = {spec.target: node for node, spec in specs.items()}
    for spec, node in results:
        value = as_pairs(translator[node]) if isinstance(node, fx.Node) else node
        if spec.kind is OutputKind.USER_INPUT_MUTATION:
            graph.output(next(x for node, x in given.items() if node.name == spec.target), value)
        elif spec.kind is not OutputKind.USER_OUTPUT:
            old = translator[written[spec.target]]
            graph.update(old._interleaved if is_complex(old) else old, value)
        elif (name := next(names)) and value is not None:
            if isinstance(value, str):
                raise ModelError(f"the model's result {name!r} is a string, not a tensor")
            graph.output(name, value)
    return graph


def needs_translating(node: fx.Node, dims: Mapping[symbols.Symbol, Any]) -> bool:
    """Sizes don't, nor what is asserted about them, which is among the trace's assumptions."""
    if is_check(node):
        return is_assertion(node)
    if symbols.is_number(traced(node)):
        is_item = node.target in assertions.ITEMS
        return is_item or bool(symbols.free(traced(node)).keys() - dims.keys())
    return True


def exported(model: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> Any:
    tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    try:
        if len(set(tensors)) < len(tensors):  # PyTorch would read only one of the two arguments
            if isinstance(dynamic_shapes, torch.export.ShapesCollection):
                dynamic_shapes = cast(Any, dynamic_shapes).dynamic_shapes(model, args, kwargs)
            args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        # These are about PyTorch's own code: what it has deprecated, and its recurrent layers.
        with torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            warnings.filterwarnings("ignore", r"The tensor attributes \S+\._flat_weights")
            with tracing.AsInEager():
                with assertions.Deferred(), recurrent.AsScans():
                    program = torch.export.export(
                        model, args, kwargs, dynamic_shapes=dynamic_shapes
                    )
                tracing.rewrite(program.graph_module)
                return program.run_decompositions(dict(tables.decompositions()))
    except Exception as error:
        raise ModelError(f"torch.export can't trace {type(model).__name__}: {error}") from error


def dims_of(
    graph: Graph, inputs: Mapping[fx.Node, str], requested: Any
) -> dict[symbols.Symbol, Any]:
    """Named for the first size that each one gives, as in `input_ids.1`."""
    # PyTorch traces as if sizes were 2 or more, and lets 1 pass too.
    least = 2 if any(getattr(x, "min", None) == 2 for x in pytree.tree_leaves(requested)) else 1
    sizes: list[tuple[Any, str]] = []
    for node, name in inputs.items():
        if isinstance(value := traced(node), torch.Tensor):
            sizes += [(size, f"{name}.{place}") for place, size in enumerate(value.shape)]
        else:
            sizes.append((value, name))
    dims = {}
    for size, name in sorted(sizes, key=lambda x: not symbols.is_symbol(x[0])):
        for symbol, known in symbols.free(size).items():
            if symbol not in dims:
                low, high = symbols.bounds(symbol, known)
                limit = max(HEADROOM * symbols.example(symbol, known), LEAST_LIMIT)
                dims[symbol] = graph.dim(
                    name if symbols.is_symbol(size) else f"root of {name}",
                    min=int(low) if low > 2 else least,
                    max=int(high) if high < 2**40 else limit,
                )
    return dims


def assume(graph: Graph, inputs: Iterable[fx.Node], dims: Mapping[symbols.Symbol, Any]) -> None:
    """A call is refused if its sizes would have taken the module down another path."""
    names = {symbol: type(symbol)(str(dim)) for symbol, dim in dims.items()}
    for known in set(symbols.free([traced(node) for node in inputs]).values()):
        for condition in symbols.assumptions(known):
            if condition.free_symbols and condition.free_symbols <= dims.keys():
                problem = f"the model was traced for sizes with {condition.xreplace(names)}"
                try:
                    graph._guards.append(Guard(symbols.slack(condition, dims), problem))
                except NotImplementedError:
                    raise UnsupportedError(f"{problem}, which snell can't check") from None


def _refuse_ones(graph: Graph, trial: ones.Trial, dims: Mapping[symbols.Symbol, Any]) -> None:
    """Likewise for sizes of 1, about which a trace assumes nothing."""
    for group in trial.departures(tuple(x for x, dim in dims.items() if dim.lo == 1)):
        names = " and ".join(str(dims[x]) for x in group)
        problem = f"the model does something else at size 1 of {names}: export it for that apart"
        graph._guards.append(Guard(as_expr(sum(dims[x] - 1 for x in group)) - 1, problem))


def _input_names(model: torch.nn.Module, args: Any, kwargs: Any) -> list[str]:
    """The parameter, keys and positions that lead to each argument, as in `x` and `pair.0`."""
    places = inspect.signature(model.forward).bind_partial(*range(len(args))).arguments
    names = {at: [name, *steps] for name, x in places.items() for steps, at in _leaves(x)}
    return [
        ".".join(map(str, steps[1:] if steps[0] else [*names[steps[1]], *steps[2:]]))
        for steps, _ in _leaves((args, kwargs))
    ]


def output_names(structure: Any) -> list[str]:
    """Likewise for each result, as in `logits` and `output.0`."""
    return [
        ".".join(map(str, steps if steps and isinstance(steps[0], str) else ["output", *steps]))
        for steps, _ in _leaves(pytree.tree_unflatten([0] * structure.num_leaves, structure))
    ]


def _leaves(tree: Any) -> Iterator[tuple[list[Any], Any]]:
    """Each with its path. A container that tells PyTorch no keys, as diffusers' do, has its own."""
    if (kind := pytree.SUPPORTED_NODES.get(pytree._get_node_type(tree))) is None:
        yield [], tree
        return
    if kind.flatten_with_keys_fn:
        children = [
            (astuple(cast(Any, key))[0], x) for key, x in kind.flatten_with_keys_fn(tree)[0]
        ]
    else:
        keys = tree if isinstance(tree, Mapping) else itertools.count()
        children = list(zip(keys, kind.flatten_fn(tree)[0], strict=False))
    for key, child in children:
        yield from (([key, *path], leaf) for path, leaf in _leaves(child))
