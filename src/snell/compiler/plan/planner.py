"""Plans one region: its form and algorithms, and which definitions are stored, split or copied.

Definitions are taken from last to first, so each one's readers are already whole kernels. The
estimate decides, and leaves the close calls to the search.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from snell.compiler.algebra.algorithms import algorithms
from snell.compiler.algebra.definitions import Form, without_dead
from snell.compiler.decisions import Choices, Options
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Layout
from snell.compiler.plan.heuristics import TRUSTED_FORMS, FusionRanker
from snell.compiler.plan.layouts import AS_ASKED, LAYOUT, LayoutItems, other_layouts
from snell.compiler.plan.space import Action, common_operands, joined
from snell.compiler.plan.split_k import split_k
from snell.compiler.scheduler import Scheduler
from snell.errors import CompilerError


@dataclass(frozen=True)
class Plan:
    kernels: tuple[Kernel, ...]
    choices: Choices  # where the estimate could hardly tell
    space: Mapping[str, Options]
    layouts: LayoutItems = ()  # of the values that aren't to have the ones that kernels ask for

    def __str__(self) -> str:
        return "\n".join(map(str, self.kernels))

    def verify(self) -> None:
        """Raise unless each kernel is well formed, and reads only what has been written."""
        pending = {buffer for kernel in self.kernels for buffer in kernel.writes}
        for kernel in self.kernels:
            kernel.verify()
            pending.difference_update(kernel.writes)
            if any(x in pending for x in kernel.reads):
                raise CompilerError(f"a kernel reads a value before it is written:\n{kernel}")


def plan(forms: Mapping[str, Form], scheduler: Scheduler[Any], recorded: Choices = {}) -> Plan:
    """The best plan by the estimate, among those that follow the recorded choices."""
    planners = {name: _Planner(form, scheduler, recorded) for name, form in forms.items()}
    if recorded.get("form") in forms:
        ranked = [recorded["form"]]
    else:
        ranked = [name for name in forms if name in TRUSTED_FORMS]
    if len(ranked) > 1:
        ranked.sort(key=lambda name: planners[name].cost * TRUSTED_FORMS[name])
    planner = planners[ranked[0]]
    kernels = tuple(planner.kernels)
    layouts = tuple(planner.layouts())
    planner.decide("form", [*ranked, *forms])
    names = sorted(planner.choices, key=lambda name: name != "form")  # the others depend on it
    return Plan(kernels, {name: planner.choices[name] for name in names}, planner.space, layouts)


class _Planner:
    def __init__(self, form: Form, scheduler: Scheduler[Any], recorded: Choices) -> None:
        self.form, self.scheduler = form, scheduler
        self.ranker = FusionRanker(form, scheduler)
        self.settled = dict(recorded)  # and what a lookahead has counted on
        self.choices: dict[str, str] = {}
        self.space: dict[str, Options] = {}

    def decide(self, name: str, rivals: Sequence[str], legal: Container[str] = ()) -> str:
        """A record may name any legal option. Only the rivals are open to the search, because a
        bad plan can be thousands of times slower than a good one, and take minutes to time."""
        choice = self.settled.get(name, "")
        if choice not in rivals and choice not in legal:
            choice = rivals[0]
        options = tuple(dict.fromkeys(map(str, [*rivals, choice])))
        if len(options) > 1:
            self.choices[name] = str(choice)
            self.space[name] = Options(options, len(options))
        return choice

    def definitions(self) -> Form:
        """The form's, each by the algorithm that is chosen for it."""
        found: list[Kernel] = []
        for kernel in self.form:
            ways = {"as written": (kernel,)} | algorithms(kernel, self.form)
            ranked = self.ranker.rank_algorithms(ways, self.form) if len(ways) > 1 else list(ways)
            found += ways[self.decide(f"algorithm of {kernel.writes[0].name}", ranked, ways)]
        return without_dead(found) if len(found) > len(self.form) else self.form

    @cached_property
    def fused(self) -> list[Kernel]:
        kernels = list(self.definitions())
        for position in reversed(range(len(kernels))):
            options = self.ranker.sensible_fusions(kernels, position)
            if len(options) > 1:
                ranking = self.ranker.rank(options, position)
                for name in ranking.inlined_too:
                    self.settled.setdefault(name, Action.INLINE)
                action = self.decide(kernels[position].writes[0].name, ranking.actions, options)
                kernels = options[Action(action)]
        return self.with_siblings_joined(kernels)

    def with_siblings_joined(self, kernels: list[Kernel]) -> list[Kernel]:
        """A kernel may join the last one before it with which it has an operand in common."""
        found: list[Kernel] = []
        for kernel in kernels:
            for position, first in reversed(list(enumerate(found))):
                if operands := common_operands(first, found[position + 1 :], kernel):
                    both = joined(first, kernel)
                    ranked = self.ranker.rank_joining(operands, [first, kernel], both)
                    if self.decide(f"sibling of {kernel.writes[0].name}", ranked) == "joined":
                        kernel = both
                        del found[position]
                    break
            found.append(kernel)
        return found

    @cached_property
    def kernels(self) -> list[Kernel]:
        found = []
        for kernel in self.summarised():
            if kernel.is_setup:
                found.append(kernel)
                continue
            for part in self.split(kernel):
                ways = self.scheduler.operand_copies(part)
                found += ways[self.decide(f"operands of {part.writes[0].name}", list(ways))]
        return found

    def summarised(self) -> list[Kernel]:
        """With the kernels that summarise masks. Those with one mask share its summary."""
        found = []
        for position, kernel in enumerate(self.fused):
            ways = self.scheduler.mask_summaries(kernel, self.fused[:position])
            way = self.decide(f"masked blocks of {kernel.writes[0].name}", list(ways))
            *summaries, reader = ways[way]
            found += [*(x for x in summaries if x not in found), reader]
        return found

    def split(self, kernel: Kernel) -> list[Kernel]:
        """A kernel with too few elements to keep the device busy shares out a reduction."""
        counts = [str(count) for count in self.scheduler.workload(kernel).parts]
        parts = int(self.decide(f"parts of {kernel.writes[0].name}", counts))
        return split_k(kernel, parts) or [kernel]

    def layouts(self) -> Iterator[tuple[str, Layout]]:
        """Any dim of a value that only this region sees may be the one that lies side by side."""
        for buffer in (x.writes[0] for x in self.kernels if x.is_definition):
            if ways := other_layouts(buffer):
                name = f"{LAYOUT} {buffer.name}"
                way = self.decide(name, [AS_ASKED, *ways])
                self.space[name] = self.space[name]._replace(likely=1)
                yield from [(buffer.name, ways[way])] if way in ways else []

    @property
    def cost(self) -> float:
        """Splitting never counts as a loss: the estimate misses that a mask may hide most parts."""
        return min(self.ranker.cost(x) + self.ranker.waiting(x) for x in (self.kernels, self.fused))
