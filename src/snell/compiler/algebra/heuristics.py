"""How much of a region the algebra looks at, and for how long."""

WORTH_REWRITING = 20_000  # operations in a region. Fewer cost less than the e-graph would
WORTH_AN_ALGORITHM = 100_000  # operations in one sum. Fewer cost less than more kernels would
NEARBY = 32  # definitions that are written out in one reduction,
REACH = 3  # and reductions that are looked through to find them: attention has three
LARGEST_TERM = 500  # that goes into the e-graph,
LARGEST_EXPANSION = 4 * LARGEST_TERM  # and the terms that are met on the way, before it is given up
PEELED_STEPS = 4  # that a concatenation may join to an end of a reduction, as attention sinks do
LONG_SUM = 1 << 21  # steps. Fewer are still in a cache when a second loop reads them
MOST_ROUNDS = 48  # of all the rules. Attention saturates in about half as many
MOST_ROWS = 20_000  # in all the e-graph's tables, for rules that never saturate
CLEAR_GAIN = 0.8  # of the work: less than this needs no timing to be believed
RESULT_COST = 64  # steps that each element of a sum's result is supposed to cost the sums after it
PASS_WEIGHT = 0.99  # a pass counts a little less than a plain reduction, since others may join it
