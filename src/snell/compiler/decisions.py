"""Named decisions, which are the search space.

Whatever builds a schedule asks a question at each fork. The answers are plain text, so they can be
recorded, and given again to build the same schedule. Their names are part of the tuning record's
format: to rename one takes a migration.
"""

import random
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

from snell.errors import CompilerError

Choices = Mapping[str, str]  # the option taken at each decision
T = TypeVar("T")


class IllegalError(CompilerError):
    """A rewrite doesn't apply, or would change what the kernel computes."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise IllegalError(problem)


class Options(NamedTuple):
    ranked: tuple[str, ...]  # all that are legal, the best guess first
    likely: int  # how many of the first ones the heuristics suggest


class Decisions:
    """Answers each question as `recorded` does, or else with the heuristics' first option.

    With a `shuffled` seed the heuristics have no say, and the options come in a random order.
    """

    def __init__(self, recorded: Choices = {}, shuffled: float | None = None) -> None:
        self.recorded, self.shuffled = recorded, shuffled
        self.choices: dict[str, str] = {}  # of the decisions that had more than one option,
        self.space: dict[str, Options] = {}  # and what those options were
        self.forced: dict[str, str] = {}  # the only option of each other decision
        self._latest: dict[str, str] = {}

    def choose(self, name: str, legal: Iterable[T], likely: Iterable[T] | None = None) -> T:
        """One of the `legal` options. `likely` only says which come first; by default all do."""
        by_label = {str(option): option for option in legal}
        options = self._ranked(name, by_label, map(str, by_label if likely is None else likely))
        if name in self._latest:
            # Stages that are alike ask the same question, and agree where that suits them.
            label, acceptable = self._latest[name], options.ranked[: options.likely]
        else:
            label, acceptable = self.recorded.get(name, ""), options.ranked
        if label not in acceptable:
            label = options.ranked[0]
        if name not in self._latest and len(by_label) > 1:
            self.choices[name], self.space[name] = label, options
        elif name not in self._latest:
            self.forced[name] = label
        self._latest[name] = label
        return by_label[label]

    def _ranked(self, name: str, legal: Mapping[str, object], likely: Iterable[str]) -> Options:
        if self.shuffled is not None:
            first = random.Random(f"{self.shuffled} {name}").sample(list(legal), len(legal))
        else:
            first = [label for label in dict.fromkeys(likely) if label in legal]
        return Options(tuple(dict.fromkeys([*first, *legal])), len(first))


class FirstOptions(Decisions):
    """Takes the heuristics' first option and keeps no record, so names needn't be distinct."""

    def choose(self, name: str, legal: Iterable[T], likely: Iterable[T] | None = None) -> T:
        options = list(legal)
        return next((x for x in likely or () if x in options), options[0])
