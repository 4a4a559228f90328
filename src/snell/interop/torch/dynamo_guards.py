"""Makes a graph of `torch.compile` depend on what a jitted function in it has captured.

Dynamo doesn't look into the function, so by itself it would see no change to any of that.
"""

# mypy: allow-untyped-calls

import operator
from collections.abc import Iterable, Sequence
from types import FunctionType
from typing import Any

from snell.tensor.capture.mentions import mentions
from snell.tensor.traces import Call


def install(found: Call, roots: Sequence[object]) -> None:
    """The graph is compiled again unless the trace holds, with the very same hidden inputs."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    def holds(_: object) -> bool:
        hidden = found.trace.hidden_inputs(roots)
        return hidden is not None and all(map(operator.is_, hidden, found.hidden))

    def add(builder: Any, _: object) -> None:
        reason = "what a snell function captures is unchanged"
        builder.guard_manager.root.add_lambda_guard(holds, [reason], None)

    install_guard(GlobalStateSource().make_guard(add))


def graph_changes(values: Iterable[Any]) -> bool:
    """Whether the code traced so far assigns to any of these. Dynamo only does that at its end."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    effects = InstructionTranslator.current_tx().output.side_effects
    changed = {n for n, variable in effects.id_to_variable.items() if effects.is_modified(variable)}
    assigned = {name for names in effects.store_attr_mutations.values() for name in names}
    for value in values:
        if id(value) in changed:
            return True
        if type(value) is FunctionType:
            has_cell = not changed.isdisjoint(map(id, value.__closure__ or ()))
            if has_cell or not assigned.isdisjoint(mentions(value.__code__).globals):
                return True
    return False
