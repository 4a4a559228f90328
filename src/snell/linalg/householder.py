"""The QR factorisation by Householder's reflections, with LAPACK's signs and packed form."""

from snell.ir.symbolic import Size, minimum
from snell.linalg.matrices import batched_as, column, identity, places, row, sweep, unit_lower
from snell.tensor.tensor import Tensor, arange, where, zeros


def factor(a: Tensor) -> tuple[Tensor, Tensor]:
    """R with each reflection's vector below its diagonal, and each reflection's scale."""
    (rows, columns), steps = places(a), arange(minimum(*a.shape[-2:]))

    def reflect(carry: tuple[Tensor, Tensor], k: Tensor) -> tuple[Tensor, Tensor]:
        rest, scales = carry
        own = column(rest, k).where(rows >= k, 0)
        head, is_done = row(own, k), own.eq(0).where(rows > k, True).all(-2, True)
        image = where(is_done, head, _length(own)._negated_if(~head.signbit()))
        vector = (own / (head - image).masked_fill(is_done, 1)).masked_fill(rows.eq(k), 1)
        scale = ((image - head) / image).masked_fill(is_done, 0)
        packed = where(rows > k, vector, image.where(rows.eq(k), rest))
        rest = where(
            columns > k, _reflected(rest, vector, scale), packed.where(columns.eq(k), rest)
        )
        return rest, where(steps.eq(k), scale.squeeze(-1), scales)

    unset = zeros(*a.shape[:-2], *steps.shape, dtype=a.dtype)
    return sweep(reflect, (a, unset), steps.shape[0])


def _length(x: Tensor) -> Tensor:
    """Of a column, whose squares may not fit its dtype."""
    largest = abs(x).amax(-2, True).detach()
    return (x / largest.masked_fill(largest.eq(0), 1)).norm(2, -2, True) * largest


def _reflected(x: Tensor, vector: Tensor, scale: Tensor) -> Tensor:
    return x - vector * (scale * (vector * x).sum(-2, True))


def multiply(packed: Tensor, scales: Tensor, x: Tensor, transposed: bool = False) -> Tensor:
    """`Q @ x`, or `Q.mT @ x`."""
    vectors = unit_lower(packed)

    def reflect(y: Tensor, k: Tensor) -> Tensor:
        return _reflected(y, column(vectors, k), row(scales[..., None], k))

    return sweep(reflect, batched_as(x, packed), scales.shape[-1], reverse=not transposed)


def basis(packed: Tensor, scales: Tensor, count: Size) -> Tensor:
    """So many of Q's first columns."""
    return multiply(packed, scales, identity(packed.shape[-2], count, packed.dtype))


def qr(a: Tensor, is_complete: bool) -> tuple[Tensor, Tensor]:
    packed, scales = factor(a)
    count = a.shape[-2] if is_complete else scales.shape[-1]
    return basis(packed, scales, count), packed.narrow(-2, 0, count).triu()
