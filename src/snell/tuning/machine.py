"""The hardware that a tuning record is for, and how alike two machines are."""

import math
import re
from dataclasses import dataclass
from typing import Self

from snell.backends.cpu.targets import INSTRUCTION_SETS
from snell.schedulers.hardware import Hardware

_NAME = re.compile(r"([a-z][a-z0-9-]{0,31})-(0|[1-9][0-9]{0,6})k-([1-9][0-9]{0,3})-threads")
_FAMILIES = {isa.name: (isa.architecture, isa.lanes) for isa in INSTRUCTION_SETS}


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

    @property
    def kind(self) -> str:
        """Decisions carry over only between machines of one kind."""
        kinds = "cuda", "emulated", "webgpu"
        return next((x for x in kinds if self.isa.startswith(f"{x}-")), "cpu")

    def distance(self, other: Self) -> tuple[float, ...]:
        """A key that sorts the nearest first."""
        (ours, our_lanes), (theirs, their_lanes) = (
            _FAMILIES.get(x.isa, (x.isa, 0)) for x in (self, other)
        )
        return (
            self.isa != other.isa,
            ours != theirs,
            _doublings(our_lanes, their_lanes),
            _doublings(self.private_cache, other.private_cache),
            _doublings(self.threads, other.threads),
        )


def _doublings(a: int, b: int) -> float:
    return abs(math.log2(max(a, 1) / max(b, 1)))
