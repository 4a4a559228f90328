"""ONNX, in and out. `import snell.onnx as ort` stands for `import onnxruntime as ort`.

A file is read into records (`files/`). `translation` runs a table of operators (`tables/`) over
them, and `sizes/` follows the arithmetic on shapes. The result is one graph (`conversion`), or else
several `stages`, which a `session` compiles as calls need them. `export/` goes the other way.
"""

from importlib import util

from snell.errors import MissingError

if util.find_spec("onnx") is None:
    raise MissingError("ONNX files need the package onnx: install snell's `onnx` extra")

from snell.onnx.options import (
    ExecutionMode,
    GraphOptimizationLevel,
    ModelMetadata,
    NodeArg,
    RunOptions,
    SessionOptions,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)
from snell.onnx.session import InferenceSession

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]
