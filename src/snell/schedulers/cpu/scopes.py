"""Where the emitter stands in a loop nest: what is left of each axis, and the tiles in sight."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import Axis
from snell.ir.symbolic import Expr, Shape, as_expr
from snell.schedulers.cpu.nest import Register, Statement
from snell.schedulers.stages import Loop


@dataclass(frozen=True)
class Window:
    start: Expr
    size: Expr


@dataclass(frozen=True)
class Scope:
    windows: dict[Axis, Window]
    tiles: dict[Buffer, tuple[Buffer, Shape]]  # the memory of each tile in sight, and its origin
    stops: dict[Axis, Expr]  # where the loops over each axis end, which a mask may bring forward
    copy: tuple[tuple[Loop, int], ...] = ()  # which step of each unrolled loop this is

    def narrowed(self, axis: Axis, start: Expr, size: Expr | int) -> "Scope":
        return replace(self, windows=self.windows | {axis: Window(start, as_expr(size))})


Code = list[Statement]
Inside = Callable[[Scope], Code]
Copy = tuple[int, ...]  # a step of each of some unrolled loops
Registers = dict[Copy, dict[Copy, Register]]  # by element, then by partial sum
