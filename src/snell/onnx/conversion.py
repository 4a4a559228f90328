"""A model as one graph, for all sizes within the ranges of its dims."""

from collections.abc import Mapping

from snell.errors import ArgumentError, UnsupportedError
from snell.ir.symbolic import Expr, Var, as_expr
from snell.onnx import elements, stages, tables
from snell.onnx.files import reading
from snell.onnx.files.model import Model, Port
from snell.onnx.sizes.dims import Dims
from snell.onnx.stages import Held, Start
from snell.onnx.values import Value
from snell.tensor.graph import LARGEST_DIM, Graph

Ranges = Mapping[str, int | tuple[int, int]]
LEADING_MAXIMUM = 1 << 10  # by default, of the first of several dims of an input
GENERIC = 211  # an example from which a size differs by no likely constant
NOT_IN_A_SESSION = "snell.onnx.InferenceSession can run it"


def graph_of(source: reading.Source, ranges: Ranges, largest: int = stages.LARGEST_VALUE) -> Graph:
    """Default maxima are lowered until no value has over `largest` bytes."""
    model = reading.read(source)
    tables.require_known(model)
    _require_tensors(model)
    bounds = _bounds(model, ranges)

    def scope(dims: Dims) -> dict[str, Value]:
        return {port.name: _held(model, port, dims, bounds) for port in model.inputs}

    body = model.body
    stage = stages.translate(Start(body.operations, body.outputs, scope, largest=largest), None)
    for operation, _ in stage.translation.questions.values():
        raise UnsupportedError(
            f"in {model.title}, a size of {operation.title}, {operation.operator}, depends on the"
            f" values of the inputs, so the model isn't one graph: {NOT_IN_A_SESSION}"
        )
    graph = stage.graph
    graph._guards += stage.dims.guards
    for port, name in zip(model.outputs, body.outputs, strict=True):
        if port.name not in graph._outputs:
            graph.output(port.name, stage.scope[name])
    return graph


def dim_name(model: Model, port: Port, axis: int) -> str:
    """One that the file leaves open gets a name from its place."""
    size = (port.shape or ())[axis]
    name = size if isinstance(size, str) else f"{port.name}_{axis}"
    while any(name == x.name for x in model.inputs):
        name += "_size"
    return name


def _require_tensors(model: Model) -> None:
    for port in (*model.inputs, *model.outputs):
        if not port.type.startswith("tensor") or port.element in elements.NARROW:
            raise UnsupportedError(
                f"{port.name!r:.200} of {model.title} is a {port.type}, which a graph can't take or"
                f" give: {NOT_IN_A_SESSION}"
            )
    for port in (x for x in model.inputs if x.shape is None):
        raise UnsupportedError(
            f"{model.title} gives its input {port.name!r:.200} no shape: {NOT_IN_A_SESSION}"
        )


def _bounds(model: Model, ranges: Ranges) -> dict[str, tuple[int, int]]:
    places = ((x, n) for x in model.inputs for n, size in enumerate(x.shape or ()))
    names = {dim_name(model, x, n) for x, n in places if not isinstance((x.shape or ())[n], int)}
    found = {}
    for name, given in ranges.items():
        if name not in names:
            raise ArgumentError(f"{model.title} has no dim {name!r}, only {sorted(names)}")
        pair = given if isinstance(given, tuple | list) else (given, given)
        are_whole = len(pair) == 2 and all(isinstance(x, int) for x in pair)
        if not are_whole or not 0 <= pair[0] <= pair[1] <= LARGEST_DIM:
            raise ArgumentError(f"the dim {name} takes a size or a pair (min, max), not {given!r}")
        found[name] = pair[0], pair[1]
    return found


def _held(model: Model, port: Port, dims: Dims, bounds: Mapping[str, tuple[int, int]]) -> Held:
    declared, shape = port.shape or (), list[Expr]()
    for axis, size in enumerate(declared):
        if isinstance(size, int):
            shape.append(as_expr(size))
            continue
        name, example = dim_name(model, port, axis), GENERIC + 26 * len(dims.examples)
        is_leading = axis == 0 and len(declared) > 1
        if name in bounds:
            shape.append(dims.new(name, *bounds[name], example))
        else:
            high = LEADING_MAXIMUM if is_leading else stages.LEAST_MAXIMUM
            shape.append(dims.new(name, 1, high, example, floor=1))
        if is_leading and isinstance(dim := shape[-1].atom, Var):
            dims.leading.add(dim)
    return Held(port.name, tuple(shape), elements.dtype(port.element))
