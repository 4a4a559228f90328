"""What to try first on a CPU. Every tuned constant of this scheduler is here.

Nothing here can make a schedule illegal, or hide one from the search: `Decisions.choose` takes its
options from `space`, and only their order from these functions.
"""
