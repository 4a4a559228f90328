"""From a file to a `Model`."""

import contextlib
import graphlib
import itertools
import os
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TypeProto, ValueInfoProto

from snell.errors import ArgumentError, ModelError
from snell.onnx import elements
from snell.onnx.files.model import ABSENT, CALL, CONSTANT, Body, Model, Operation, Port, Stored
from snell.onnx.files.tensors import Tensors

Source = str | os.PathLike[str] | bytes
LARGEST_FILE = (1 << 31) - 1  # bytes: protobuf's limit. A larger model has external data
MOST_OPERATIONS = 1 << 20  # with each call of a function written out
DEEPEST = 50  # subgraphs and functions within each other


def read(source: Source) -> Model:
    if isinstance(source, bytes | bytearray | memoryview):
        title, file = "the model", None
    elif isinstance(source, str | os.PathLike):
        title, file = str(source), Path(source).expanduser()
    else:
        raise ArgumentError(f"a model is a path or bytes, not {type(source).__name__}")
    try:
        return _model(_parsed(_bytes(file) if file else bytes(source)), title, file)  # type: ignore[arg-type]
    except OSError as error:
        raise ModelError(f"{title} can't be read: {error.strerror or error}") from None
    except ModelError as error:
        raise ModelError(f"{title} can't be loaded: {error}") from None


def _bytes(file: Path) -> bytes:
    if file.exists() and not file.is_file():
        raise ModelError("it isn't a regular file")
    if file.stat().st_size > LARGEST_FILE:
        raise ModelError("it is over 2 GiB, which no ONNX file is")
    return file.read_bytes()


def _parsed(data: bytes) -> onnx.ModelProto:
    if data.startswith(b"version https://git-lfs"):
        raise ModelError("it is a Git LFS pointer, and not the model: run `git lfs pull`")
    with contextlib.suppress(DecodeError):
        model: onnx.ModelProto = onnx.ModelProto.FromString(data)
        if model.graph.output and model.opset_import:
            return model
    raise ModelError("it is truncated, or isn't an ONNX file" if data else "it is empty")


def _model(proto: onnx.ModelProto, title: str, file: Path | None) -> Model:
    graph, reader = proto.graph, Reader(Tensors(file), proto.functions)
    place = Operation("", (), (), opsets=opsets_of(proto), file=file.name if file else "model")
    body = reader.graph(graph, ChainMap(), place, {})
    stored = {x.name for x in (*graph.initializer, *(x.values for x in graph.sparse_initializer))}
    inputs = list(map(_port, graph.input))
    about = {
        "producer_name": proto.producer_name,
        "graph_name": graph.name,
        "graph_description": graph.doc_string,
        "domain": proto.domain,
        "description": proto.doc_string,
        "version": proto.model_version,
        "custom_metadata_map": {x.key: x.value for x in proto.metadata_props},
    }
    return Model(
        title,
        body,
        tuple(x for x in inputs if x.name not in stored),
        tuple(map(_port, graph.output)),
        tuple(x for x in inputs if x.name in stored),
        about,
    )


def opsets_of(owner: onnx.ModelProto | FunctionProto) -> dict[str, int]:
    return {_domain(x.domain): x.version for x in owner.opset_import}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _port(value: ValueInfoProto) -> Port:
    text, tensor = _type(value.type)
    sizes = (
        x.dim_param or (x.dim_value if x.HasField("dim_value") else -1) for x in tensor.shape.dim
    )
    # Some exporters write an unknown size as -1.
    shape = tuple(None if isinstance(x, int) and x < 0 else x for x in sizes)
    return Port(value.name, text, tensor.elem_type, shape if tensor.HasField("shape") else None)


def _type(proto: TypeProto) -> tuple[str, TypeProto.Tensor]:
    """In words, and the tensor that it is or holds."""
    match kind := proto.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({elements.name(proto.tensor_type.elem_type)})", proto.tensor_type
        case "sequence_type" | "optional_type":
            text, tensor = _type(getattr(proto, kind).elem_type)
            return f"{'seq' if kind == 'sequence_type' else 'optional'}({text})", tensor
    return str(kind).removesuffix("_type"), TypeProto.Tensor()


