"""Checks the parts of a tuning record, which may have been written by anyone.

The parsers take what JSON gave, and raise ValueError with the cause. Steps get the closest look:
they are replayed by the compiler, and printed in a comment of the generated C.
"""

import re
from typing import Any

from snell.compiler.search.records import Trial
from snell.store.validation import expect, fields

Step = tuple[str | int, ...]
KEY = re.compile(r"[0-9a-f]{32}(-[0-9a-f]{16})?")  # a plan's, or a kernel's
WORD = re.compile(r"[A-Za-z0-9_./ -]{0,64}")  # nothing that could end or extend a comment
MOST_CHOICES = 4096
LONGEST_CHOICE = 512  # characters
MOST_STEPS = 1024
LONGEST_STEP = 128  # arguments
LARGEST_NUMBER = 2**31 - 1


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
