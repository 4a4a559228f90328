"""What to try first on a GPU. Every tuned constant of this scheduler is here.

Nothing here can hide an option from the search: `Decisions.choose` takes its options from `space`,
and only their order from these functions. What no decision covers, such as where a stage is placed,
simply follows them.
"""
