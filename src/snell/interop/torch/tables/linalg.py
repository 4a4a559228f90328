"""Factorisations and solves, with LAPACK's conventions.

Those leave the signs of singular vectors and eigenvectors open, so no row gives them.
"""

from collections.abc import Sequence
from typing import Any

from snell import linalg
from snell.interop.torch.tables.registry import last_resorts
from snell.linalg import elimination, householder, triangular
from snell.linalg.functions import NOT_DEFINITE, SINGULAR, inverted, solved
from snell.linalg.matrices import batched_as, diagonal, first_failure, identity
from snell.tensor.tensor import Tensor

# Each step of snell's loops passes over the whole batch. That beats a call of LAPACK for each small
# matrix, and loses to its blocked algorithms for a large one.
LONGEST_ELIMINATED, LONGEST_ROTATED = 16, 8


def _reported(x: Tensor, has_failed: Tensor, problem: str, raises: bool) -> tuple[Tensor, Tensor]:
    """With the `info` of an operator that may leave errors to its caller."""
    return x._requiring(~has_failed.any(), problem) if raises else x, first_failure(has_failed)


def _cholesky(a: Tensor, *, upper: bool = False, check_errors: bool = False) -> Sequence[Tensor]:
    factor = triangular.cholesky(a, upper)
    return _reported(factor, ~(diagonal(factor) > 0), NOT_DEFINITE, check_errors)


def _cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    count = factor.shape[-1]
    inverse = triangular.cholesky_solve(factor, identity(count, count, factor.dtype), upper)
    return inverse._requiring(diagonal(factor).ne(0).all(), SINGULAR.format("cholesky_inverse"))


def _triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unit: bool = False
) -> Sequence[Tensor]:
    x = triangular.solve(a.mT if transpose else a, b, upper != transpose, unit)
    return x, batched_as(a, b)


def _factored(a: Tensor, name: str, raises: bool) -> tuple[elimination.Factors, Tensor]:
    packed, pivots = elimination.factor(a)
    packed, info = _reported(packed, diagonal(packed).eq(0), SINGULAR.format(name), raises)
    return elimination.Factors(packed, pivots), info


def _pivoting(pivot: bool) -> None:
    if not pivot:
        raise NotImplementedError("it always pivots")


def _lu_factor(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> Sequence[Tensor]:
    _pivoting(pivot)
    factors, info = _factored(a, "lu_factor", check_errors)
    return *factors, info


def _lu(a: Tensor, *, pivot: bool = True) -> Sequence[Tensor]:
    _pivoting(pivot)
    return linalg.lu(a)


def _lu_unpack(
    packed: Tensor, pivots: Tensor, data: bool = True, order: bool = True, *, like: list[Tensor]
) -> Sequence[Tensor]:
    permutation = elimination.permutation(pivots, packed.shape[-2]) if order else like[0]
    return permutation, *(elimination.triangles(packed) if data else like[1:])


def _solve(
    a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False
) -> Sequence[Tensor]:
    factors, info = _factored(a, "solve", check_errors)
    return solved(factors, b, left), *factors, info


def _inverse(a: Tensor, *, check_errors: bool = False) -> Sequence[Tensor]:
    factors, info = _factored(a, "inv", check_errors)
    return inverted(factors), info


def _determinant(a: Tensor, *, is_contiguous: bool) -> Sequence[Tensor]:
    """Eager factors the transpose of a contiguous matrix, and its gradient counts on that."""
    factors = elimination.factor(a.mT if is_contiguous else a)
    return elimination.determinant(factors), *factors


def _slogdet(a: Tensor, *, is_contiguous: bool) -> Sequence[Tensor]:
    factors = elimination.factor(a.mT if is_contiguous else a)
    return *elimination.signed_logarithm(factors), *factors


def _ormqr(
    packed: Tensor, scales: Tensor, x: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    y = householder.multiply(packed, scales, x if left else x.mT, transpose == left)
    return y if left else y.mT


def _svd(
    a: Tensor, full: bool = False, vectors: bool = True, *, like: list[Tensor], **_: Any
) -> Sequence[Tensor | None]:
    u, vh = (None, None) if vectors else like[::2]
    return u, linalg.svdvals(a), vh


def _eigh(
    a: Tensor, triangle: str = "L", vectors: bool = True, *, like: list[Tensor]
) -> Sequence[Tensor | None]:
    return linalg.eigvalsh(a, triangle), None if vectors else like[1]


last_resorts(
    {
        "cholesky": lambda a, upper=False: linalg.cholesky(a, upper=upper),
        "linalg_cholesky_ex": _cholesky,
        "cholesky_solve": lambda b, a, upper=False: triangular.cholesky_solve(a, b, upper),
        "cholesky_inverse": _cholesky_inverse,
        "linalg_solve_triangular": linalg.solve_triangular,
        "triangular_solve": _triangular_solve,
        "linalg_lu_factor_ex": _lu_factor,
        "linalg_lu": _lu,
        "lu_unpack": _lu_unpack,
        "linalg_lu_solve": linalg.lu_solve,
        "_linalg_solve_ex": _solve,
        "linalg_inv_ex": _inverse,
        "_linalg_det": _determinant,
        "_linalg_slogdet": _slogdet,
        "geqrf": householder.factor,
        "linalg_qr": linalg.qr,
        "linalg_householder_product": lambda a, tau: householder.basis(a, tau, a.shape[-1]),
        "ormqr": _ormqr,
        "linalg_matrix_exp": linalg.matrix_exp,
    },
    beyond=LONGEST_ELIMINATED,
)
last_resorts(
    {"_linalg_svd": _svd, "_linalg_eigh": _eigh, "linalg_pinv.atol_rtol_tensor": linalg.pinv},
    beyond=LONGEST_ROTATED,
)
