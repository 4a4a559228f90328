"""What every back end says about its device. Each scheduler's own description adds to this."""

from dataclasses import dataclass

from snell.schedulers.instructions import Instruction


@dataclass(frozen=True)
class Hardware:
    name: str
    lanes: int  # of 32 bits, that one instruction works on
    registers: int  # that one thread has
    threads: int  # tasks that run at once
    private_cache: int  # bytes of fast memory that a task has to itself
    instructions: tuple[Instruction, ...] = ()