Scope = ChainMap[str, str]  # for each name of the file, the unique one
Given = Mapping[str, Any]  # the attributes of the function that is being read


class Reader:
    """`place` is the operation that holds what is read, for its opsets and its position. The
    `prefix` keeps its names apart from those of another reader."""

    def __init__(
        self, tensors: Tensors, functions: Iterable[FunctionProto] = (), prefix: str = ""
    ) -> None:
        self.tensors, self.prefix = tensors, prefix
        self.functions = {(x.domain, x.name, x.overload): x for x in functions}
        self._taken: set[str] = set()
        self._open: list[GraphProto | FunctionProto] = []
        self._count = itertools.count(1)

    def graph(self, graph: GraphProto, outer: Scope, place: Operation, given: Given) -> Body:
        scope = outer.new_child()
        stored = [(x.name, self.tensors.dense(x)) for x in graph.initializer]
        stored += [(x.values.name, self.tensors.sparse(x)) for x in graph.sparse_initializer]
        constants = []
        for name, array in stored:
            own = self._define(name, scope)
            constants.append(place.helper(CONSTANT, (), own, value=Stored(own, array)))
        inputs = [scope.maps[0].get(x.name) or self._define(x.name, scope) for x in graph.input]
        with self._within(graph):
            nodes = self._operations(graph.node, scope, place, given)
        outputs = [_find(x.name, scope, "an output of the graph") for x in graph.output]
        declared = tuple(_port(x).element for x in graph.output)
        live = _live([*constants, *nodes], outputs)
        return Body(tuple(inputs), live, tuple(outputs), elements=declared)

    def function(self, function: FunctionProto, place: Operation, given: Given) -> Body:
        if any(function is x for x in self._open):
            raise ModelError(f"the function {function.name!r:.200} calls itself, in a cycle")
        scope, place = Scope(), replace(place, opsets={**place.opsets, **opsets_of(function)})
        given = {**self.attributes(function.attribute_proto, place), **given}
        inputs = [self._define(name, scope) for name in function.input]
        with self._within(function):
            nodes = self._operations(function.node, scope, place, given)
        # Some of ONNX's own functions make only the outputs that their node has.
        outputs = [scope.get(name, ABSENT) for name in function.output]
        return Body(tuple(inputs), _live(nodes, outputs), tuple(outputs))

    @contextlib.contextmanager
    def _within(self, owner: GraphProto | FunctionProto) -> Iterator[None]:
        if len(self._open) > DEEPEST:
            raise ModelError(f"its subgraphs and functions are over {DEEPEST} deep")
        self._open.append(owner)
        yield
        self._open.pop()

    def _define(self, name: str, scope: Scope) -> str:
        if not name:
            return ABSENT
        if name in scope.maps[0]:
            raise ModelError(f"two values are named {name!r:.200}")
        unique = self.prefix + _text(name)
        while unique in self._taken:
            unique += f"#{len(self._taken)}"
        self._taken.add(unique)
        scope[name] = unique
        return unique

    def _operations(
        self, nodes: Sequence[NodeProto], scope: Scope, place: Operation, given: Given
    ) -> list[Operation]:
        outputs = [tuple(self._define(name, scope) for name in node.output) for node in nodes]
        found = []
        for number, (node, own) in enumerate(zip(nodes, outputs, strict=True), 1):
            if next(self._count) > MOST_OPERATIONS:
                raise ModelError(f"it has over {MOST_OPERATIONS:,} nodes")
            name, number = _text(node.name) or place.name, place.number or number
            here = replace(place, outputs=own, name=name, number=number)
            found.append(self._operation(node, scope, here, given))
        return _in_order(found)

    def _operation(self, node: NodeProto, scope: Scope, here: Operation, given: Given) -> Operation:
        inputs = tuple(x and _find(x, scope, f"an input of {here.title}") for x in node.input)
        attributes = self.attributes(node.attribute, here, scope, given)
        domain = _domain(node.domain)
        if not (_text(domain) + _text(node.op_type)).isprintable() or "." in node.op_type:
            raise ModelError(f"{here.title} has the operator {node.op_type!r:.200}")
        kind = f"{domain}.{node.op_type}" if domain else node.op_type
        if function := self.functions.get((node.domain, node.op_type, node.overload)):
            kind, attributes = CALL, {"body": self.function(function, here, attributes)}
        bodies = {name: x for name, x in attributes.items() if isinstance(x, Body)}
        captures = tuple(dict.fromkeys(x for body in bodies.values() for x in _free(body)))
        attributes |= {name: replace(x, captures=captures) for name, x in bodies.items()}
        proto = None if kind == "Constant" else _resolved(node, attributes)
        return replace(
            here, kind=kind, inputs=inputs, attributes=attributes, captures=captures, proto=proto
        )

    def attributes(
        self,
        protos: Iterable[AttributeProto],
        here: Operation,
        scope: Scope | None = None,
        given: Given = {},
    ) -> dict[str, Any]:
        found = {}
        for x in protos:
            if not x.ref_attr_name:
                found[_text(x.name)] = self._attribute(x, scope or Scope(), here, given)
            elif x.ref_attr_name in given:
                found[x.name] = given[x.ref_attr_name]
        return found

    def _attribute(self, x: AttributeProto, scope: Scope, here: Operation, given: Given) -> Any:
        match x.type:
            case AttributeProto.GRAPH:
                return self.graph(x.g, scope, here, given)
            case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
                is_dense = x.type == AttributeProto.TENSOR
                array = (
                    self.tensors.dense(x.t) if is_dense else self.tensors.sparse(x.sparse_tensor)
                )
                return Stored(
                    self._define(next(filter(None, here.outputs), x.name), Scope()), array
                )
            case AttributeProto.STRING:
                return x.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in x.strings]
            case AttributeProto.UNDEFINED:
                raise ModelError(f"the attribute {x.name!r:.200} of {here.title} has no type")
        return onnx.helper.get_attribute_value(x)


