"""snell: a search-based compiler for neural networks."""

import importlib
import math
import sys
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from snell.driver.program import Program
from snell.errors import (
    AliasWarning,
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
    MissingError,
    ModelError,
    OutOfRangeError,
    ProgramFileError,
    ResourceError,
    ShapeError,
    SnellError,
    UnsupportedError,
    UntunedError,
)
from snell.interchange import from_onnx, load, to_onnx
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
from snell.tensor.loops.mapping import vmap
from snell.tensor.namespace import calling, factories
from snell.tensor.namespace.factories import *  # noqa: F403
from snell.tensor.namespace.joins import *  # noqa: F403
from snell.tensor.namespace.methods import *  # noqa: F403
from snell.tensor.random import dropout, rand, randint, randn, randperm
from snell.tensor.surface import missing
from snell.tensor.tensor import Tensor, arange, cat, einsum, full, ones, stack, where, zeros

__version__ = "0.1.0"
# `import *` leaves out the other names that PyTorch has, such as `sum`, which would hide Python's.
__all__ = [
    "AliasWarning",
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
    "MissingError",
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
    "from_onnx",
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
    "to_onnx",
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


# PyTorch's names for the dtypes, and its constants
float16 = half = f16
bfloat16 = bf16
float32 = float = f32  # noqa: A001
float64 = double = f64
int8, uint8, uint16, uint32, uint64 = i8, u8, u16, u32, u64
int16 = short = i16
int32 = int = i32  # noqa: A001
int64 = long = i64
e, inf, nan, pi, newaxis = math.e, math.inf, math.nan, math.pi, None
_LIBRARIES = "autograd", "checkpoint", "fft", "linalg", "llm", "nn", "onnx", "optim", "tasks"


class _TensorPackage(ModuleType):
    """`snell.tensor` is a package, and can be called as `torch.tensor` is."""

    __call__ = staticmethod(factories.tensor)


sys.modules["snell.tensor"].__class__ = _TensorPackage
if TYPE_CHECKING:
    from snell.tensor.namespace.factories import tensor as tensor


def __getattr__(name: str) -> Any:
    """The libraries on top of the compiler are imported when they are first used."""
    if name in _LIBRARIES:
        return importlib.import_module(f"snell.{name}")
    if name.startswith("_"):
        raise AttributeError(f"module 'snell' has no attribute {name!r}")
    if isinstance(method := getattr(Tensor, name, None), FunctionType):
        return calling.function(method)
    missing.refuse("snell", name, __dir__())


def __dir__() -> list[str]:
    return sorted({*globals(), *_LIBRARIES})
