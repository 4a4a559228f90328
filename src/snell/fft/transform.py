"""The discrete Fourier transform along one dim, in O(n log n), as a chain of small matmuls.

Each step of Cooley and Tukey's algorithm sums over the slowest digit of the input's index, and
gives the next digit of the output's, from the fastest. A step is a contraction with a small dense
matrix, so the compiler tiles and fuses it as it does any other.

Here a complex tensor is a real one, in which the dim after the transformed one holds the parts.
That dim has size one if there is no imaginary part.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from snell.fft import radices
from snell.ir.dtypes import Array
from snell.tensor.tensor import Tensor

LARGEST_TABLE = 1 << 16  # complex numbers. A larger one would crowd the data out of the cache
FUSED_STEPS = 4  # narrow ones, whose tiles still fit the cache. Joining their digits ends a kernel


@dataclass(frozen=True)
class Transform:
    """Its input may be shorter than `length`, and then ends in zeros that cost nothing."""

    length: int
    outputs: int  # how many of the first results are wanted
    sign: int = -1  # of the exponent
    scale: float = 1
    parts: int = 2  # of each result: with 1, only the real one

    def __call__(self, x: Tensor, dim: int) -> Tensor:
        """Along `dim`, of a tensor that has its parts last, as the result does."""
        x = x.movedim(-1, dim + 1)
        is_smooth = max(radices.primes(self.length), default=1) <= radices.LARGEST_RADIX
        y = self._cooley_tukey(x, dim) if is_smooth else self._bluestein(x, dim)
        return y.movedim(dim + 1, -1)

    def _cooley_tukey(self, x: Tensor, dim: int) -> Tensor:
        """Between steps, the dims are: what is left of the input, the parts, the output's digits.

        A transform along the last dim has no other for its vectors, so its first radix is wide.
        """
        has_lanes = x.ndim > dim + 2 and x._shape[-1].hi >= radices.LANES
        wide = [] if has_lanes and self.length > 1 else [radices.wide_radix(self.length)]
        steps = wide + radices.narrow_radices(self.length // math.prod(wide))
        rest, trailing = self.length // steps[0], x.ndim - dim - 2
        x = x._placed(dim, 0, math.ceil(x.shape[dim] / rest) * rest)._kept()
        for n in range(len(steps)):
            x = self._step(x, dim, steps, n, is_wide=n < len(wide))
            narrow_steps = n + 1 - len(wide)
            if n == len(steps) - 1 or narrow_steps % FUSED_STEPS == 0:
                x = x.flatten(dim + 2, x.ndim - trailing - 1)
        return x.squeeze(dim).transpose(dim, dim + 1).narrow(dim, 0, self.outputs)

    def _step(self, x: Tensor, dim: int, steps: list[int], n: int, is_wide: bool) -> Tensor:
        """Its twiddle factors are folded into a matrix for each element of the rest, unless that
        would take too much room, or leave a wide step's matrix with no rows to share it."""
        radix, rest, done = steps[n], math.prod(steps[n + 1 :]), math.prod(steps[:n])
        x = x.unflatten(dim, (x.shape[dim] // rest, rest))
        is_folded = rest == 1 or (not is_wide and rest * radix * radix <= LARGEST_TABLE)
        offsets = np.arange(rest if is_folded else 1)[:, None, None]
        outputs = np.arange(radix if rest > 1 else math.ceil(self.outputs / done))[:, None]
        places = np.arange(x.shape[dim]) * rest + offsets
        roots = self._roots(outputs * places, radix * rest) * (1 if n else self.scale)
        y = _contracted(x, dim, roots, self.parts if rest == 1 else 2)
        return y if is_folded else self._twiddled(y, dim, radix, steps[n + 1 :])

    def _twiddled(self, x: Tensor, dim: int, radix: int, later: list[int]) -> Tensor:
        """Many factors are the products of two short tables, by the index's high and low digits."""
        rest = math.prod(later)

        def factors(offsets: Array) -> Array:
            return self._roots(offsets[..., None] * np.arange(radix), radix * rest)

        if rest * radix <= LARGEST_TABLE:
            return _times(x, dim, factors(np.arange(rest)))
        low = min((math.prod(later[n:]) for n in range(len(later))), key=lambda n: n + rest // n)
        x = _times(x, dim, factors(np.arange(0, rest, low)), each=low)
        return _times(x, dim, factors(np.arange(low)))

    def _bluestein(self, x: Tensor, dim: int) -> Tensor:
        """As a convolution with a chirp, since 2 j k is j j + k k - (k - j) (k - j)."""
        inputs = x.shape[dim]
        longer = radices.fast_length(inputs + self.outputs - 1)

        def chirp(places: Array) -> Array:
            return self._roots(places * places, 2 * self.length)

        distances = np.arange(1 - inputs, self.outputs)
        kernel = np.zeros(longer, np.complex128)
        kernel[distances] = chirp(distances).conj() * (self.scale / longer)
        forward = Transform(longer, longer)
        x = _times(x, dim, chirp(np.arange(inputs)))
        x = _times(forward._cooley_tukey(x, dim), dim, np.fft.fft(kernel))
        x = replace(forward, outputs=self.outputs, sign=1)._cooley_tukey(x, dim)
        return _times(x, dim, chirp(np.arange(self.outputs))).narrow(dim + 1, 0, self.parts)

    def _roots(self, powers: Array, order: int) -> Array:
        """Of unity, in f64. Whole quarter turns are taken out first, so that those are exact."""
        quarters, remainder = np.divmod(4 * (powers % order), order)
        turns = np.array([1, 1j * self.sign, -1, -1j * self.sign])[quarters]
        roots: Array = turns * np.exp(0.5j * self.sign * np.pi * remainder / order)
        return roots


def _table(factors: Array, like: Tensor, parts: int = 2) -> Tensor:
    """With their parts as the second dim."""
    both = np.stack([factors.real, factors.imag][:parts], 1)
    return Tensor._tensor(both.astype(like.dtype.numpy))


def _contracted(x: Tensor, dim: int, roots: Array, parts: int) -> Tensor:
    """Roots of (rest, output, input) take x from (input, rest, part) to (rest, part, output)."""
    others = x.ndim - dim - 3
    by_part = np.stack([roots, 1j * roots][: x.shape[dim + 2]], -1)
    matrix = _table(by_part, x, parts)
    matrix = matrix.reshape(*matrix.shape[:3], *[1] * others, *matrix.shape[3:])
    x = x.movedim(dim, -1).movedim(dim + 1, -1).unsqueeze(dim + 1).unsqueeze(dim + 1)
    return x._contract(matrix, [-2, -1])


def _times(x: Tensor, dim: int, factors: Array, each: int = 1) -> Tensor:
    """Each row of the factors serves so many steps of `dim` in turn, and then they start again."""
    laps = x.shape[dim] // (len(factors) * each)

    def term(part: int) -> Tensor:
        table = _table(factors * 1j**part, x).repeat_interleave(each, 0)
        table = table.repeat(laps, *[1] * (table.ndim - 1))
        table = table.reshape(*table.shape, *[1] * (x.ndim - dim - table.ndim))
        return x.narrow(dim + 1, part, 1) * table

    return term(0) + term(1) if x.shape[dim + 1] == 2 else term(0)
