"""Checks the parts of a tuning record, which may have been written by anyone.

The parsers take what JSON gave, and raise ValueError with the cause. Steps get the closest look:
they are replayed by the compiler, and printed in a comment of the generated C.
"""

import functools
import inspect
import itertools
import math
import re
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.terms import Load, Reduce
from snell.compiler.search.rounds import Trial
from snell.schedulers.rewrites import REWRITES
from snell.schedulers.schedule import Step

KEY = re.compile(r"[0-9a-f]{32}(-[0-9a-f]{16})?")  # a plan's, or a kernel's
WORD = re.compile(r"[A-Za-z0-9_./ -]{0,64}")  # nothing that could end or extend a comment
MOST_CHOICES = 4096
LONGEST_CHOICE = 512  # characters
MOST_STEPS = 1024
LONGEST_STEP = 128  # arguments
LARGEST_NUMBER = 2**31 - 1
OVERHANG = 256  # elements by which a tile may be longer than a short axis
SPARE_STAGES = 8  # that steps may add, besides one for each load and reduction


def expect(condition: object, what: str, found: object) -> None:
    if not condition:
        raise ValueError(f"expected {what}, and found {reprlib.repr(found)}")


def fields(value: Any, *names: str) -> list[Any]:
    exact = isinstance(value, dict) and value.keys() == set(names)
    expect(exact, f"an object with the fields {', '.join(names)}", value)
    return [value[name] for name in names]


def choices(value: Any) -> dict[str, str]:
    fits = isinstance(value, dict) and len(value) <= MOST_CHOICES
    expect(fits, f"an object of at most {MOST_CHOICES} choices", value)
    for text in (*value, *value.values()):
        plain = isinstance(text, str) and len(text) <= LONGEST_CHOICE and text.isprintable()
        expect(plain, "a short line of text in a choice", text)
    return dict(value)


def steps(value: Any) -> tuple[Step, ...] | None:
    if value is None:
        return None
    fits = isinstance(value, list) and len(value) <= MOST_STEPS
    expect(fits, f"a list of at most {MOST_STEPS} steps", value)
    for step in value:
        shaped = isinstance(step, list) and 2 <= len(step) <= LONGEST_STEP
        named = shaped and isinstance(step[0], str) and isinstance(step[1], str)
        expect(named, "a step with a rewrite, a stage and a few arguments", step)
        for x in step:
            if isinstance(x, str):
                expect(WORD.fullmatch(x), "a plain name in a step", x)
            else:
                in_range = type(x) is int and 0 <= x <= LARGEST_NUMBER
                expect(in_range, f"a whole number from 0 to {LARGEST_NUMBER} in a step", x)
    return tuple(map(tuple, value))


def trial(value: Any) -> Trial:
    decided, seconds, at, features = fields(value, "choices", "seconds", "at", "features")
    expect(isinstance(features, list), "a list of features", features)
    for x in (at, *features, *([] if seconds is None else [seconds])):
        expect(type(x) in (int, float) and abs(x) < 1e300, "a finite number in a trial", x)
    expect(seconds is None or seconds >= 0, "a time", seconds)
    return Trial(choices(decided), seconds, at, tuple(features))


def well_typed(steps: Sequence[Step]) -> bool:
    """Whether this compiler has these rewrites, with names and numbers in the same places."""
    return all(
        name in REWRITES
        and all(
            isinstance(x, kind)
            for x, kind in zip(arguments, _kinds(REWRITES[str(name)]), strict=False)
        )
        for name, _, *arguments in steps
    )


@functools.cache
def _kinds(rewrite: Callable[..., object]) -> tuple[type, ...]:
    """The types of a rewrite's arguments, after the schedule and the stage."""
    parameters = [*inspect.signature(rewrite, eval_str=True).parameters.values()][2:]
    return tuple(
        itertools.chain.from_iterable(
            [x.annotation if x.annotation in (int, str) else object]
            * (LONGEST_STEP if x.kind is x.VAR_POSITIONAL else 1)
            for x in parameters
        )
    )


def in_proportion(steps: Sequence[Step], kernel: Kernel) -> bool:
    """Legal steps can be absurd: vast splits fill the memory, and endless stages take hours."""
    added = sum(step[0] in ("offset", "stage_tile") for step in steps)
    if added > SPARE_STAGES + sum(isinstance(x, Load | Reduce) for x in kernel.terms):
        return False
    longest = {axis.name: 2 * axis.extent.hi + OVERHANG for axis in kernel.all_axes}
    pairs = (pair for step in steps for pair in itertools.pairwise(step[2:]))
    return all(n <= longest.get(str(axis), math.inf) for axis, n in pairs if isinstance(n, int))
