"""The user's lines for each way in which a call can fail, for when no Python runs to find them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from snell.compiler.link.executable import Call
from snell.ir import checks
from snell.ir.symbolic import Expr, as_expr
from snell.runtime.fault import BAD_INDEX, ZERO_DIVISOR


class Blame(NamedTuple):
    fault: int
    launch: int
    size: Expr  # that a bad index was for
    check: int  # if not zero, the index with which a check of values fails
    lines: str  # a check's start with its message, and others with a line break


def blames(launches: Sequence[Call]) -> Iterator[Blame]:
    for number, launch in enumerate(launches):
        lines: dict[tuple[str | None, int, Expr], dict[str, None]] = {}
        for origin, shape in launch.suspects:
            message, line = checks.parted(origin)
            for size in shape or [as_expr(0)]:
                fault = BAD_INDEX if shape else ZERO_DIVISOR
                lines.setdefault((message, fault, size), {})[line] = None
        for (message, fault, size), own in lines.items():
            check = 0 if message is None else checks.failing_index(message)
            yield Blame(fault, number, size, check, f"{message or ''}\n  " + "\n  or ".join(own))
