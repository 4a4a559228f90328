"""Singular values and symmetric eigenvalues, by Jacobi's one-sided method, in f64.

Pairs of rows are rotated until all rows are orthogonal. A round rotates disjoint pairs together,
and in a sweep of rounds every two rows meet once, as the players of a tournament do.
"""

import math

import numpy as np

from snell.ir.dtypes import Array, f64
from snell.linalg import householder
from snell.linalg.matrices import batched_as, diagonal, identity
from snell.tensor.base import fail
from snell.tensor.loops.control import scan, while_loop
from snell.tensor.tensor import Tensor, cat, full, where

EPSILON = 2.0**-52
NEGLIGIBLE = EPSILON**4  # the square of a row that is only rounding error, beside elements of one
MOST_SWEEPS = 60  # it converges quadratically, and seldom takes more than ten


def _next_round(pairs: int) -> Array:
    """Row i meets row `pairs + i`. The first stays, and the others move on around the table."""
    ring = np.array([*range(1, pairs), *range(2 * pairs - 1, pairs - 1, -1)])
    sources = np.arange(2 * pairs)
    sources[ring] = np.roll(ring, 1)
    return sources


def _orthogonalised(x: Tensor, width: int) -> Tensor:
    """By the rows' first `width` elements. The others only follow the rotations."""
    count = x.shape[-2]
    if count < 2:
        return x
    pairs = math.ceil(count / 2)
    sources = Tensor._tensor(_next_round(pairs))

    def play(carry: tuple[Tensor, Tensor], _: None) -> tuple[tuple[Tensor, Tensor], None]:
        rows, has_turned = carry
        both = rows.unflatten(-2, (2, pairs))
        tangent = _tangent(*both.narrow(-1, 0, width).split(1, -3))
        cosine, signs = (1 + tangent * tangent).rsqrt(), np.array([-1.0, 1.0])[:, None, None]
        rows = (both * cosine + both.flip(-3) * (tangent * cosine * signs)).flatten(-3, -2)
        return (rows.index_select(-2, sources), has_turned | tangent.ne(0).any()), None

    def sweep(state: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        (rows, has_turned), _ = scan(play, (state[0], full((), False)), length=2 * pairs - 1)
        return rows, has_turned, state[2] + 1

    start = x.pad((0, 0, 0, count % 2)), full((), True), full((), 0)
    rows: Tensor = while_loop(lambda state: state[1] & (state[2] < MOST_SWEEPS), sweep, start)[0]
    return rows.narrow(-2, 0, count)


def _tangent(a: Tensor, b: Tensor) -> Tensor:
    """Of the smaller angle that makes two rows orthogonal. It is zero if they already are."""
    aa, bb, ab = ((x * y).sum(-1, True) for x, y in ((a, a), (b, b), (a, b)))
    is_skew = (ab * ab > aa * bb * (EPSILON**2 * a.shape[-1])) & (aa.minimum(bb) > NEGLIGIBLE)
    cotangent = (bb - aa) / (2 * ab)  # of twice the angle
    tangent = (abs(cotangent) + (1 + cotangent * cotangent).sqrt()).reciprocal()
    return where(is_skew, tangent._negated_if(cotangent < 0), 0)


def _normalised(a: Tensor) -> tuple[Tensor, Tensor]:
    """With no element above one, so that squares fit, and the factor that undoes that."""
    if not all(isinstance(size, int) for size in a.shape[-2:]):
        fail(f"this factorisation needs matrices of a fixed size, and has shape {a.shape}")
    largest = abs(a).flatten(-2).pad((0, 1)).amax(-1, True).to(f64)
    largest = largest.masked_fill(largest.eq(0), 1)
    return a.to(f64) / largest[..., None], largest


def _rotated(a: Tensor) -> tuple[Tensor, Tensor]:
    """Orthogonal rows, and the rotation that gives them from those of a wide matrix."""
    count, width = a.shape[-2:]
    both = _orthogonalised(cat([a, batched_as(identity(count, count, f64), a)], -1), width)
    return both.narrow(-1, 0, width), both.narrow(-1, width, count)


def _rows_by(order: Tensor, x: Tensor) -> Tensor:
    return x.gather(-2, order[..., None].expand(x.shape))


def singular_values(a: Tensor) -> Tensor:
    x, scale = _normalised(a)
    x = x.mT if x.shape[-2] > x.shape[-1] else x
    lengths: Tensor = _orthogonalised(x, x.shape[-1]).norm(2, -1).sort(descending=True).values
    return lengths * scale


def svd(a: Tensor, is_full: bool) -> tuple[Tensor, Tensor, Tensor]:
    """A row of zeros has no direction, so the rows are made a basis by reflections."""
    x, scale = _normalised(a)
    if x.shape[-2] > x.shape[-1]:
        u, values, vh = svd(a.mT, is_full)
        return vh.mT, values, u.mT
    rows, rotation = _rotated(x)
    values, order = rows.norm(2, -1).sort(descending=True)
    basis, triangle = householder.qr(_rows_by(order, rows).mT, is_full)
    u = _rows_by(order, rotation)._negated_if(diagonal(triangle)[..., None] < 0).mT
    return u, values * scale, basis.mT


def pseudoinverse(a: Tensor, atol: Tensor, rtol: Tensor) -> Tensor:
    """Singular values up to the larger of `atol` and `rtol` times the largest count as zero."""
    x, scale = _normalised(a)
    if x.shape[-2] > x.shape[-1]:
        return pseudoinverse(a.mT, atol, rtol).mT
    rows, rotation = _rotated(x)
    values = rows.norm(2, -1) * scale
    least = (values.pad((0, 1)).amax(-1, True) * rtol[..., None]).maximum(atol[..., None])
    weights = (scale / values / values).masked_fill(values <= least, 0)
    return rows.mT @ (rotation * weights[..., None])


def eigh(a: Tensor) -> tuple[Tensor, Tensor]:
    """Of a symmetric matrix, which is shifted until it is positive definite. Its orthogonal rows
    are then eigenvectors, and each one's Rayleigh quotient has none of the shift's rounding."""
    (x, scale), count = _normalised(a), a.shape[-1]
    shift = x.norm(2, (-2, -1), True) + 1
    rows = _orthogonalised(x + shift * identity(count, count, f64), count)
    rows = rows / rows.norm(2, -1, True)
    values, order = (rows @ x * rows).sum(-1).sort()
    return values * scale, _rows_by(order, rows).mT
