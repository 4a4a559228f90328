"""Recognises the kernels that a linear algebra library computes in one call."""

from dataclasses import dataclass

from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.terms import Apply, Axis, Load, Reduce, Term
from snell.compiler.roles import Role
from snell.ir import dtypes
from snell.ir.dtypes import DType
from snell.ir.graph import Op
from snell.schedulers.gpu.access import Access, strides
from snell.schedulers.instructions import factors


@dataclass(frozen=True)
class Operand:
    """A matrix in one of the kernel's buffers. Distances are in elements."""

    buffer: int
    dtype: DType
    is_transposed: bool  # its rows, and not its columns, are side by side
    leading: int
    batch_stride: int


@dataclass(frozen=True)
class Gemm:
    """c[m, n] = sum(k: a[m, k] * b[k, n]) for each of `batch`, with c's columns side by side."""

    m: int
    n: int
    k: int
    batch: int
    a: Operand
    b: Operand
    c: Operand


def _uncast(term: Term) -> Term:
    is_cast = isinstance(term, Apply) and term.op is Op.CAST and term.attrs == (None,)
    return term.children[0] if is_cast else term


def match(kernel: Kernel) -> Gemm | None:
    """A library's call is fixed in the program, so its sizes must be too."""
    out = kernel.stores[0]
    total = _uncast(out.value)
    is_single = len(kernel.stores) == 1 and kernel.is_definition
    if kernel.dims or not is_single or not isinstance(total, Reduce):
        return None
    loads = [x for x in map(_uncast, factors(total)) if isinstance(x, Load)]
    if len(loads) != 2 or len(total.axes) != 1 or total.dtype != dtypes.f32:
        return None
    dtype, (k,) = loads[0].dtype, total.axes
    if dtype not in (dtypes.f32, dtypes.f16, dtypes.bf16) or loads[1].dtype != dtype:
        return None
    if out.buffer.role is Role.STATE:  # it would write that even after a check has failed
        return None
    if out.dtype not in (dtype, dtypes.f32) or any(k not in x.free for x in loads):
        return None
    first, second = loads
    return _gemm(kernel, first, second, k) or _gemm(kernel, second, first, k)


def _gemm(kernel: Kernel, left: Load, right: Load, k: Axis) -> Gemm | None:
    """With the rows from `left`, and the columns from `right`."""
    down, across = left.free - right.free, right.free - left.free
    batches = (left.free & right.free) - {k}
    if len(down) != 1 or len(across) != 1 or len(batches) > 1:
        return None
    if down | across | batches != set(kernel.axes):
        return None
    (m,), (n,), batch = down, across, next(iter(batches), None)
    a, b = _operand(kernel, left, m, k, batch), _operand(kernel, right, k, n, batch)
    c = _operand(kernel, kernel.stores[0], m, n, batch)
    if not (a and b and c) or c.is_transposed:
        return None
    return Gemm(m.extent.lo, n.extent.lo, k.extent.lo, batch.extent.lo if batch else 1, a, b, c)


def _operand(
    kernel: Kernel, access: Access, row: Axis, column: Axis, batch: Axis | None
) -> Operand | None:
    if (found := strides(access)) is None or found[1] != 0:
        return None
    steps = {axis: stride.lo for axis, stride in found[0].items()}
    fast, slow = sorted((row, column), key=steps.__getitem__)
    if steps[fast] != 1 or steps[slow] < fast.extent.lo or min(steps.values()) < 0:
        return None
    number = kernel.buffers.index(access.buffer)
    return Operand(number, access.dtype, fast == column, steps[slow], steps[batch] if batch else 0)
