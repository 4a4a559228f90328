"""Learning rates, as functions of the number of steps that have been taken."""

import math
from collections.abc import Callable

import snell
from snell import ArgumentError, Tensor

Schedule = Callable[[Tensor], Tensor]


def linear(peak: float, steps: int, *, warmup: int = 0, final: float = 0.0) -> Schedule:
    """Climbs to `peak` in `warmup` steps, falls to `final` after `steps` in all, and stays."""
    return _falling(lambda done: 1 - done, peak, steps, warmup, final)


def cosine(peak: float, steps: int, *, warmup: int = 0, final: float = 0.0) -> Schedule:
    """As `linear`, along half of a cosine wave."""
    return _falling(lambda done: ((done * math.pi).cos() + 1) / 2, peak, steps, warmup, final)


def step_decay(first: float, step_size: int, gamma: float = 0.1) -> Schedule:
    if step_size < 1:
        raise ArgumentError(f"step_size is one or more, not {step_size}")
    return lambda step: gamma ** (step // step_size).double() * first


def _falling(curve: Schedule, peak: float, steps: int, warmup: int, final: float) -> Schedule:
    if not 0 <= warmup < steps:
        raise ArgumentError(f"a warmup of {warmup} steps doesn't fit within {steps}")

    def rate(step: Tensor) -> Tensor:
        taken = step.double()
        left = curve(((taken - warmup) / (steps - warmup)).clamp(0, 1))
        climbing = (taken + 1) * (peak / max(warmup, 1))
        return snell.where(step < warmup, climbing, final + left * (peak - final))

    return rate
