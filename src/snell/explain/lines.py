"""From nodes back to the lines that made them."""

import functools
import linecache
import math
import re
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from snell.explain.findings import Line
from snell.ir import checks
from snell.ir.graph import REDUCTIONS, VIEWS, Node, Op
from snell.ir.symbolic import Var
from snell.store.versions import PACKAGE

_ORIGIN = re.compile(r"at (.*):(\d+), in (.*)", re.DOTALL)


def base(node: Node) -> Node:
    """What a chain of views looks at."""
    while node.op in VIEWS:
        node = node.args[0]
    return node


def lines(nodes: Iterable[Node], sizes: Mapping[Var, int]) -> tuple[Line, ...]:
    """The line with the largest sum comes first, or failing that, with the most elements."""
    reduced, computed = Counter[str](), Counter[str]()
    for node in nodes:
        if base(node).op is not Op.CONST:  # equal constants are shared, whichever line made them
            domain = node.args[1] if node.op is Op.SCATTER else node
            reduced[node.origin] += _elements(node.args[0], sizes) if node.op in REDUCTIONS else 0
            computed[node.origin] += 0 if node.op in VIEWS else _elements(domain, sizes)
    origins = sorted(computed, key=lambda x: (-reduced[x], -computed[x], x))
    return tuple(filter(None, map(line, origins)))


def _elements(node: Node, sizes: Mapping[Var, int]) -> int:
    return math.prod(size.evaluate(sizes) for size in node.shape)


def line(origin: str) -> Line | None:
    if not (found := _ORIGIN.fullmatch(checks.parted(origin)[1])):
        return None
    file, number = found[1], int(found[2])
    name = _short(file, Path.cwd())
    return Line(name, number, found[3], linecache.getline(file, number).strip())


@functools.lru_cache(maxsize=256)
def _short(file: str, here: Path) -> str:
    """Relative to the package that holds it, or to the working directory."""
    path = Path(file)
    if path.is_relative_to(PACKAGE):
        return path.relative_to(PACKAGE.parent).as_posix()
    installed = [x for x in map(Path, sys.path) if x.name in ("site-packages", "dist-packages")]
    roots = (root for root in (*installed, here) if path.is_relative_to(root))
    return next((path.relative_to(root).as_posix() for root in roots), file)
