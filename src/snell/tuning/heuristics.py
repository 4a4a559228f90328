"""How a search spends its budget, and when it believes a timing."""

# The budget
RIVAL_SHARE = 0.4  # of it, at most, for rival graphs
CUTS_SHARE = 0.1  # that another cut of the regions may take to build, since it seldom wins
PLAN_SHARE = 0.12  # of what is left, in which rounds for plans may begin. Schedules get the rest
REPLANNING_SHARE = 0.2  # that planning a program from the cache again may take
CONFIRM_SHARE = 0.04  # for the whole program's turns with the incumbent,
MOST_CONFIRM_SHARE = 0.25  # or up to this, if the fewest turns take longer
LONGEST_CONFIRMING = 5.0  # seconds of turns, beyond the fewest
RELINK_SHARE = 0.1  # for a device that has to compile its winners again
SECONDS_PER_CYCLE = 1 / 3e9  # to turn an estimate into a time
USUAL_SLOWNESS = 1.5  # a kernel's time over that estimate, until it has been measured
ROUND_RUNS = 20  # times the estimate of one run, in a round that crowns a winner
SETUP_CYCLES = 30  # for each byte of the arguments that a first round makes up, and checks on

# Rounds
ROUND_SECONDS = 1.0  # that a batch should take. Smaller ones learn sooner, and cost more each
LEAST_BATCH, MOST_BATCH = 4, 32
SHORTLIST = 64  # of the tree's candidates, from which a batch is picked
DEPARTURE = 0.025  # of the time that each choice against the heuristics is supposed to cost,
UNLIKELY_DEPARTURE = 2  # and so many times that, if they don't even suggest it
HANDICAP = 0.07  # in logarithms of time, for each doubling of the trials that compiling takes
SIMULATIONS = 4  # for each candidate that is timed,
THINKING = 0.2  # and the most seconds for all of a batch's
CHEAP_BATCH = 1.0  # seconds of compiling. A dearer batch is thought about for longer,
THINKING_SHARE = 0.5  # by this share of the difference
FINALISTS = 2  # challengers that are checked and timed with care, before one may win
SCHEDULE_MARGIN = 0.98  # of the incumbent's time, to take its place. Less of a gain is noise
PATIENCE = 400  # trials since the last gain, after which a kernel is finished
LEAST_HEADROOM = 0.05  # of its time that a subject is always supposed to be above its roofline
FRESHNESS = 8  # fruitless trials after which a subject is half as promising
TRIAL_FATIGUE = 1 / 2  # of a fruitless trial that any trial counts as, since gains dwindle
USUAL_TRIAL = 0.08  # seconds, besides those that its size adds to compiling it
SAVING_SHARE = 1 / 50  # of the time, that writing records may take

# Plans
PLAN_BATCH = 3
PLAN_PATIENCE = 12
PLAN_DOUBT = 0.15  # in logarithms. A plan that the cost model holds to be so much slower is left,
WORTH_TUNING = 1.1  # and one that is timed as slower by more than this isn't tuned
PLAN_MARGIN = 0.95  # kernels that are timed apart don't pay for moving values between the cores

# Experience
REFIT = 1.25  # times as many trials as the prior was fitted to, at which it is fitted again
TEACHERS = 24  # of this machine's latest kernels, whose trials the prior learns from
NEIGHBOURS = 3  # whose winners a kernel tries first
KNOWN_SHAPES = 4096  # kernels that can be found as neighbours

# Whole programs
SLOWER = 1.005  # times the incumbent's time, at which what a search found is given up
