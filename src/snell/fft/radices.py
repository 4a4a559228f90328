"""How a transform's length is factored. Any factors are right, and these are the fast ones."""

import math

LARGEST_RADIX = 200  # a larger prime takes more work than Bluestein's two longer transforms
LANES, PANEL = 8, 16  # floats in a vector, and in the columns of a matmul's register tile
FAR_FROM_PANEL = 1 / 4  # what each doubling or halving of the wide radix adds to the time


def primes(length: int) -> list[int]:
    """Its prime factors, from the smallest."""
    found, prime = [], 2
    while prime * prime <= length:
        while length % prime == 0:
            found.append(prime)
            length //= prime
        prime += 1
    return [*found, length] if length > 1 else found


def narrow_radices(length: int) -> list[int]:
    """Radix 4 takes the work of two steps of radix 2, in one pass over the data."""
    factors = primes(length)
    fours, twos = divmod(factors.count(2), 2)
    return [2] * twos + [x for x in factors if x != 2] + [4] * fours


def wide_radix(length: int) -> int:
    """A first radix whose results fill whole vectors, for all the later steps to work on."""

    def cost(radix: int) -> float:
        lanes_per_result = math.ceil(radix / LANES) * LANES / radix
        return lanes_per_result * (1 + FAR_FROM_PANEL * abs(math.log2(radix / PANEL)))

    return min((x for x in range(1, LARGEST_RADIX + 1) if length % x == 0), key=cost)


def whole_panels(count: int) -> int:
    """Half of a spectrum is padded so, for the transforms of other dims to take it in vectors."""
    return math.ceil(count / PANEL) * PANEL


def fast_length(least: int) -> int:
    """The next that is a whole panel times small primes."""
    panels = math.ceil(least / PANEL)
    while max(primes(panels), default=1) > 5:
        panels += 1
    return panels * PANEL
