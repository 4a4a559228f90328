"""The bilinear identities of Toom and Cook, of which Winograd's are cases.

A tile of a sliding sum, y[u] = Σ x[u + r] w[r], is the transpose of a product of two polynomials.
That product can be had by evaluating both at a few points, multiplying there, and interpolating.
So a tile of m results under a window of r takes m + r - 1 products, and not m r.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from snell.ir.dtypes import Array

POINTS = 0, 1, -1, 1 / 2, -2, 2, -1 / 2  # besides infinity. These keep the errors least
MOST_PRODUCTS = len(POINTS) + 1


class Identity(NamedTuple):
    """y = results @ ((weights @ w) * (data @ x))"""

    results: Array
    weights: Array
    data: Array

    @property
    def error_growth(self) -> float:
        """How much larger its products are than the direct ones, for the worst result of a tile.
        Their rounding errors are as much larger."""
        products = np.sum(self.weights**2, 1) * np.sum(self.data**2, 1)
        return float(np.sqrt(np.max(self.results**2 @ products) / self.weights.shape[1]))


@cache
def identity(tile: int, window: int) -> Identity:
    points = np.array(POINTS[: tile + window - 2])

    def evaluation(length: int) -> Array:
        """At infinity, a polynomial is its leading coefficient."""
        return np.vstack([np.vander(points, length, increasing=True), np.eye(length)[-1]])

    # Lagrange's polynomials. Their denominators go to the weights, so the data's table is exact.
    others = [np.delete(points, n) for n in range(len(points))]
    numerators = [np.append(np.poly(roots)[::-1], 0) for roots in others]
    denominators = [np.prod(x - roots) for x, roots in zip(points, others, strict=True)]
    weights = evaluation(window) / np.append(denominators, 1)[:, None]
    return Identity(evaluation(tile).T, weights, np.vstack([*numerators, np.poly(points)[::-1]]))
