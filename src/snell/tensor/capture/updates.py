"""Finds where `x += y` would mean more to NumPy or PyTorch than `x = x + y`, as it is here."""

import sys
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from snell.ir.graph import VIEWS, Node, Op
from snell.tensor.base import Base, origin
from snell.tensor.capture.mentions import augmented_assignments


class _Update(NamedTuple):
    chain: list[Node]  # the updated tensor, and then all that it is a view of
    serial: int  # of the new value
    line: str


class Updates:
    def __init__(self) -> None:
        self._updates: list[_Update] = []
        self._instruction: object = None  # the last that had a tensor on its left

    def begin(self) -> bool:
        """Called by way of an operator such as `+=`. False if snell's own code has used it."""
        frame = _users_frame()
        self._instruction = frame.f_code, frame.f_lasti
        return frame is sys._getframe(2)

    def add(self, old: Base, new: Base) -> None:
        self._updates.append(_Update(_chain(old._node), new.serial, origin()))

    def has_array_on_left(self) -> bool:
        """PyTorch declines `w -= tensor` and tells no mode, so it reaches us as `w - tensor`."""
        frame = _users_frame()
        is_new = (frame.f_code, frame.f_lasti) != self._instruction
        return is_new and frame.f_lasti in augmented_assignments(frame.f_code)

    def visible(self, outputs: Sequence[Base], phases: Sequence[int]) -> dict[int, str]:
        """A line for each input that is updated. An old value that is used again counts as input 0.

        What follows one of the `phases` is a backward pass, which is right to use old values.
        """
        found = {}
        reads = _reads(outputs) if self._updates else []
        for chain, serial, line in self._updates:
            end = next((x for x in phases if x > serial), sys.maxsize)
            later = (x for when, x in reads if when is None or serial < when < end)
            if chain[-1].op is Op.INPUT and chain[-1].name.isdigit():  # not a loop's carry
                found[int(chain[-1].name)] = line
            elif chain[0].shape and any(chain[0] in x or x[0] in chain for x in later):
                found[0] = line
        return found


def _chain(node: Node) -> list[Node]:
    chain = [node]
    while chain[-1].op in VIEWS and chain[-1].op is not Op.PAD:
        chain.append(chain[-1].args[0])
    return chain


def _reads(outputs: Sequence[Base]) -> list[tuple[int | None, list[Node]]]:
    """Each chain of views that is read, with the reader's serial, or None for an output."""
    reads: list[tuple[int | None, list[Node]]] = [(None, _chain(x._node)) for x in outputs]
    seen: set[Node] = set()
    for _, chain in reads:  # the list grows meanwhile
        if (reader := chain[-1]) not in seen:
            seen.add(reader)
            reads.extend((reader.serial, _chain(arg)) for arg in reader.args)
    return reads


def _users_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("snell."):
        frame = frame.f_back
    return frame
