"""Pages for a model in which some layers see only a window of the text.

Those layers have a smaller cache of their own. A page has a *place* there from when it is first
written. Once every window has passed it, the place is taken back as soon as another page needs one.
"""

from collections.abc import Hashable, Sequence

from snell.llm.graphs import WINDOW_PAGES, Capacity, Tables
from snell.llm.pages import Hold, Page, Pages


def pages_of(capacity: Capacity) -> Pages:
    count = capacity.pages_for(capacity.cache_tokens)
    if capacity.window is None:
        return Pages(count, capacity.page)
    return SlidingPages(count, capacity.page, capacity.window, capacity.window_pages)


class SlidingPages(Pages):
    def __init__(self, count: int, size: int, window: int, places: int) -> None:
        super().__init__(count, size)
        self.window = window
        self.free_places = list(range(places))[::-1]
        self.places: dict[Page, int] = {}  # the least recently needed first
        self._holds: set[Hold] = set()

    def hold(self, start: Sequence[int], lineage: Hashable) -> Hold:
        """It reaches only as far as the last window that is still whole."""
        hold = super().hold(start, lineage)
        while any(page not in self.places for page in self._in_sight(hold)):
            self._let_go(hold.pages.pop())
            hold.listed = len(hold.pages)
            hold.filled = hold.listed * self.size
        for page in self._in_sight(hold):
            self.places[page] = self.places.pop(page)
        self._holds.add(hold)
        return hold

    def extend(self, hold: Hold, stop: int) -> bool:
        if not super().extend(hold, stop):
            return False
        for page in hold.pages[hold.filled // self.size : -(-stop // self.size)]:
            if page not in self.places:
                if not self.free_places and not self._take_one_back():
                    return False
                self.places[page] = self.free_places.pop()
        return True

    def tables(self, hold: Hold) -> Tables:
        """A page that no token sees may be any of the text's own."""
        current = self.places[hold.pages[hold.filled // self.size]]
        places = [self.places.get(page, current) for page in hold.pages]
        return {**super().tables(hold), WINDOW_PAGES: places}

    def release(self, hold: Hold, text: Sequence[int]) -> None:
        super().release(hold, text)
        self._holds.discard(hold)

    def _in_sight(self, hold: Hold) -> list[Page]:
        """Of the text's next token, or of any later one."""
        return hold.pages[max(hold.filled + 1 - self.window, 0) // self.size :]

    def _take_one_back(self) -> bool:
        needed = {page for hold in self._holds for page in self._in_sight(hold)}
        passed = next((page for page in self.places if page not in needed), None)
        if passed:
            self._emptied(passed)
        return passed is not None

    def _replace(self, page: Page, twin: Page) -> None:
        if page in self.places and twin not in self.places:
            self.places[twin] = self.places.pop(page)
        super()._replace(page, twin)

    def _emptied(self, page: Page) -> None:
        if page in self.places:
            self.free_places.append(self.places.pop(page))
