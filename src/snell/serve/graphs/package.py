"""A `.snell` file that is to be served, with what was declared about it."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from snell import ArgumentError, Program, ProgramFileError
from snell.compiler.link.executable import Executable
from snell.driver import building
from snell.driver.saving import Saved
from snell.driver.settings import Settings
from snell.errors import memory_size
from snell.ir.graph import Node, Op
from snell.llm.sources.exported import is_language_model
from snell.runtime import calls
from snell.runtime.engine import named
from snell.serve.graphs.encoder import Encoder
from snell.serve.graphs.interface import Interface


@dataclass(frozen=True)
class Declared:
    entry: str | None = None  # the one that a request gets unless it names another
    batch_dim: str | None = None
    pooling: str | None = None


@dataclass(frozen=True)
class Deployment:
    name: str
    program: Path
    tokenizer: Path | None
    declared: Declared
    version: int = 1
    created: int = 0


class Package:
    """Its file has been checked, and stays open."""

    def __init__(self, deployment: Deployment) -> None:
        declared, path = deployment.declared, deployment.program
        try:
            self.saved = Saved(path)
        except ProgramFileError as error:  # a client has no use for where the server keeps it
            raise ProgramFileError(str(error).replace(str(path), repr(deployment.name))) from None
        if is_language_model(self.saved):
            raise ArgumentError("it is a language model: start a server with `snell serve FILE`")
        self.functions = functions = self.saved.functions
        self.entry = declared.entry or (next(iter(functions)) if len(functions) == 1 else "main")
        if self.entry not in functions:
            raise ArgumentError(f"give --entry one of the entry points {list(functions)}")
        dims = sorted({dim.name for x in functions.values() for dim in x.dims})
        if declared.batch_dim not in (None, *dims):
            raise ArgumentError(f"there is no dim {declared.batch_dim!r} to batch, only {dims}")
        self.interfaces = {name: Interface(x, declared.batch_dim) for name, x in functions.items()}
        if declared.pooling and not deployment.tokenizer:
            raise ArgumentError("--pooling is for an encoder, which needs a tokenizer")
        own, tokenizer = self.interfaces[self.entry], deployment.tokenizer
        self.encoder = Encoder(own, tokenizer, declared.pooling) if tokenizer else None

    def program(self, settings: Settings, memory_limit: int | None = None) -> Program:
        """The limit is in bytes, for a call with every dim at its largest. It is checked before
        planning, and again before loading."""

        def require(*sizes: int) -> None:
            if memory_limit is not None and sum(sizes) > memory_limit:
                raise ArgumentError(
                    f"with its dims at their largest it takes {memory_size(sum(sizes))} or more, "
                    f"and the limit is {memory_size(memory_limit)} (--max-graph-memory)"
                )

        def approve(executable: Executable) -> None:
            buffers = (x.nbytes.hi for x in executable.buffers.values())
            require(*buffers, passed, max(map(calls.arena_bytes, executable.all_entries)))

        ends = ((*x.inputs.values(), *x.outputs.values()) for x in self.interfaces.values())
        passed = max(map(_nbytes, ends))
        require(
            passed, *(_nbytes(named(self.functions, x).values()) for x in (Op.WEIGHT, Op.STATE))
        )
        return building.build_saved(self.functions, self.saved.winners, None, settings, approve)


def _nbytes(nodes: Iterable[Node]) -> int:
    return sum(node.bits for node in nodes) // 8
