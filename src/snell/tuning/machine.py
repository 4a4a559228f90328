"""The hardware that a tuning record is for, and how alike two machines are."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from snell.schedulers.hardware import Hardware

_NAME = re.compile(r"([a-z][a-z0-9-]{0,31})-(0|[1-9][0-9]{0,6})k-([1-9][0-9]{0,3})-threads")


@dataclass(frozen=True, order=True)
class Machine:
    isa: str
    private_cache: int  # KiB
    threads: int

    @classmethod
    def of(cls, hardware: Hardware) -> Self:
        return cls(hardware.name, hardware.private_cache // 1024, hardware.threads)

    @classmethod
    def parse(cls, name: str) -> Self | None:
        """Whatever this accepts is safe as the name of a folder."""
        found = _NAME.fullmatch(name)
        return cls(found[1], int(found[2]), int(found[3])) if found else None

    def __str__(self) -> str:
        return f"{self.isa}-{self.private_cache}k-{self.threads}-threads"


class Family(NamedTuple):
    kind: str  # decisions carry over only between machines of one kind
    architecture: str | None
    lanes: int


@dataclass(frozen=True)
class Kinship:
    """A machine's kind is the first word of its name, unless its back end lists that name here."""

    families: Mapping[str, Family] = field(default_factory=dict)

    def _family(self, machine: Machine) -> Family:
        first_word = machine.isa.partition("-")[0]
        return self.families.get(machine.isa, Family(first_word, machine.isa, 0))

    def are_kin(self, a: Machine, b: Machine) -> bool:
        return self._family(a).kind == self._family(b).kind

    def distance(self, a: Machine, b: Machine) -> tuple[float, ...]:
        """A key that sorts the nearest first."""
        ours, theirs = self._family(a), self._family(b)
        return (
            a.isa != b.isa,
            ours.architecture != theirs.architecture,
            _doublings(ours.lanes, theirs.lanes),
            _doublings(a.private_cache, b.private_cache),
            _doublings(a.threads, b.threads),
        )


def _doublings(a: int, b: int) -> float:
    return abs(math.log2(max(a, 1) / max(b, 1)))