def _resolved(node: NodeProto, attributes: Given) -> NodeProto:
    """With the attributes that it takes from its function. It is a copy, since a part of a
    message would keep all of it in memory."""
    copy = NodeProto()
    copy.CopyFrom(node)
    for own in [x for x in copy.attribute if x.ref_attr_name]:
        copy.attribute.remove(own)
        if isinstance(value := attributes.get(own.name), int | float | str | list):
            copy.attribute.append(onnx.helper.make_attribute(own.name, value, attr_type=own.type))
    return copy


def _text(name: str) -> str:
    if not isinstance(name, str):  # which is how protobuf gives it
        raise ModelError(f"it is damaged: the name {name!r:.200} isn't UTF-8")
    return name


def _find(name: str, scope: Scope, what: str) -> str:
    if name not in scope:
        raise ModelError(f"{what} is {name!r:.200}, which nothing gives")
    return scope[name]


def _free(body: Body) -> list[str]:
    own = {ABSENT, *body.inputs, *(name for x in body.operations for name in x.outputs)}
    read = [*(name for x in body.operations for name in x.reads), *body.outputs]
    return [name for name in read if name not in own]


def _in_order(operations: Sequence[Operation]) -> list[Operation]:
    """ONNX asks for this order, but ONNX Runtime doesn't, so some files lack it."""
    places = {name: n for n, x in enumerate(operations) for name in x.outputs}
    sources = [[places[x] for x in own.reads if x in places] for own in operations]
    if all(source < n for n, own in enumerate(sources) for source in own):
        return list(operations)
    try:
        order = graphlib.TopologicalSorter(dict(enumerate(sources))).static_order()
        return [operations[n] for n in order]
    except graphlib.CycleError as error:
        cycle = " -> ".join(operations[n].title for n in error.args[1][:20])
        raise ModelError(f"its nodes make a cycle: {cycle}") from None


def _live(operations: Sequence[Operation], outputs: Iterable[str]) -> tuple[Operation, ...]:
    wanted, kept = set(filter(None, outputs)), []
    for operation in reversed(operations):
        if not wanted.isdisjoint(operation.outputs):
            wanted.update(operation.reads)
            kept.append(operation)
    return tuple(reversed(kept))
