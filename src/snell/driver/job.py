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


@dataclass(frozen=True)
class Job:
    outlines: Mapping[str, Function]  # enough of the functions to call them
    whole: Callable[[], Mapping[str, Function]]  # all of them, which may have to be traced
    weights: Mapping[str, Data]
    origin: Origin | None
    builder: Builder[Any]
    admits: Callable[[Executable], bool]  # whether the caller has room for it
    load_seconds: float  # that the first version took

    def load(self, executable: Executable, like: CompiledEngine) -> CompiledEngine:
        return self.builder.reload(like, executable, self.weights, self.origin)

    def program(self, engine: CompiledEngine) -> LoadedProgram:
        return LoadedProgram(self.outlines, engine, "")
