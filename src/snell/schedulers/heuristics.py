"""The tuned constants that both schedulers use."""

TYPICAL_MASKED_STEPS = 512  # how far a masked loop is supposed to run: a typical context
CYCLES_PER_BYTE = 1 / 8  # from memory, for one core
LARGEST_TILE = 1 << 22  # elements that a task may keep for several stages to read
WORTH_A_TILE = 2  # operations. Less is cheaper to compute twice than to store and load

# A stage that does less than this share of a kernel's work isn't worth decisions of its own.
MINOR_SHARE = 1 / 50
MINOR_SHARE_IN_PASS = 1 / 500  # a chunk's reduction is short, and waits for each step

LIKELY_PLACES = 3  # of a stage: those where it is computed least often

# An accumulator's rounding errors grow with its steps. So a long sum is a sum of shorter runs.
LONGEST_SUM = 16384  # steps in one accumulator
RUN = 4096  # steps in each run of a longer one

# Masks that are data
SHORTEST_SKIPPED = 256  # steps of an axis. A shorter one is little more than a chunk
SUMMARY_BLOCK = 32  # steps on each side of a block: under a tile, and yet several vectors
SUMMARY_SHARE = 1 / 16  # of a kernel's cycles, that its summaries may take and be worth the risk
MASK_REACH = 2  # stored values that a mask is sought through. Each may double the places to look
LIVE_SHARE = 1 / 2  # of the blocks, that a kernel is planned and timed for
