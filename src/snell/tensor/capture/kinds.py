"""Tells apart the kinds of value that a traced function can meet."""

import functools
import numbers
import random
import struct
import sys
from types import (
    BuiltinMethodType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    NoneType,
)
from typing import Any, cast

import numpy as np

from snell.runtime import arrays

METHODS = MethodType, BuiltinMethodType, MethodWrapperType
CACHED = type(functools.cache(print))
GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_AS_THEY_ARE = frozenset[type]({bool, int, str, bytes, NoneType, type(...)})
_SCALARS: tuple[type, ...] = *_AS_THEY_ARE, float, np.generic, range, numbers.Number
# Their code is taken to read nothing but what it is given.
_LIBRARIES = sys.stdlib_module_names | {"jax", "jaxlib", "ml_dtypes", "numpy", "pandas", "scipy"}
_LIBRARIES |= {"snell", "torch"}
_STANDARD = random.__file__.removesuffix("c").removesuffix("random.py")  # the folder


def is_scalar(value: object) -> bool:
    return issubclass(type(value), _SCALARS)


def exact(scalar: object) -> tuple[Any, Any]:
    """Equal only for scalars that no code can tell apart. A NaN equals itself."""
    kind = type(scalar)
    if kind in _AS_THEY_ARE:
        return kind, scalar
    if isinstance(scalar, float):
        return kind, struct.pack("d", scalar)
    if isinstance(scalar, str | bytes):
        return kind, scalar
    if isinstance(scalar, np.generic) and scalar.itemsize <= 8:  # wider ones may have padding
        return scalar.dtype, scalar.tobytes()
    return kind, repr(scalar)


def is_array(value: object) -> bool:
    """Of any library, or a JAX tracer. No code of the value's own runs."""
    kind = type(value)
    return (
        issubclass(kind, np.ndarray)
        or hasattr(kind, "__dlpack__")
        or arrays.is_traced_by_jax(value)
    )


def is_pytorchs(value: object) -> bool:
    kind = type(value)
    if issubclass(kind, ModuleType):
        modules = [vars(value).get("__name__")]
    elif issubclass(kind, FunctionType | BuiltinMethodType):
        modules = [value.__module__]
    else:
        bases = cast(type, value if issubclass(kind, type) else kind).__mro__
        modules = [base.__module__ for base in bases]
    return any(str(module).partition(".")[0] == "torch" for module in modules)


def has_no_equal(kind: Any) -> bool:
    """Whether an instance equals only itself."""
    return kind.__eq__ is object.__eq__


def is_library(module: object) -> bool:
    """Takes a module's name. A user's own `code.py` or `queue.py` is not the standard library's."""
    package = module.partition(".")[0] if isinstance(module, str) else ""
    if package not in sys.stdlib_module_names:
        return package in _LIBRARIES
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return not path.endswith(".py") or path.startswith(_STANDARD)


def is_installed(module: str) -> bool:
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    return "site-packages" in path or "dist-packages" in path
