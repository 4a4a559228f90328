"""A graph's dims as PyTorch's symbolic sizes, for one traced call."""

from collections.abc import Sequence
from typing import Any

from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from snell.errors import UnsupportedError
from snell.interop.torch import symbols
from snell.ir.graph import Guard
from snell.ir.symbolic import Expr
from snell.tensor.base import fail, origin

FIRST_EXAMPLE = 37  # of a dim's size: not 0 or 1, which PyTorch takes as constants


class Dims:
    """Each distinct expression is a symbol of its own."""

    def __init__(self, sizes: Sequence[Expr]) -> None:
        self.environment = ShapeEnv() if sizes else None
        self.sizes: dict[symbols.Symbol, Expr] = {}
        self._theirs: dict[Expr, Any] = {}
        dims = sorted({dim for size in sizes for dim in size.leaves})
        examples = {x: min(max(FIRST_EXAMPLE + 4 * n, x.lo), x.hi) for n, x in enumerate(dims)}
        for n, size in enumerate(dict.fromkeys(sizes)):
            assert self.environment
            example, source = size.evaluate(examples), ConstantSource(f"size{n}")
            symbol = self.environment.create_symbol(example, source, DimDynamic.DYNAMIC)
            self.sizes[symbol] = size
            self._theirs[size] = self.environment.create_symintnode(symbol, hint=example)

    def __getitem__(self, value: Any) -> Any:
        return self._theirs[value] if isinstance(value, Expr) else value

    def assume(self, graph: Any, name: str) -> None:
        """A call is refused if its sizes would have taken PyTorch down another path."""
        for size, theirs in self._theirs.items():
            if symbols.value(theirs, self.sizes) != size:
                fail(f"PyTorch's {name} needs a fixed size, and not {size}", UnsupportedError)
        for condition in symbols.assumptions(self.environment) if self.environment else ():
            if condition.free_symbols:
                slack = symbols.slack(condition, self.sizes)
                if slack.lo < 0 and graph is None:
                    fail(f"PyTorch's {name} needs fixed sizes here", UnsupportedError)
                if slack.lo < 0:
                    problem = f"PyTorch's {name} takes another path at these sizes\n  {origin()}"
                    graph._guards.append(Guard(slack, problem))
