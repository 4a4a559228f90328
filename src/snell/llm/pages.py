"""Who holds which page of the KV cache, and what the pages that nobody holds can still be used for.

Pages that are kept form a tree: a page's tokens follow those of its parent, which is full. So texts
of one lineage with the same start share pages, and a new one starts as far down as it matches.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from snell.llm.graphs import PAGES, Capacity, Tables

Label = tuple[Hashable, ...]  # a page's tokens. A first page's come after its lineage


@dataclass(eq=False)
class Page:
    number: int
    holders: int = 0
    label: Label = ()  # once it is in the tree
    parent: "Page | None" = None
    children: dict[Label, "Page"] = field(default_factory=dict)


@dataclass(eq=False)
class Hold:
    """One text's pages, in order."""

    lineage: Hashable  # texts share pages only if this agrees, and never if it is None
    pages: list[Page] = field(default_factory=list)
    filled: int = 0  # tokens whose keys and values are in them
    listed: int = 0  # pages that are in the tree


class Pages:
    def __init__(self, capacity: Capacity) -> None:
        count = capacity.pages_for(capacity.cache_tokens)
        self.count, self.size, self.root = count, capacity.page, Page(-1)
        self.free = list(range(count))[::-1]  # the last comes first: its memory is already in use
        # The least recently held first. That puts a page before its parent.
        self.idle: OrderedDict[Page, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    def hold(self, start: Sequence[int], lineage: Hashable) -> Hold:
        """The pages that already have some of `start`, as far as a text can go on from them."""
        hold = self._matched(start, lineage)
        while hold.pages and not self._can_resume(hold):
            self._let_go(hold.pages.pop())
            hold.listed = len(hold.pages)
            hold.filled = hold.listed * self.size
        self._resume(hold)
        return hold

    def _can_resume(self, hold: Hold) -> bool:
        return True

    def _resume(self, hold: Hold) -> None:
        """It is settled where a new text starts."""

    def _matched(self, start: Sequence[int], lineage: Hashable) -> Hold:
        hold, parent = Hold(lineage), self.root
        while lineage is not None and hold.filled < len(start):
            wanted = self._label(hold, start, hold.listed)
            page = parent.children.get(wanted) if hold.filled + self.size <= len(start) else None
            if page is None:
                self._take_over(hold, parent, wanted)
                break
            hold.pages.append(parent := self._held(page))
            hold.filled, hold.listed = hold.filled + self.size, hold.listed + 1
        return hold

    def _take_over(self, hold: Hold, parent: Page, wanted: Label) -> None:
        """Write on in a page that matches in part, unless that loses more of it than it keeps."""
        spare = (x for x in parent.children.values() if not (x.holders or x.children))
        kept = {x: n for x in spare if 2 * (n := common_length(x.label, wanted)) > len(x.label)}
        if kept:
            page = max(kept, key=kept.__getitem__)
            hold.filled += kept[page] - (parent is self.root)
            hold.pages.append(self._held(self._unlisted(page)))

    def grow(self, hold: Hold, pages: int) -> None:
        """To so many pages, which have to be available."""
        while len(hold.pages) < pages:
            page = Page(self.free.pop()) if self.free else self._unlisted(next(iter(self.idle)))
            self._emptied(page)
            hold.pages.append(self._held(page))

    def chunk(self, hold: Hold, count: int) -> int:
        """How many of its prompt's next so many tokens to read in one call."""
        return count

    def extend(self, hold: Hold, stop: int, is_draft: bool = False) -> bool:
        """For a call that writes up to the position `stop`. False if there is no room."""
        needed = -(-stop // self.size)
        if needed - len(hold.pages) > self.available:
            return False
        self.grow(hold, needed)
        return True

    def tables(self, hold: Hold, row: int = 0) -> Tables:
        """Where its pages are, for the call that it was extended for, or for a row of a draft."""
        return {PAGES: [page.number for page in hold.pages]}

    def advance(self, hold: Hold, count: int, text: Sequence[int]) -> None:
        """The tokens of that call now count, or the next one of a draft does."""
        hold.filled += count
        self.share(hold, text)

    def drop_draft(self, hold: Hold) -> None:
        """What is left of it was wrong."""

    def share(self, hold: Hold, text: Sequence[int], partial: bool = False) -> None:
        """Put the pages that are full into the tree. Where it has one already, that is used."""
        count = -(-hold.filled // self.size) if partial else hold.filled // self.size
        for n in range(hold.listed, 0 if hold.lineage is None else count):
            page, parent = hold.pages[n], hold.pages[n - 1] if n else self.root
            label = self._label(hold, text[: hold.filled], n)
            if twin := parent.children.get(label):
                self._replace(page, twin)
                hold.pages[n] = twin
            else:
                page.label, page.parent, parent.children[label] = label, parent, page
            hold.listed = n + 1

    def release(self, hold: Hold, text: Sequence[int]) -> None:
        self.share(hold, text, partial=True)
        while hold.pages:
            self._let_go(hold.pages.pop())

    def _label(self, hold: Hold, text: Sequence[int], n: int) -> Label:
        own = text[n * self.size : (n + 1) * self.size]
        return tuple(own) if n or hold.lineage is None else (hold.lineage, *own)

    def _held(self, page: Page) -> Page:
        page.holders += 1
        self.idle.pop(page, None)
        return page

    def _let_go(self, page: Page) -> None:
        page.holders -= 1
        if page.parent is None:
            self.free.append(page.number)
            self._emptied(page)
        elif not page.holders:
            self.idle[page] = None

    def _replace(self, page: Page, twin: Page) -> None:
        self._let_go(page)
        self._held(twin)

    def _emptied(self, page: Page) -> None:
        """What it held no longer counts."""

    def _unlisted(self, page: Page) -> Page:
        assert page.parent and not page.children
        del page.parent.children[page.label]
        page.label, page.parent = (), None
        return page


def common_length(a: Sequence[Hashable], b: Sequence[Hashable]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((n for n, (x, y) in pairs if x != y), min(len(a), len(b)))
