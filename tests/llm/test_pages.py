from hypothesis import given, settings
from hypothesis import strategies as st

from snell.llm.graphs import Capacity
from snell.llm.pages import Pages

COUNT, SIZE = 7, 3
TEXTS = st.lists(st.integers(0, 1), min_size=1, max_size=9)
ACTIONS = st.tuples(st.integers(0, 3), TEXTS, st.sampled_from([0, 0, 1, None]), st.integers(0, 4))


def write(memory, pages, hold, text, lineage, count):
    """As a model would: what is stored for a token depends on all that came before it."""
    for n in range(hold.filled, min(hold.filled + count, len(text))):
        memory[hold.pages[n // SIZE].number, n % SIZE] = lineage, text[: n + 1]
        hold.filled += 1
    pages.share(hold, text)


@settings(max_examples=400)
@given(st.lists(ACTIONS, max_size=40))
def test_each_text_reads_only_its_own_past_and_no_page_is_lost(actions):
    pages, memory, active = Pages(Capacity(9, COUNT * SIZE, page=SIZE)), {}, {}
    for slot, text, lineage, count in actions:
        if slot in active and count:
            write(memory, pages, *active[slot], count)
        elif slot in active:
            pages.release(*active.pop(slot)[:2])
        else:
            hold, needed = pages.hold(text[:-1], lineage), -(-len(text) // SIZE)
            if needed - len(hold.pages) > pages.available:
                pages.release(hold, text)
            else:
                pages.grow(hold, needed)
                active[slot] = hold, text, lineage
                write(memory, pages, *active[slot], count * 3)
        for hold, own, kind in active.values():
            found = [memory[hold.pages[n // SIZE].number, n % SIZE] for n in range(hold.filled)]
            assert found == [(kind, own[: n + 1]) for n in range(hold.filled)]
        held = {page.number for hold, *_ in active.values() for page in hold.pages}
        assert sorted([*held, *pages.free, *(x.number for x in pages.idle)]) == [*range(COUNT)]


def read(pages, text, lineage=0):
    """How much of it was there already."""
    hold = pages.hold(text, lineage)
    found, hold.filled = hold.filled, len(text)
    pages.grow(hold, -(-len(text) // SIZE))
    pages.release(hold, text)
    return found


def test_a_conversation_goes_on_from_its_last_token_and_others_share_its_whole_pages():
    pages, start = Pages(Capacity(9, COUNT * SIZE, page=SIZE)), [1, 2, 3, 4, 5, 6, 7, 8]
    assert [read(pages, x) for x in (start, [*start, 9, 9], [1, 2, 3, 4, 0])] == [0, 8, 3]
    assert read(pages, [*start, 9, 9, 9]) == 10
    assert read(pages, start[:3], lineage=1) == read(pages, start[:3], lineage=None) == 0


def test_the_end_of_the_text_that_was_used_longest_ago_goes_first():
    pages, old, new = Pages(Capacity(9, 4 * SIZE, page=SIZE)), [1] * 6, [2] * 6
    for text in (old, new, [3] * 3):
        read(pages, text)
    assert (read(pages, new), read(pages, old)) == (6, 3)
