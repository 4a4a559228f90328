"""What `SNELL_DEBUG` prints."""

import sys
from collections.abc import Mapping
from typing import Any

from snell.backends.builder import Builder
from snell.compiler.link.executable import Executable
from snell.ir.graph import Function


def show(
    functions: Mapping[str, Function], executable: Executable, builder: Builder[Any], level: int
) -> None:
    """Level 1 prints the kernels and their schedules, 2 every stage, and 3 the source too."""
    sections: list[tuple[str, object]] = []
    for name, entry in executable.entries.items() if level >= 2 else ():
        sections.append((f"graph {name}", functions[name]))
        sections += [(f"{name} with {[(x.lo, x.hi) for x in a.dims]}", a) for a in entry.assemblies]
    for kernel in executable.kernels:
        schedule, name = builder.schedule(kernel), kernel.key[:8]
        sections.append((f"kernel {name}", "\n".join(map(str, [*kernel.buffers, kernel]))))
        sections.append((f"schedule {name}", schedule))
        sections += [(f"source {name}", builder.source(schedule))] if level >= 3 else []
    for title, body in sections:
        print(f"== {title}\n{body}\n", file=sys.stderr)
