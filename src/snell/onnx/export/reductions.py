"""Sums and maxima. One of products is a MatMul or a Conv, and one over windows is a pool."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from snell.ir import dtypes
from snell.ir.graph import Node, Op
from snell.ir.symbolic import Shape, as_expr, product
from snell.onnx.export.values import Value, merged, split, whole
from snell.onnx.export.windows import sliding
from snell.onnx.export.writer import Writer, carrier

LONGEST_SUM = 1 << 16  # that is taken in f32
ValueOf = Callable[[Node], Value]


def reduced(write: Writer, node: Node, value_of: ValueOf) -> Value:
    (terms,) = node.args
    summed = [dim for dim in node.attrs if terms.shape[dim] != 1]
    found = None
    if node.op is Op.SUM_REDUCE and terms.op is Op.MUL and carrier(node.dtype) == node.dtype:
        a, b = terms.args
        found = _convolution(write, a, b, summed, value_of) or _convolution(
            write, b, a, summed, value_of
        )
        found = found or _matmul(write, terms, summed, value_of)
    found = found or _pool(write, node, summed, value_of) or _plain(write, node, summed, value_of)
    return found.taking([dim for dim in range(len(terms.shape)) if dim not in node.attrs])


def _sizes(node: Node, groups: Sequence[Sequence[int]]) -> Shape:
    return tuple(product(node.shape[dim] for dim in group) for group in groups)


def _matmul(write: Writer, terms: Node, summed: list[int], value_of: ValueOf) -> Value | None:
    a, b = map(value_of, terms.args)
    batch = [dim for dim in a.varying if dim in b.varying and dim not in summed]
    rows, columns = (
        [dim for dim in x.varying if dim not in y.varying] for x, y in ((a, b), (b, a))
    )
    if not summed or not set(summed) <= {*a.varying} & {*b.varying} or not (rows or columns):
        return None
    outer, stack = [[dim] for dim in batch], [rows] if batch else [[dim] for dim in rows] or [[]]
    left, right = (
        merged(write, a, [*outer, *stack, summed]),
        merged(write, b, [*outer, summed, columns]),
    )
    groups = [*outer, *stack, columns]
    return split(write, write("MatMul", left, right), _sizes(terms, groups), groups, terms.shape)


def _convolution(
    write: Writer, x: Node, w: Node, summed: list[int], value_of: ValueOf
) -> Value | None:
    found, filters = sliding(x, summed), value_of(w)
    if found is None or x.dtype != dtypes.f32:
        return None
    own = [dim for group in (found.others, *found.places, *found.taps) for dim in group]
    batch = [dim for dim in found.others if dim not in filters.varying]
    groups = [dim for dim in found.others if dim in filters.varying and dim not in summed]
    channels = [dim for dim in found.others if dim in summed]
    outputs = [dim for dim in filters.varying if dim not in own]
    moves = any(dim in filters.varying for group in found.places for dim in group)
    count = _sizes(x, [groups])[0]
    if moves or count.leaves or not set(summed) <= {*own} & {*filters.varying}:
        return None
    name, attributes = found.operand(write, value_of, batch, groups + channels, 0)
    weight = merged(write, filters, [groups + outputs, channels, *found.taps])
    result, layout = (
        write("Conv", name, weight, group=count.lo, **attributes),
        [batch, groups + outputs, *found.places],
    )
    return split(write, result, _sizes(x, layout), layout, x.shape)


def _pool(write: Writer, node: Node, summed: list[int], value_of: ValueOf) -> Value | None:
    (x,) = node.args
    found = sliding(x, summed) if node.dtype == dtypes.f32 else None
    if (
        found is None
        or len(found.slides) > 3
        or sorted(dim for own in found.taps for dim in own) != summed
    ):
        return None
    is_sum, layout = node.op is Op.SUM_REDUCE, [found.others[:-1], found.others[-1:], *found.places]
    if is_sum and any(slide.dilation > 1 for slide in found.slides):
        return None
    name, attributes = found.operand(
        write, value_of, layout[0], layout[1], 0 if is_sum else -math.inf
    )
    if is_sum:
        means = write("AveragePool", name, count_include_pad=1, **attributes)
        name = write("Mul", means, write.number(math.prod(attributes["kernel_shape"]), node.dtype))
    else:
        name = _largest(write, "MaxPool", name, node.dtype, **attributes)
    return split(write, name, _sizes(x, layout), layout, x.shape)


def _plain(write: Writer, node: Node, summed: list[int], value_of: ValueOf) -> Value:
    (x,), dtype = node.args, node.dtype
    value = value_of(x)
    if not summed:
        return value
    shape = tuple(size if n in summed else as_expr(value.size(n)) for n, size in enumerate(x.shape))
    name, kept = (
        whole(write, value, shape),
        tuple(as_expr(1) if n in summed else y for n, y in enumerate(shape)),
    )
    if node.op is Op.SUM_REDUCE:
        total = _sum(write, x, Value.of(name, shape), summed)
        return replace(total, name=write.cast(total.name, carrier(dtype), dtype, carrier(dtype)))
    if dtype == dtypes.boolean:
        top = write("ReduceMax", write.cast(name, dtype, dtypes.i32), axes=summed)
        return Value.of(write("Greater", top, write.number(0, dtypes.i32)), kept)
    if dtype.is_float:
        return Value.of(_largest(write, "ReduceMax", name, dtype, axes=summed), kept)
    top = write("ReduceMax", in_signed_order(write, name, dtype), axes=summed)
    return Value.of(in_signed_order(write, top, dtype), kept)


def _sum(write: Writer, x: Node, value: Value, summed: list[int]) -> Value:
    """ONNX Runtime adds floats one by one, and integers by way of f64."""
    shape, own, count = value.stored, carrier(x.dtype), product(x.shape[n] for n in summed)
    is_count = x.op is Op.CAST and x.args[0].dtype == dtypes.boolean
    if own.is_integer and not is_count:
        rest = [[dim] for dim in range(len(shape)) if dim not in summed]
        ones = write("Expand", write.number(1, own), write.sizes([count]))
        total = write("MatMul", merged(write, value, [*rest, summed]), ones)
        return split(write, total, tuple(shape[dim] for (dim,) in rest), rest, shape)
    wide = dtypes.f64 if own.is_float and count.hi > LONGEST_SUM else own
    total = write("ReduceSum", write.cast(value.name, own, wide), write.constant(summed))
    kept = tuple(as_expr(1) if n in summed else size for n, size in enumerate(shape))
    return Value.of(write.cast(total, wide, own), kept)


def _largest(
    write: Writer, operator: str, name: str, dtype: dtypes.DType, **attributes: Any
) -> str:
    """ONNX Runtime may pass over a NaN, and take the lowest number for an infinity. So the operator
    also finds the highest rank, where -inf has 0, a NaN has 2, and any other value has 1."""
    zero, one, two, nan, lowest = (write.number(x, dtype) for x in (0, 1, 2, math.nan, -math.inf))
    ranks = write.cast(write("Greater", name, lowest), dtypes.boolean, carrier(dtype))
    rank = write(operator, write("Where", write("Equal", name, name), ranks, two), **attributes)
    top = write("Where", write("Equal", rank, zero), lowest, write(operator, name, **attributes))
    return write("Where", write("Greater", rank, one), nan, top)


def in_signed_order(write: Writer, name: str, dtype: dtypes.DType) -> str:
    """A u64 is carried as the i64 with its bits. This is its own inverse."""
    return write("Add", name, write.number(1 << 63, dtype)) if dtype == dtypes.u64 else name
