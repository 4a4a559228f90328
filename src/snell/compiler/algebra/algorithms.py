"""The rules that cut a sum's axes into blocks or tiles, and so turn one definition into several.

They aren't in the e-graph, since each has a size to choose, which only a device can rank.
"""

from collections.abc import Callable

from snell.compiler.algebra import heuristics
from snell.compiler.algebra.bilinear import bilinear
from snell.compiler.algebra.blocks import blocks
from snell.compiler.algebra.definitions import Form
from snell.compiler.kernel import online
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.work import operations

RULES: dict[str, Callable[[Kernel, Form], dict[str, Form]]] = {
    "bilinear": bilinear,
    "blocks": blocks,
}


def algorithms(kernel: Kernel, form: Form) -> dict[str, Form]:
    """For each other way to compute one of a form's definitions, those that take its place."""
    value = kernel.stores[0].value
    is_plain = kernel.is_definition and kernel.reductions and not online.is_online(value)
    if not is_plain or operations(value) < heuristics.WORTH_AN_ALGORITHM:
        return {}
    return {name: way for rule in RULES.values() for name, way in rule(kernel, form).items()}
