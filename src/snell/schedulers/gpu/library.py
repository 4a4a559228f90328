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
    if (
        kernel.dims
        or len(kernel.stores) > 1
        or not kernel.is_definition
        or not isinstance(total, Reduce)
    ):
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
    for a, b in (loads, loads[::-1]):
        down, across, batch = a.free - b.free, b.free - a.free, (a.free & b.free) - {k}
        if len(down) == len(across) == 1 >= len(batch) and down | across | batch == {*kernel.axes}:
            (m,), (n,), outer = down, across, next(iter(batch), None)
            x, y = _operand(kernel, a, m, k, outer), _operand(kernel, b, k, n, outer)
            z = _operand(kernel, out, m, n, outer)
            if x and y and z and not z.is_transposed:
                return Gemm(
                    m.extent.lo, n.extent.lo, k.extent.lo, outer.extent.lo if outer else 1, x, y, z
                )
    return None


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
