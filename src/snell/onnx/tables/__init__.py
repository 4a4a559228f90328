"""What each operator is in `Tensor` methods. One with no row is the function that ONNX gives it."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import onnx
from onnx import defs

from snell.errors import UnsupportedError
from snell.onnx import values
from snell.onnx.files.model import Model, Operation
from snell.onnx.files.reading import Reader
from snell.onnx.files.tensors import Tensors
from snell.onnx.tables import (
    attention,
    constants,
    control,
    fused,
    indexing,
    layers,
    pointwise,
    quantised,
    quantised_layers,
    recurrent,
    reductions,
    resampling,
    selection,
    sequences,
    signals,
    views,
    windows,
)
from snell.onnx.tables.registry import MICROSOFT, TABLE, Inlined, Row
from snell.onnx.values import Value

FAMILIES = (
    *(attention, constants, control, fused, indexing, layers, pointwise, quantised),
    *(quantised_layers, recurrent, reductions, resampling, selection, sequences, signals),
    *(views, windows),
)
OLDEST_OPSET = 7  # an older one is taken only for operators that were then as they are in this
NEWEST_OPSETS = {"": 29, MICROSOFT: 1, "ai.onnx.preview": 1}  # that the rows were written for
NAMED_NODES = 3  # of those with the same problem


def find(operation: Operation) -> Row | None:
    if operation.kind not in TABLE and (problem := _problem(operation)):
        raise NotImplementedError(problem)
    return TABLE.get(operation.kind)


def without_trailing(inputs: Sequence[Value]) -> Sequence[Value]:
    """Those that are left out at the end."""
    return inputs[: max((n + 1 for n, x in enumerate(inputs) if x is not None), default=0)]


def require_known(model: Model) -> None:
    """Refuses all that snell lacks at once."""
    problems = defaultdict[str, list[str]](list)
    for operation in model.body.walk():
        if problem := _problem(operation):
            problems[f"{operation.kind}: {problem}"].append(operation.title)
    lines = []
    for problem, titles in problems.items():
        more = f", and {len(titles) - NAMED_NODES} more" * (len(titles) > NAMED_NODES)
        lines.append(f"\n  {problem} ({', '.join(titles[:NAMED_NODES])}{more})")
    if lines:
        raise UnsupportedError(f"{model.title} has nodes that snell can't run:{''.join(lines)}")


def _problem(operation: Operation) -> str | None:
    row, schema = TABLE.get(operation.kind), _schema(operation, operation.opset)
    if not operation.kind.isprintable():  # one of snell's own
        return None
    if row is None and not (
        schema and (schema.has_function or schema.has_context_dependent_function)
    ):
        return "snell lacks this operator"
    if operation.domain not in operation.opsets:
        return "the file imports no opset of its domain"
    newest = NEWEST_OPSETS.get(operation.domain, operation.opset)
    if operation.opset > newest:
        return f"its opset is {operation.opset}, and snell knows up to {newest}"
    if not operation.domain and operation.opset < OLDEST_OPSET:
        later = _schema(operation, OLDEST_OPSET)
        if not schema or not later or schema.since_version != later.since_version:
            return f"its opset is {operation.opset}, and snell knows from {OLDEST_OPSET} on"
    return _misfit(row, operation) if row else None


def _misfit(row: Row, operation: Operation) -> str | None:
    inputs = without_trailing([name or None for name in operation.inputs])
    try:
        named = {**operation.attributes, **dict.fromkeys(row.extras)}
        inspect.signature(row.function).bind(*inputs, **named)
    except TypeError as error:
        return f"snell doesn't take these inputs and attributes: {error}"
    return None


def _schema(operation: Operation, opset: int) -> Any:
    try:
        return defs.get_schema(operation.operator, opset, operation.domain)
    except (defs.SchemaError, TypeError):
        return None


def expanded(operation: Operation, args: Sequence[Value]) -> Inlined:
    """The body that ONNX defines the operator by."""
    schema = _schema(operation, operation.opset)
    assert schema
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((x for x in versions if x <= operation.opset), default=min(versions))
    if schema.has_context_dependent_function:
        types = [values.type_of(x).SerializeToString() for x in args]
        node = operation.proto.SerializeToString()
        text = schema.get_context_dependent_function_with_opset_version(version, node, types)
    else:
        text = schema.get_function_with_opset_version(version)
    if not text:
        raise NotImplementedError("ONNX defines no function for these inputs and attributes")
    reader, defaults = Reader(Tensors(None), prefix=f"{operation.key} > "), schema.attributes
    protos = [x.default_value for x in defaults.values() if x.default_value.name]
    given = {**reader.attributes(protos, operation), **operation.attributes}
    body = reader.function(onnx.FunctionProto.FromString(text), operation, given)
    return Inlined(body.inlined(operation, operation.inputs, operation.outputs, operation.key))
