"""Tensors in the Open Inference Protocol: as JSON, or as bytes after it."""

import itertools
import math
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from fastapi import Response
from pydantic import ConfigDict, Field

from snell.ir.dtypes import Array
from snell.ir.graph import Node
from snell.runtime.signature import checked
from snell.serve import results
from snell.serve.bodies import Closed, Items
from snell.serve.graphs.interface import DATATYPES, Arrays, Interface
from snell.serve.replies import invalid

JSON_LENGTH = "Inference-Header-Content-Length"
_Size = Annotated[int, Field(ge=0, lt=2**62)]


class InputParameters(Closed):
    binary_data_size: _Size | None = None
    content_type: str = ""


class Input(Closed):
    name: str
    shape: Annotated[Items[_Size], Field(max_length=64)]
    datatype: str
    parameters: InputParameters = InputParameters()
    data: list[Any] | None = None


class OutputParameters(Closed):
    binary_data: bool | None = None
    content_type: str = ""


class Output(Closed):
    name: str
    parameters: OutputParameters = OutputParameters()


class Parameters(Closed):
    """Any other sets a dim that no input's shape gives."""

    model_config = ConfigDict(extra="allow")
    binary_data_output: bool = False
    entry: str | None = None
    content_type: str = ""  # these three change no answer
    priority: int = 0
    timeout: int = 0


class Inference(Closed):
    id: str | None = None
    model_name: str = ""  # KServe's client repeats these two from the URL, which decides
    model_version: str = ""
    parameters: Parameters = Parameters()
    inputs: Items[Input]
    outputs: Items[Output] = Field([])


def parsed(body: bytes, json_length: str | None) -> tuple[Inference, memoryview]:
    """A request, and the bytes after its JSON."""
    if json_length is not None and not (json_length.isdecimal() and len(json_length) < 19):
        raise invalid(JSON_LENGTH, f"{JSON_LENGTH} must be a number of bytes")
    end = len(body) if json_length is None else int(json_length)
    return Inference.model_validate_json(body[:end]), memoryview(body)[end:]


def arguments(request: Inference, raw: memoryview, interface: Interface) -> dict[str, Any]:
    found: dict[str, Any] = dict(request.parameters.model_extra or {})
    for name in found.keys() - interface.signature.dims.keys():
        raise invalid(name, f"the parameter {name!r} isn't supported, and isn't a dim")
    for name in {x.name for x in request.outputs} - interface.outputs.keys():
        raise invalid(name, f"there is no output {name!r}, only {list(interface.outputs)}")
    if len({x.name for x in request.outputs}) < len(request.outputs):
        raise invalid("outputs", "an output is asked for twice")
    for given in request.inputs:
        if given.name not in interface.inputs or given.name in found:
            raise invalid(
                given.name, f"{given.name!r} is repeated, or isn't in {list(interface.inputs)}"
            )
        size = given.parameters.binary_data_size
        found[given.name] = _array(given, raw[:size], interface.inputs[given.name])
        raw = raw[size or 0 :]
    if len(raw):
        raise invalid("inputs", f"{len(raw)} bytes are left after the last input")
    return found


def _array(given: Input, raw: memoryview, node: Node) -> Array:
    what, count, dtype = f"input {given.name!r}", math.prod(given.shape), node.dtype
    if given.datatype != DATATYPES[dtype]:
        raise invalid(given.name, f"{what} must be {DATATYPES[dtype]}, not {given.datatype}")
    if (given.data is None) == (given.parameters.binary_data_size is None):
        raise invalid(given.name, f"{what} needs either data or binary_data_size")
    if given.data is not None:
        flat = checked(_numbers(given.data, given.shape, given.name), node, what)
    elif not len(raw) == given.parameters.binary_data_size == count * dtype.itemsize:
        raise invalid(given.name, f"{what} needs {count * dtype.itemsize} bytes, not {len(raw)}")
    elif dtype.kind == "bool":  # kernels take its byte to be 0 or 1
        flat = np.frombuffer(raw, np.uint8) != 0
    else:
        flat = np.frombuffer(raw, dtype.numpy)
    try:
        return flat.reshape(given.shape)
    except ValueError:
        raise invalid(given.name, f"{what} has {flat.size} values, for {given.shape}") from None


def _numbers(data: list[Any], shape: list[int], name: str) -> list[Any]:
    """Data is flat, or else nested just as its shape is."""
    if data and type(data[0]) is list:
        data = [data]
        for size in shape:
            if not all(type(x) is list and len(x) == size for x in data):
                raise invalid(name, f"input {name!r} is nested, and not in the shape {shape}")
            data = list(itertools.chain.from_iterable(data))
    if not set(map(type, data)) <= {bool, int, float}:
        raise invalid(name, f"input {name!r} must hold only numbers")
    return data


def response(
    request: Inference, outputs: Arrays, interface: Interface, about: Mapping[str, str]
) -> Response:
    described, raw = list[dict[str, Any]](), []
    for wanted in request.outputs or [Output(name=name) for name in outputs]:
        array, dtype = outputs[wanted.name], interface.outputs[wanted.name].dtype
        one: dict[str, Any] = {
            "name": wanted.name,
            "datatype": DATATYPES[dtype],
            "shape": array.shape,
        }
        own = wanted.parameters.binary_data
        if request.parameters.binary_data_output if own is None else own:
            raw.append(array)
            described.append(one | {"parameters": {"binary_data_size": array.nbytes}})
        else:
            described.append(one | {"data": array})
    body = {**about, **request.model_dump(include={"id"}, exclude_none=True), "outputs": described}
    if not raw:
        return results.as_json(body, sum(x["data"].size for x in described))
    return results.with_bytes(body, raw, JSON_LENGTH)


def tensors(nodes: Mapping[str, Node]) -> list[dict[str, Any]]:
    """As a model's metadata lists them. A size that varies is -1."""
    shapes = {name: [x.lo if x.is_constant else -1 for x in y.shape] for name, y in nodes.items()}
    return [{"name": x, "datatype": DATATYPES[nodes[x].dtype], "shape": shapes[x]} for x in nodes]
