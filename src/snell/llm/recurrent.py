"""Pages for a model that has recurrent layers, whose state can't be cut back to an earlier token.

A text's state lies in a *slot*. A call reads one slot and writes another, one for each token of a
draft, so a draft that is rejected, or a call that is cancelled, leaves the state as it was.
A page may keep the state after its last token as a *snapshot*, and only there can a text resume.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from snell.llm.graphs import MANY, SLOTS, Capacity, Tables
from snell.llm.pages import Hold, Page, Pages


class _Snapshot(NamedTuple):
    slot: int
    tokens: int  # of the text, that it comes after


@dataclass
class _Track:
    """One text's slots."""

    slot: int | None = None  # after the tokens that are filled
    ahead: list[int] = field(default_factory=list)  # that the next call writes, or the last wrote
    stops: set[int] = field(default_factory=set)  # lengths at which other texts may well resume
    passing: Page | None = None  # its latest other snapshot, which the next one replaces


class RecurrentPages(Pages):
    def __init__(self, capacity: Capacity) -> None:
        super().__init__(capacity)
        self.free_slots = list(range(capacity.slots))[::-1]
        self.snapshots: dict[Page, _Snapshot] = {}  # the least recently used first
        self._spare = capacity.slots - 2 * capacity.batch  # that drafts may take
        self._users = Counter[int]()
        self._tracks: dict[Hold, _Track] = {}

    def _matched(self, start: Sequence[int], lineage: Hashable) -> Hold:
        """It is to stop where it parts from earlier texts, and at the last page of `start`."""
        hold = super()._matched(start, lineage)
        lengths = () if lineage is None else (hold.filled, len(start))
        self._tracks[hold] = _Track(stops={n - n % self.size for n in lengths})
        return hold

    def _can_resume(self, hold: Hold) -> bool:
        snapshot = self.snapshots.get(hold.pages[-1])
        return snapshot is not None and snapshot.tokens == hold.filled and super()._can_resume(hold)

    def _resume(self, hold: Hold) -> None:
        super()._resume(hold)
        if hold.pages:
            snapshot = self.snapshots[hold.pages[-1]] = self.snapshots.pop(hold.pages[-1])
            self._tracks[hold].slot = self._used(snapshot.slot)

    def chunk(self, hold: Hold, count: int) -> int:
        distances = (stop - hold.filled for stop in self._tracks[hold].stops)
        return min([count, *(n for n in distances if n >= MANY)])

    def extend(self, hold: Hold, stop: int, is_draft: bool = False) -> bool:
        ahead, needed = self._tracks[hold].ahead, stop - hold.filled if is_draft else 1
        others = (x.ahead[1:] for x in self._tracks.values() if x.ahead is not ahead)
        if needed - 1 + sum(map(len, others)) > self._spare:
            return False
        while len(ahead) < needed:
            while self.snapshots and not self.free_slots:
                self._forget(next(iter(self.snapshots)))
            if not self.free_slots:
                return False
            ahead.append(self._used(self.free_slots.pop()))
        return super().extend(hold, stop, is_draft)

    def tables(self, hold: Hold, row: int = 0) -> Tables:
        track = self._tracks[hold]
        chain = [track.ahead[0] if track.slot is None else track.slot, *track.ahead]
        return {**super().tables(hold, row), SLOTS: chain[row : row + 2]}

    def advance(self, hold: Hold, count: int, text: Sequence[int]) -> None:
        super().advance(hold, count, text)
        track = self._tracks[hold]
        self._unused(track.slot)
        track.slot = track.ahead.pop(0)
        if hold.filled % self.size == 0 and (page := self._snapshot(hold)):
            if track.passing:
                self._forget(track.passing)
            track.passing = None if hold.filled in track.stops else page

    def drop_draft(self, hold: Hold) -> None:
        ahead = self._tracks[hold].ahead
        while ahead:
            self._unused(ahead.pop())

    def release(self, hold: Hold, text: Sequence[int]) -> None:
        self.share(hold, text, partial=True)
        self._snapshot(hold)
        self.drop_draft(hold)
        self._unused(self._tracks.pop(hold).slot)
        super().release(hold, text)

    def _snapshot(self, hold: Hold) -> Page | None:
        """The page that now has the text's state, unless it had that already or isn't shared."""
        if hold.lineage is None or (slot := self._tracks[hold].slot) is None:
            return None
        page = hold.pages[(hold.filled - 1) // self.size]
        if page in self.snapshots and self.snapshots[page].tokens == hold.filled:
            return None
        self._forget(page)
        self.snapshots[page] = _Snapshot(self._used(slot), hold.filled)
        return page

    def _forget(self, page: Page) -> None:
        if page in self.snapshots:
            self._unused(self.snapshots.pop(page).slot)

    def _emptied(self, page: Page) -> None:
        super()._emptied(page)
        self._forget(page)

    def _used(self, slot: int) -> int:
        self._users[slot] += 1
        return slot

    def _unused(self, slot: int | None) -> None:
        if slot is not None:
            self._users[slot] -= 1
            if not self._users[slot]:
                self.free_slots.append(slot)
