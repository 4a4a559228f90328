"""Recognises a constant that has one value up to a diagonal, and another beyond it.

That is a causal mask as NumPy or PyTorch makes it. As a comparison of positions it takes no memory,
and the compiler can tell from its formula what it hides.
"""

from typing import NamedTuple

import numpy as np

from snell.ir.dtypes import Array, Scalar

SMALLEST = 32  # rows and columns. No loop or algorithm gains from knowing a smaller mask


class Triangle(NamedTuple):
    diagonal: int  # the last that has the lower value, counted as `tril` does
    lower: Scalar
    upper: Scalar


def triangle_of(array: Array) -> Triangle | None:
    """For one matrix, with any number of leading dims of size one."""
    if array.ndim < 2 or min(array.shape[-2:]) < SMALLEST or array.dtype.kind == "c":
        return None
    rows, columns = array.shape[-2:]
    if array.size != rows * columns:
        return None
    matrix = array.reshape(rows, columns)
    bits = matrix.view(f"u{array.itemsize}")  # which tell the zeros apart, and match NaNs
    lower, upper = bits[-1, 0], bits[0, -1]
    border = np.concatenate([bits[:0:-1, 0], bits[0]])  # an element of each diagonal
    if lower == upper or not np.isin(border, (lower, upper)).all():
        return None
    diagonal = int(np.argmax(border == upper)) - rows
    if (bits != np.where(np.tri(rows, columns, diagonal, bool), lower, upper)).any():
        return None
    return Triangle(diagonal, matrix[-1, 0].item(), matrix[0, -1].item())
