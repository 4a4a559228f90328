"""What the compiler hands to the runtime. It holds no graph and no weights, so it can be cached."""

from collections.abc import Mapping
from dataclasses import dataclass

from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer
from snell.compiler.link.assemble import Assembly, Named
from snell.ir.dtypes import DType
from snell.ir.symbolic import Shape, Var


@dataclass(frozen=True)
class Entry:
    dims: tuple[Var, ...]
    outputs: Mapping[str, tuple[Shape, DType]]
    assemblies: tuple[Assembly, ...]  # one for each bucket


@dataclass(frozen=True)
class Preparation:
    """An entry that runs once, at load time, to make weights from other weights."""

    entry: Entry
    inputs: Mapping[str, str]  # the weight that each input is
    outputs: Mapping[str, str]  # and that each output becomes


@dataclass(frozen=True)
class Executable:
    entries: Mapping[str, Entry]
    preparations: tuple[Preparation, ...]
    buffers: Mapping[Named, Buffer]  # the weights and state, with their layouts
    plans: Mapping[str, Mapping[str, str]]  # the recorded choices that it was planned with
    tunable: tuple[Kernel, ...]  # the kernels that are worth a search

    @property
    def kernels(self) -> list[Kernel]:
        entries = *self.entries.values(), *(x.entry for x in self.preparations)
        distinct = {id(x): x for x in entries}.values()
        waves = (wave for x in distinct for assembly in x.assemblies for wave in assembly.waves)
        return list(dict.fromkeys(call.kernel for wave in waves for call in wave))
