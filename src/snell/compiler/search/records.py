"""What a search has learnt. It is kept outside the core, behind `Records`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from snell.compiler.decisions import Choices


@dataclass(frozen=True)
class Trial:
    choices: Choices
    seconds: float | None  # None if it was rejected
    at: float  # when it was timed, in seconds since the epoch
    features: Sequence[float] = ()  # its counts, for the cost model


@dataclass(frozen=True)
class Record:
    """What is known about one kernel, or one region's plans, on one machine."""

    choices: Choices = field(default_factory=dict)  # the winner's
    trials: Mapping[str, Trial] = field(default_factory=dict)  # by label, the oldest first
    settled: bool = False  # it was tuned elsewhere, on the same hardware, and isn't searched again


class Records(Protocol):
    def get(self, key: str) -> Record: ...
    def put(self, key: str, record: Record) -> None: ...

    def report_unfit(self, key: str) -> None:
        """Some of the choices that `get` gave don't apply, so others were taken."""
