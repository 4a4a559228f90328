"""Pages for a model in which some layers see only a window of the text.

Those layers have a smaller cache of their own. A page has a *place* there from when it is first
written. Once every window has passed it, the place is taken back as soon as another page needs one.
"""

from collections.abc import Sequence

from snell.llm.graphs import WINDOW_PAGES, Capacity, Tables
from snell.llm.pages import Hold, Page, Pages


class SlidingPages(Pages):
    def __init__(self, capacity: Capacity) -> None:
        super().__init__(capacity)
        self.window = capacity.window or capacity.context
        self.free_places = list(range(capacity.window_pages))[::-1]
        self.places: dict[Page, int] = {}  # the least recently needed first
        self._holds: set[Hold] = set()

    def _can_resume(self, hold: Hold) -> bool:
        """Only where the last window is still whole."""
        return all(page in self.places for page in self._in_sight(hold))

    def _resume(self, hold: Hold) -> None:
        for page in self._in_sight(hold):
            self.places[page] = self.places.pop(page)
        self._holds.add(hold)

    def extend(self, hold: Hold, stop: int, is_draft: bool = False) -> bool:
        if not super().extend(hold, stop, is_draft):
            return False
        for page in hold.pages[hold.filled // self.size : -(-stop // self.size)]:
            if page not in self.places:
                if not self.free_places and not self._take_one_back():
                    return False
                self.places[page] = self.free_places.pop()
        return True

    def tables(self, hold: Hold, row: int = 0) -> Tables:
        """A page that no token sees may be any of the text's own."""
        current = self.places[hold.pages[hold.filled // self.size]]
        places = [self.places.get(page, current) for page in hold.pages]
        return {**super().tables(hold, row), WINDOW_PAGES: places}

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
