"""snell: a search-based compiler for neural networks."""

import importlib
from typing import Any

from snell.driver.loading import load
from snell.driver.program import Program
from snell.errors import (
    ArgumentError,
    CacheError,
    CacheWarning,
    CheckError,
    CheckpointError,
    CompilerError,
    DeviceError,
    DivisionError,
    DTypeError,
    FallbackWarning,
    GraphError,
    MiscompileWarning,
    ModelError,
    OutOfRangeError,
    ProgramFileError,
    ResourceError,
    ShapeError,
    SnellError,
    UnsupportedError,
    UntunedError,
)
from snell.interop import from_torch
from snell.interop.jit import jit
from snell.ir.dtypes import DType, bf16, f16, f32, f64, i8, i16, i32, i64, u4, u8, u16, u32, u64
from snell.ir.dtypes import boolean as bool  # noqa: A004
from snell.ir.graph import Op
from snell.tensor.complex.parts import complex64, complex128
from snell.tensor.complex.tensor import ComplexTensor
from snell.tensor.complex_numbers import (
    angle,
    conj,
    imag,
    polar,
    real,
    view_as_complex,
    view_as_real,
)
from snell.tensor.complex_numbers import complex as complex  # noqa: A004
from snell.tensor.graph import Graph, compile  # noqa: A004
from snell.tensor.loops.control import cond, scan, while_loop
from snell.tensor.mapping import vmap
from snell.tensor.random import dropout, rand, randint, randn, randperm
from snell.tensor.tensor import Tensor, arange, cat, einsum, full, ones, stack, where, zeros

__version__ = "0.1.0"
__all__ = [
    "ArgumentError",
    "CacheError",
    "CacheWarning",
    "CheckError",
    "CheckpointError",
    "CompilerError",
    "ComplexTensor",
    "DType",
    "DTypeError",
    "DeviceError",
    "DivisionError",
    "FallbackWarning",
    "Graph",
    "GraphError",
    "MiscompileWarning",
    "ModelError",
    "Op",
    "OutOfRangeError",
    "Program",
    "ProgramFileError",
    "ResourceError",
    "ShapeError",
    "SnellError",
    "Tensor",
    "UnsupportedError",
    "UntunedError",
    "angle",
    "arange",
    "bf16",
    "bool",
    "cat",
    "compile",
    "complex64",
    "complex128",
    "cond",
    "conj",
    "dropout",
    "einsum",
    "f16",
    "f32",
    "f64",
    "from_torch",
    "full",
    "i8",
    "i16",
    "i32",
    "i64",
    "imag",
    "jit",
    "load",
    "ones",
    "polar",
    "rand",
    "randint",
    "randn",
    "randperm",
    "real",
    "scan",
    "stack",
    "u4",
    "u8",
    "u16",
    "u32",
    "u64",
    "view_as_complex",
    "view_as_real",
    "vmap",
    "where",
    "while_loop",
    "zeros",
]


def __getattr__(name: str) -> Any:
    """The libraries on top of the compiler are imported when they are first used."""
    if name not in ("autograd", "checkpoint", "fft", "llm", "nn", "optim"):
        raise AttributeError(f"module 'snell' has no attribute {name!r}")
    return importlib.import_module(f"snell.{name}")
