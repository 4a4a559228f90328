"""Rotary embeddings: the angle by which each pair of features turns from one position to the next,
under each of the scalings that stretch a model's context."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

import snell
from snell import Tensor, nn
from snell.models.config import Config
from snell.models.step import Step

_ORIGINAL = "original_max_position_embeddings"

# Keys that some scaling reads, or that real configs have. transformers passes over all the others.
_FAMILIAR = {"type", _ORIGINAL, "factor", "attention_factor", "low_freq_factor", "high_freq_factor"}
_FAMILIAR |= {"beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"}
_FAMILIAR |= {"short_factor", "long_factor", "attn_factor", "extrapolation_factor", "finetuned"}
_FAMILIAR |= {"max_position_embeddings", "mrope_section", "mrope_interleaved"}


@dataclass(frozen=True, eq=False)
class Rope:
    theta: float
    frequencies: NDArray[np.float32]
    positions: int  # that it reaches
    magnitude: float = 1
    # In a text that is longer than `short`, the frequencies switch, or else slow as it grows.
    short: int | None = None
    long: NDArray[np.float32] | None = None
    growth: float | None = None
    is_interleaved: bool = False  # whether the features that turn together are neighbours
    axes: tuple[int, ...] = ()  # of a picture, along which each pair turns: time, rows or columns

    def rotary(self, step: Step) -> Callable[[Tensor], Tensor]:
        """It turns as many of a head's first features as it has frequencies for."""
        if not (width := 2 * len(self.frequencies)):
            return lambda x: x
        turn = self._rotary(step)

        def rotate(x: Tensor) -> Tensor:
            turned = x[..., :width]
            if self.is_interleaved:  # no score changes if queries and keys are reordered alike
                turned = turned.unflatten(-1, (-1, 2)).mT.flatten(-2)
            if width == x.shape[-1]:
                return turn(turned)
            return snell.cat([turn(turned), x[..., width:]], -1)

        return rotate

    def switched_off(self) -> "Rope":
        return Rope(self.theta, self.frequencies[:0], self.positions)

    def _rotary(self, step: Step) -> nn.Rotary:
        """A step's length counts all of the text, which a call may hold only part of. Each position
        may have its own."""
        positions, length = step.positions, step.length
        if self.axes and step.coordinates is not None:
            positions = step.coordinates[:, np.array(self.axes)]
        length = length[:, None, None] if length.ndim else length
        frequencies = Tensor._tensor(self.frequencies)
        if self.long is not None:
            frequencies = snell.where(length > self.short, self.long, frequencies)
        if self.growth:
            stretch = 1 + self.growth * (length.maximum(self.short).float() / self.short - 1)
            powers = np.linspace(0, -1, len(self.frequencies), dtype=np.float32)
            frequencies = frequencies * (stretch.log2() * powers).exp2()
        return nn.Rotary(positions, frequencies, self.magnitude)

    def slowed(self, factors: object, kept: object = 0.0) -> "Rope":
        """Each frequency keeps a share of itself, and the rest is divided by its factor."""
        base, share = self.frequencies, np.asarray(kept, np.float32)
        blend = base * share + base / np.asarray(factors, np.float32) * (1 - share)
        return replace(self, frequencies=blend)


def _linear(rope: Rope, given: Config) -> Rope:
    return rope.slowed(given.number("factor"))


def _dynamic(rope: Rope, given: Config) -> Rope:
    factor = given.number("factor")
    reach = max(rope.positions, int(rope.positions * factor))
    return replace(rope, positions=reach, short=rope.positions, growth=factor)


def _llama3(rope: Rope, given: Config) -> Rope:
    """Short waves stay, long ones stretch, and those between blend."""
    waves = given.count(_ORIGINAL, rope.positions) * rope.frequencies / (2 * math.pi)
    low, high = given.number("low_freq_factor"), given.number("high_freq_factor")
    kept = np.clip((waves - low) / (high - low), 0, 1) if high > low else waves > low
    return rope.slowed(given.number("factor"), kept)


