"""Reads the arguments of `torch.linalg`'s functions, and checks what those refuse."""

# ruff: noqa: N803

from typing import Any, NamedTuple

import numpy as np

from snell.errors import ArgumentError, DTypeError
from snell.ir.dtypes import f32, f64
from snell.ir.symbolic import maximum
from snell.linalg import elimination, exponential, householder, jacobi, triangular
from snell.linalg.elimination import Factors
from snell.linalg.matrices import batched_as, diagonal, identity, symmetric
from snell.tensor.base import fail
from snell.tensor.complex_numbers import as_tensor
from snell.tensor.ops.arithmetic import Operand
from snell.tensor.tensor import Tensor, zeros

NOT_DEFINITE = "cholesky: the matrix is not positive-definite"
SINGULAR = "{}: the matrix is singular"


class LU(NamedTuple):
    P: Tensor
    L: Tensor
    U: Tensor


class QR(NamedTuple):
    Q: Tensor
    R: Tensor


class SVD(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class Eigen(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class Slogdet(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def _matrices(given: Operand) -> Tensor:
    a: Tensor = as_tensor(given)
    if a.dtype not in (f32, f64):
        fail(f"this takes matrices of f32 or f64, not {a.dtype}", DTypeError)
    if a.ndim < 2:
        fail(f"this takes a matrix or a batch of them, not shape {a.shape}")
    return a


def _squares(given: Operand) -> Tensor:
    a = _matrices(given)
    if a.shape[-1] != a.shape[-2]:
        fail(f"this takes square matrices, not shape {a.shape}")
    return a


def _right_side(a: Tensor, given: Operand, left: bool) -> Tensor:
    """As the b of `a @ x = b`. Unless `left`, that system is the transpose of the user's."""
    b = _matrices(given)
    if b.dtype != a.dtype:
        fail(f"a system's sides are {a.dtype} and {b.dtype}: cast one of them first", DTypeError)
    if b.shape[-2 if left else -1] != a.shape[-1]:
        fail(f"a system of shape {a.shape} can't have a right side of shape {b.shape}")
    return b if left else b.mT


def _regular(factors: Factors, name: str) -> Factors:
    is_regular = diagonal(factors.LU).ne(0)
    return factors._replace(LU=factors.LU._requiring(is_regular.all(), SINGULAR.format(name)))


def _without_nans(given: Operand, name: str) -> Tensor:
    a = _matrices(given)
    return a._requiring(~a.isnan().any(), f"{name}: the matrix has a NaN")


def cholesky(A: Operand, *, upper: bool = False) -> Tensor:
    factor = triangular.cholesky(_squares(A), upper)
    return factor._requiring((diagonal(factor) > 0).all(), NOT_DEFINITE)


def solve_triangular(
    A: Operand, B: Operand, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    a = _squares(A)
    x = triangular.solve(a if left else a.mT, _right_side(a, B, left), upper == left, unitriangular)
    return x if left else x.mT


def lu_factor(A: Operand) -> Factors:
    return _regular(elimination.factor(_matrices(A)), "lu_factor")


def lu(A: Operand) -> LU:
    a = _matrices(A)
    packed, pivots = elimination.factor(a)
    order = elimination.permutation(pivots, a.shape[-2])
    return LU(order.to(a.dtype), *elimination.triangles(packed))


def lu_solve(
    LU: Operand, pivots: Operand, B: Operand, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    packed, exchanges = _squares(LU), Tensor._index(pivots)
    if exchanges.shape != packed.shape[:-1]:
        fail(f"factors of shape {packed.shape} can't have pivots of shape {exchanges.shape}")
    b = _right_side(packed, B, left)
    x = elimination.solve(Factors(packed, exchanges), b, transposed=adjoint == left)
    return x if left else x.mT


def solve(A: Operand, B: Operand, *, left: bool = True) -> Tensor:
    """`B` may also be a vector, or a batch with a vector for each matrix."""
    return solved(_regular(elimination.factor(_squares(A)), "solve"), as_tensor(B), left)


def solved(factors: Factors, b: Tensor, left: bool) -> Tensor:
    if left and (b.ndim == 1 or b.shape == factors.LU.shape[:-1]):
        return lu_solve(*factors, b[..., None]).squeeze(-1)
    return lu_solve(*factors, b, left=left)


def inv(A: Operand) -> Tensor:
    a = _squares(A)
    return inverted(_regular(elimination.factor(a), "inv"))


def inverted(factors: Factors) -> Tensor:
    count = factors.LU.shape[-1]
    return elimination.solve(factors, identity(count, count, factors.LU.dtype))


def det(A: Operand) -> Tensor:
    return elimination.determinant(elimination.factor(_squares(A)))


def slogdet(A: Operand) -> Slogdet:
    return Slogdet(*elimination.signed_logarithm(elimination.factor(_squares(A))))


def qr(A: Operand, mode: str = "reduced") -> QR:
    if mode not in ("reduced", "complete", "r"):
        fail(f"mode is 'reduced', 'complete' or 'r', not {mode!r}", ArgumentError)
    q, r = householder.qr(_matrices(A), mode == "complete")
    return QR(zeros(0, dtype=q.dtype) if mode == "r" else q, r)


def matrix_exp(A: Operand) -> Tensor:
    a = _squares(A)
    return exponential.exponential(a).to(a.dtype)


def matrix_power(A: Operand, n: int) -> Tensor:
    a = _squares(A)
    if not isinstance(n, int):
        fail(f"a matrix's power is a whole number, not {n!r}", ArgumentError)
    if n < 0:
        return matrix_power(inv(a), -n)
    if n < 2:
        return a if n else batched_as(identity(a.shape[-1], a.shape[-1], a.dtype), a)
    half = matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


def eigh(A: Operand, UPLO: str = "L") -> Eigen:
    a = _squares(A)
    if UPLO not in ("L", "U", "l", "u"):
        fail(f"UPLO is 'L' or 'U', not {UPLO!r}", ArgumentError)
    return Eigen(*(x.to(a.dtype) for x in jacobi.eigh(symmetric(a, UPLO in "Uu"))))


def eigvalsh(A: Operand, UPLO: str = "L") -> Tensor:
    return eigh(A, UPLO).eigenvalues


def svd(A: Operand, full_matrices: bool = True) -> SVD:
    a = _without_nans(A, "svd")
    return SVD(*(x.to(a.dtype) for x in jacobi.svd(a, full_matrices)))


def svdvals(A: Operand) -> Tensor:
    a = _without_nans(A, "svdvals")
    return jacobi.singular_values(a).to(a.dtype)


def pinv(A: Operand, *, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Tensor:
    """Without `rtol`, it is the dtype's precision times the longer side, unless `atol` is set."""
    a = symmetric(_squares(A)) if hermitian else _without_nans(A, "pinv")
    atol = Tensor._tensor(0 if atol is None else atol, f64)
    if rtol is None:
        rtol = (atol <= 0).to(f64) * maximum(*a.shape[-2:]) * float(np.finfo(a.dtype.numpy).eps)
    return jacobi.pseudoinverse(a, atol, Tensor._tensor(rtol, f64)).to(a.dtype)
