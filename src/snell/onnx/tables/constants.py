"""Operators that make tensors from sizes, or at random."""

import secrets
import zlib
from typing import Any

import numpy as np
from onnx import TensorProto

from snell.errors import ShapeError
from snell.ir import dtypes
from snell.ir.symbolic import Expr, as_expr, ceil_div
from snell.onnx import elements, values
from snell.onnx.files.model import CONSTANT, Operation, Stored
from snell.onnx.sizes.questions import RUNNING, dims, known, number, size, sizes
from snell.onnx.tables.registry import operator
from snell.onnx.values import Value
from snell.tensor import random
from snell.tensor.loops.subgraph import for_each_trip
from snell.tensor.tensor import Tensor, stack, zeros

CALLS = "calls that have drawn"  # a state, which gives each call its own random numbers


@operator(f"Constant {CONSTANT}")
def _constant(
    *,
    operation: Operation,
    value: Stored | None = None,
    sparse_value: Stored | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Value:
    if stored := value or sparse_value:
        return elements.constant(stored.array, f"weight {stored.name}")
    forms = (value_float, "f4"), (value_floats, "f4"), (value_int, "i8"), (value_ints, "i8")
    (array,) = (np.array(given, dtype) for given, dtype in forms if given is not None)
    return elements.constant(array, f"weight {operation.key}")


@operator("ConstantOfShape")
def _filled(shape: Tensor, value: Stored | None = None) -> Value:
    fill = elements.constant(value.array.reshape(()) if value else np.zeros((), "f4"), "")
    wanted = sizes(shape)
    return values.mapped(lambda x: x.expand(wanted), fill)


def of_sizes(found: list[Expr]) -> Tensor:
    return stack([Tensor._tensor(x) for x in found]) if found else zeros(0, dtype=dtypes.i64)


@operator("Shape")
def _shape(x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    return of_sizes(list(x._shape[start:end]))


@operator("Size")
def _count(x: Tensor) -> Tensor:
    return Tensor._tensor(as_expr(x.numel()))


@operator("EyeLike")
def _eye(x: Tensor, dtype: int | None = None, k: int = 0) -> Tensor:
    return (x._offsets() == k).to(elements.dtype(dtype) if dtype else x.dtype)


@operator("Range")
def _range(start: Tensor, limit: Tensor, delta: Tensor, stash_type: int = 1) -> Tensor:
    first, last, step = (x.reshape(()).to(dtypes.widened(x.dtype)) for x in (start, limit, delta))
    if known(step) == [0]:
        raise ShapeError("a range's step can't be zero")
    if first.dtype.is_float:
        count = size(((last.double() - first.double()) / step.double()).ceil().long())
    else:
        stride = number(step)
        span = size((last.long() - first.long()) * (1 if stride > 0 else -1))
        count = ceil_div(span, abs(stride))
    count = count if dims().at_most(0, count, usually=True) else as_expr(0)
    if not first.dtype.is_float and known(step) == [1] and (offset := known(first)):
        return Tensor._iota(count, offset[0]).to(start.dtype)
    return (Tensor._iota(count).to(first.dtype) * step + first).to(start.dtype)


def _seed(operation: Operation, seed: float | None) -> Tensor:
    """Without a seed of its own, a node draws other numbers in each process."""
    translation = RUNNING.get()
    if CALLS not in translation.notes:
        first = np.array([0, secrets.randbits(62)])
        translation.notes[CALLS] = translation.graph.state(CALLS, first)
        translation.at_end.append(lambda x: x.update(calls, calls + np.array([1, 0])))
    calls: Tensor = translation.notes[CALLS]
    own = zlib.crc32(f"{operation.key} {seed}".encode(errors="replace")) << 31
    return for_each_trip(calls[0] + own + (calls[1] if seed is None else 0))


@operator("RandomNormal", is_pure=False)
def _normal(
    *,
    shape: list[Any],
    operation: Operation,
    dtype: int = TensorProto.FLOAT,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    drawn = random.randn(shape, seed=_seed(operation, seed), dtype=elements.dtype(dtype))
    return drawn * scale + mean


@operator("RandomUniform", is_pure=False)
def _uniform(
    *,
    shape: list[Any],
    operation: Operation,
    dtype: int = TensorProto.FLOAT,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    drawn = random.rand(shape, seed=_seed(operation, seed), dtype=elements.dtype(dtype))
    return drawn * (high - low) + low


@operator("RandomNormalLike", is_pure=False)
def _normal_like(x: Tensor, *, operation: Operation, dtype: int = 0, **rest: Any) -> Tensor:
    return _normal(shape=list(x._shape), operation=operation, dtype=dtype or elements.of(x), **rest)


@operator("RandomUniformLike", is_pure=False)
def _uniform_like(x: Tensor, *, operation: Operation, dtype: int = 0, **rest: Any) -> Tensor:
    return _uniform(
        shape=list(x._shape), operation=operation, dtype=dtype or elements.of(x), **rest
    )


@operator("Bernoulli", is_pure=False)
def _bernoulli(p: Tensor, *, operation: Operation, dtype: int = 0, seed: Any = None) -> Tensor:
    is_hit = _uniform(shape=list(p._shape), operation=operation, seed=seed) < p
    return is_hit.to(elements.dtype(dtype) if dtype else p.dtype)


@operator("Multinomial", is_pure=False)
def _multinomial(
    logits: Tensor,
    *,
    operation: Operation,
    dtype: int = TensorProto.INT32,
    sample_size: int = 1,
    seed: float | None = None,
) -> Tensor:
    """The largest, after Gumbel noise."""
    shape = [logits._shape[0], sample_size, logits._shape[1]]
    noise = -(-_uniform(shape=shape, operation=operation, seed=seed).log()).log()
    return (logits[:, None] + noise).argmax(-1).to(elements.dtype(dtype))


@operator("Dropout", is_pure=False)
def _dropout(
    x: Tensor,
    ratio: Any = None,
    training_mode: Tensor | None = None,
    *,
    operation: Operation,
    seed: int | None = None,
) -> tuple[Tensor, Tensor]:
    if training_mode is None or not number(training_mode):
        kind = dtypes.boolean if operation.opset >= 10 else x.dtype
        return x, Tensor._const(1, kind, x._shape)
    share = 0.5 if ratio is None else ratio
    kept = _uniform(shape=list(x._shape), operation=operation, seed=seed) >= share
    return (x.where(kept, 0) / (1 - share)).to(x.dtype), kept