def _yarn(rope: Rope, given: Config) -> Rope:
    """The same, with the blend running over the pairs, and with sharper attention."""
    original, pairs = given.count(_ORIGINAL, rope.positions), len(rope.frequencies)
    factor = given.number("factor", rope.positions / original)

    def pair_that_turns(key: str, usual: float) -> float:
        turns = given.number(key, 0, zero=True) or usual  # over the original length
        return pairs * math.log(original / (2 * math.pi * turns), max(rope.theta, 1.01))

    low, high = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if given.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    kept = 1 - np.clip((np.arange(pairs) - low) / (high - low or 0.001), 0, 1)

    def sharpness(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    own, shared = (given.number(key, 0, zero=True) for key in ("mscale", "mscale_all_dim"))
    usual = sharpness(own) / sharpness(shared) if own and shared else sharpness(1)
    return replace(
        rope.slowed(factor, kept),
        positions=max(rope.positions, int(original * factor)),
        magnitude=given.number("attention_factor", usual),
    )


def _longrope(rope: Rope, given: Config) -> Rope:
    """A factor for each pair: one list for texts of the original length, and one for longer."""
    original, pairs = given.count(_ORIGINAL, rope.positions), len(rope.frequencies)
    factor = given.number("factor", rope.positions / original)
    short, long = (rope.slowed(given.numbers(f"{x}_factor", pairs)) for x in ("short", "long"))
    usual = math.sqrt(1 + math.log(max(factor, 1), max(original, 2)))
    magnitude = given.number("attention_factor", usual)
    return replace(short, magnitude=magnitude, short=original, long=long.frequencies)


def _proportional(rope: Rope, given: Config) -> Rope:
    """Only the first pairs turn."""
    pairs = np.arange(len(rope.frequencies))
    turns = pairs < int(given.number("partial_rotary_factor", 1) * len(pairs))
    return rope.slowed(np.where(turns, given.number("factor", 1), np.inf))


SCALINGS: dict[str, Callable[[Rope, Config], Rope]] = {
    "default": lambda rope, _: rope,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}


def with_axes(rope: Rope, given: Config, usual: list[int]) -> Rope:
    """The pairs take turns among the three axes, until rows and columns have had their shares."""
    shares, pairs = given.numbers("mrope_section") or usual, range(len(rope.frequencies))
    if len(shares) < 3:
        given.refuse("mrope_section")
    return replace(rope, axes=tuple(n % 3 if n < 3 * shares[n % 3] else 0 for n in pairs))


def parse(config: Config, given: Config, theta: float, head_dim: int, positions: int) -> Rope:
    """`given` is the part of the config that describes it, and `theta` the default."""
    if original := config.get(_ORIGINAL):  # it wins in transformers too
        given = Config({**given.raw, _ORIGINAL: original}, given.where)
    theta = given.number("rope_theta", theta)
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
    periods = np.asarray(theta ** exponents.astype(np.float64), np.float32)
    plain = Rope(theta, np.reciprocal(periods), positions)
    key = "rope_type" if given.get("rope_type") else "type"
    rope: Rope = given.choice(key, "default", SCALINGS)(plain, given)
    given.read |= _FAMILIAR
    factors = given if given.get("rope_freqs") else config
    given.refuse_unread(every=bool(config.get("auto_map")))  # its own code may read any key
    if unknown := given.unknown():
        message = f"{given.where} sets {', '.join(unknown):.200}, which has no effect"
        warnings.warn(f"{message}, here or in transformers", stacklevel=2)
    # A GGUF file has Llama 3's scaling worked out, as a factor for each pair.
    if factors.get("rope_freqs"):
        rope = rope.slowed(factors.numbers("rope_freqs", head_dim // 2))
    return replace(rope, magnitude=rope.magnitude * config.number("rope_magnitude", 1))
