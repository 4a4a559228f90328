"""What a search needs in order to build other versions of one program."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from snell.backends.builder import Builder
from snell.compiler.link.executable import Executable
from snell.ir.graph import Data, Function
from snell.runtime.engine import CompiledEngine
from snell.runtime.program import LoadedProgram
from snell.store.weight_cache import Origin
from snell.tuning.heuristics import RELINK_SHARE


@dataclass(frozen=True)
class Job:
    outlines: Mapping[str, Function]  # enough of the functions to call them
    whole: Callable[[], Mapping[str, Function]]  # all of them, which may have to be traced
    weights: Mapping[str, Data]
    origin: Origin | None
    builder: Builder[Any]
    admits: Callable[[Executable], bool]  # whether the caller has room for it
    load_seconds: float  # that the first version took
    focus: Mapping[str, int]  # as the settings have it

    def shares_weights(self, a: Executable, b: Executable) -> bool:
        is_alike = (a.buffers, a.preparations, a.setup) == (b.buffers, b.preparations, b.setup)
        return is_alike and self.builder.can_relink

    def load(self, executable: Executable, like: CompiledEngine) -> CompiledEngine:
        if self.shares_weights(executable, like.executable):
            return self.builder.relink(like, executable)
        return self.builder.load(executable, self.weights, self.origin)

    def seconds_to_load(self, executable: Executable, like: Executable, budget: float) -> float:
        """After a search."""
        if not self.shares_weights(executable, like):
            return self.load_seconds
        return 0 if self.builder.keeps_code else min(self.load_seconds, budget * RELINK_SHARE)

    def program(self, engine: CompiledEngine) -> LoadedProgram:
        return LoadedProgram(self.outlines, engine, "")
