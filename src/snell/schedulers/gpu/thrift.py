"""How much a kernel's first choices may ask for. Each kernel takes the boldest that fits."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thrift:
    accumulators: int  # for each thread of a contraction; with none, it is an ordinary reduction
    slots: int  # in a ring
    depth: int = 128  # bytes of an operand's rows in one step
    nbytes: int = 128  # that a thread of any other reduction loads at once


THRIFTS = (
    Thrift(128, 4),
    Thrift(128, 3),
    Thrift(64, 3),
    Thrift(64, 2),
    Thrift(32, 3),
    Thrift(32, 2, nbytes=64),
    Thrift(16, 2, nbytes=64),
    Thrift(16, 0, nbytes=64),
    Thrift(8, 0, 64, 32),
    Thrift(0, 0, 0, 32),
    Thrift(0, 0, 0, 16),
)
