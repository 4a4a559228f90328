"""A graph's interface in ONNX, and the file."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx
from onnx import NodeProto, ValueInfoProto, external_data_helper, helper

import snell
from snell.driver.saving import as_path
from snell.errors import ArgumentError, GraphError, ProgramFileError, UnsupportedError
from snell.ir import dtypes
from snell.ir.graph import Function, Node, Op
from snell.ir.rivals import resolved
from snell.onnx.export.functions import Translator, declared
from snell.onnx.export.values import Value
from snell.onnx.export.writer import OLDEST_OPSET, Writer, carrier, live
from snell.onnx.tables import NEWEST_OPSETS
from snell.store.cache import replacing
from snell.tensor.graph import Graph

AXES_AS_INPUT = 18  # the opset from which ReduceMax takes them so
MOST_WITHIN = 1800 << 20  # bytes of weights, beyond which they go to a file of their own


def save(graph: Graph, path: str | os.PathLike[str], opset: int | None) -> None:
    target, newest = as_path(path), NEWEST_OPSETS[""]
    if not isinstance(graph, Graph):
        raise ArgumentError(f"to_onnx takes a Graph, not {type(graph).__name__}")
    if opset is not None and (not isinstance(opset, int) or not OLDEST_OPSET <= opset <= newest):
        raise ArgumentError(f"the opset is from {OLDEST_OPSET} to {newest}, not {opset!r}")
    model = _model(resolved(graph._function(), {}), opset)
    try:
        _write(model, Path(os.path.realpath(target)))
    except OSError as error:
        raise ProgramFileError(f"{target} can't be saved: {error.strerror or error}") from None


def _write(model: onnx.ModelProto, target: Path) -> None:
    weights = model.graph.initializer
    with replacing(target) as partial:
        if sum(x.ByteSize() for x in weights) <= MOST_WITHIN:
            partial.write_bytes(model.SerializeToString())
            return
        beside = target.with_name(f"{target.name}.data")
        with replacing(beside) as data, data.open("xb") as file:
            for tensor in (x for x in weights if x.ByteSize() > 1024):
                external_data_helper.set_external_data(
                    tensor, beside.name, file.tell(), len(tensor.raw_data)
                )
                file.write(tensor.raw_data)
                tensor.ClearField("raw_data")
            partial.write_bytes(model.SerializeToString())


def _model(function: Function, opset: int | None) -> onnx.ModelProto:
    """A state is an input, and its update an output."""
    given = [*function.sources(Op.INPUT), *function.sources(Op.STATE)]
    taken = {x.name for x in given} | {x.name for x in function.dims}
    results = {}
    for name, node in (
        *function.outputs.items(),
        *((f"{x.name}_next", y) for x, y in function.updates.items()),
    ):
        while name in taken or not name:
            name += "_out"
        taken.add(name)
        results[name] = node
    if not results:
        raise GraphError("there is nothing to compute: a graph needs an output or an update")
    for node in (x for x in (*given, *results.values()) if x.dtype.is_field):
        raise UnsupportedError(f"an input or an output of {node.dtype} can't be written")
    write = Writer(taken)
    inputs = [declared(x.name, x.dtype, x.shape) for x in given] + _dims(write, function, given)
    sources = {x: Value.of(write.cast(x.name, x.dtype, carrier(x.dtype)), x.shape) for x in given}
    translator = Translator(write, function, sources)
    for name, node in results.items():
        value = write.cast(translator.whole(node), carrier(node.dtype), node.dtype)
        write.nodes.append(helper.make_node("Identity", [value], [name]))
    wanted = set(results)
    nodes = live(write.nodes, wanted)
    version = _version(write, opset)
    for node in (x for x in _all(nodes) if x.op_type == "ReduceMax" and version >= AXES_AS_INPUT):
        node.input.append(write.constant(list(node.attribute.pop().ints)))
        wanted.update(node.input)
    outputs = [declared(name, x.dtype, x.shape) for name, x in results.items()]
    graph = helper.make_graph(nodes, "main", inputs, outputs)
    imports = [helper.make_opsetid("", version)]
    model = helper.make_model(
        graph,
        opset_imports=imports,
        ir_version=helper.find_min_ir_version_for(imports),
        producer_name="snell",
        producer_version=snell.__version__,
    )
    for tensor in (x for x in write.constants if x.name in wanted):
        model.graph.initializer.add().CopyFrom(tensor)
    return model


def _dims(write: Writer, function: Function, given: Sequence[Node]) -> list[ValueInfoProto]:
    """Each is found from a size in which it is the only one left. Those that no size gives become
    inputs, which are returned."""
    sizes = [(x.name, axis, size) for x in given for axis, size in enumerate(x.shape)]
    inputs = []
    while missing := [dim for dim in function.dims if dim not in write.dims]:
        for name, axis, size in sizes:
            left = size.leaves.difference(write.dims)
            if len(left) == 1 and (stride := size.stride(dim := min(left))):
                own = write("Gather", write("Shape", name), write.constant([axis]))
                if size != dim.expr:
                    rest = write("Sub", own, write.sizes([size.substitute({dim: 0})]))
                    own = write("Div", rest, write.constant([stride]))
                write.dims[dim] = own
                break
        else:
            inputs.append(declared(missing[0].name, dtypes.i64, ()))
            write.dims[missing[0]] = write("Unsqueeze", missing[0].name, write.constant([0]))
    return inputs


def _all(nodes: Sequence[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        yield from (x for own in node.attribute if own.HasField("g") for x in _all(own.g.node))


def _version(write: Writer, asked: int | None) -> int:
    least = max([OLDEST_OPSET, *write.needs])
    if asked is not None and asked < least:
        raise UnsupportedError(f"the graph has {write.needs[least]}, which needs opset {least}")
    return asked or least
