"""What lowering leaves inside a term, and what it stores, before any plan has a say."""

MOST_DIVISIONS = 3  # in an index. Each one that is nested in another can double its size
MOST_PARTS = (
    6  # of a concatenation that is one formula, in which each element reads from every part
)
MOST_STORES = 8  # of the parts of a longer one, in one kernel. Each is two streams through memory
MOST_PADDINGS = 8  # around one element, as when parts are appended in turn. Each clamps its index
LARGEST_INDEX_TERM = 16  # terms in a position or a mask, for every reader to compute it anew
