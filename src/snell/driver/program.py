"""The program that users get."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

from snell.backends.builder import Builder
from snell.driver import saving
from snell.errors import ArgumentError
from snell.ir.graph import Function
from snell.runtime.engine import CompiledEngine, Engine
from snell.runtime.program import LoadedProgram
from snell.tuning.encoding import Winners

if TYPE_CHECKING:
    from snell.explain import Case, Report

_T = TypeVar("_T")


class Program(LoadedProgram):
    """Call it with arrays by name, and get a dict of new NumPy arrays.

    On a GPU, if any input is already there, the results stay there, as arrays for DLPack.

    With several entry points, call `program[name](...)`. Calls from several threads take turns.
    """

    def __init__(
        self,
        functions: Mapping[str, Function],
        engine: Engine,
        device: str,
        builder: Builder[Any] | None = None,
    ) -> None:
        super().__init__(functions, engine, device)
        self._builder = builder  # the reference device has none
        self._winners: Winners = {}  # the records that it was built from
        # Set if `functions` are only outlines: it gives them whole.
        self._trace: Callable[[], Mapping[str, Function]] | None = None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file for `snell.load`: the graphs, the weights and what was tuned.

        Each state is saved with its first value, not its present one.
        """
        self._save(path, extras={})

    def _save(self, path: str | os.PathLike[str], extras: Mapping[str, bytes]) -> None:
        saving.save(self, self._functions(), self._winners, path, extras)

    def explain(self, /, **arguments: Any) -> "Report":
        """Each kernel of each entry point: where it came from, how it runs, and how fast.

        It takes any of a call's arguments: dims, and inputs, whose shapes set dims and whose
        integers are used as they are. The rest is made up. The program's state doesn't change.
        """
        from snell.explain import Case  # few processes ask, so none waits to import it

        known = {entry: [*x.dims, *x.inputs] for entry, x in self._signatures.items()}
        names = list(dict.fromkeys(name for own in known.values() for name in own))
        for name in arguments:
            if name not in names:
                raise ArgumentError(f"there is no dim or input {name!r}, only {names}")
        cases = [
            Case(entry, entry, {name: x for name, x in arguments.items() if name in own})
            for entry, own in known.items()
        ]
        return self._explain(cases, "program")

    def _explain(self, cases: "Sequence[Case]", title: str) -> "Report":
        from snell.explain import explain, require_kernels

        require_kernels(self.device)
        assert self._builder
        return explain(self, self._functions(), self._builder, cases, title)

    def _remembered(self, what: str, measure: Callable[[], tuple[_T, bool]]) -> _T:
        """A measurement that holds for as long as the machine and the kernels stay the same.

        `measure` also says whether its result is good enough to keep.
        """
        if not (builder := self._builder):
            return measure()[0]
        executable = cast(CompiledEngine, self._engine).executable
        kernels = [builder.winner_key(kernel) for kernel in executable.kernels]
        name = builder.entry("programs", str((what, kernels, list(map(str, executable.buffers)))))
        found: _T | None = builder.cache.get_object(name)
        if found is None:
            found, is_reliable = measure()
            if is_reliable:
                builder.cache.put_object(name, found)
        return found

    def _functions(self) -> Mapping[str, Function]:
        if self._trace:
            return self._trace()
        return {entry: signature.function for entry, signature in self._signatures.items()}
