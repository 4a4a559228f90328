"""The search's own settings: what is worth its time, and how boldly it explores."""

from collections.abc import Iterable

from snell.compiler.kernel.kernel import Kernel

# The budget
WORTH_SEARCHING = 20_000  # cycles. A shorter kernel's timings are mostly noise
RIVAL_SHARE = 0.4  # of the budget, at most. The rest is for the plans and schedules of the winner
PLAN_SHARE = 0.2  # of the budget. Schedules get the rest, and are lost if their plan changes
SECONDS_PER_CYCLE = 1 / 3e9  # to turn an estimate into a time
ROUND_RUNS = 100  # times the estimate of one run: a round makes some fifty, and most are slower
SETUP_CYCLES = 60  # for each byte of the arguments that a first round makes up, and checks on
OVERTIME = 1.0  # seconds of such work that a round may always take, so that a small budget counts

# Rounds
BATCH = 4  # challengers in a round, which are compiled side by side
SCHEDULE_MARGIN = 0.975  # of the incumbent's time, to take its place. Less of a gain is noise
PLAN_MARGIN = 0.9  # a new plan starts its schedules' search again, so it has to gain more
ESTIMATE_MARGIN = 0.75  # for an untimed rival graph, whose many small kernels miss their estimates
FINALISTS = 2  # challengers that are timed a second time, before one may win
PATIENCE = 80  # trials since the last gain, after which a subject is finished
LEAST_HEADROOM = 0.05  # of its time that a subject is always supposed to be above its roofline
TRIAL_FATIGUE = 1 / 4  # of a fruitless trial that any trial counts as, since gains dwindle

# The tree
SIMULATIONS = 60  # the most for one batch,
THINKING = 1.0  # and the most seconds, which is about what compiling the batch takes
EXPLORATION = 0.6  # against values that are logarithms of time
VISIT_DAMPING = 4  # how fast a child's novelty fades as it is visited
FIRST_PLAY = 0.05  # how much worse than its parent an untried option is supposed to be
UNLIKELY = 0.02  # the prior of an option that the heuristics don't suggest, against one they do
PRIOR_JITTER = 0.5  # of a prior, either way, so that simulations differ
AFRESH = 0.25  # of candidates are finished by the heuristics: what suits the best may not suit them
ELITISM = 0.5  # the rate at which a candidate's chance to be imitated falls with its rank

# The cost model
REMEMBERED = 300  # trials that it is fitted to. The fit is cubic in these
OPTIMISM = 0.7  # standard deviations in a candidate's favour
FIT_STEPS = 6  # of Gauss-Newton, which has converged by then
GUESS_WEIGHT = 0.02  # of the schedulers' guess at each kind of work's cost, against the timings
NOISE = 0.03  # a timing's deviation, in logarithms
VARIANCE = 0.08  # and that of what the counts miss
DECISION_SCALE = 3  # decisions that two candidates differ in, for their errors to part ways
SHARE_SCALE = 0.5  # and the same for the difference in their kinds of work,
SHARE_WEIGHT = 0.75  # which explains this much of the likeness


def is_worth_searching(kernels: Iterable[Kernel], cycles: float) -> bool:
    """A recurrence has one order to run in, and so nothing to choose. Stores that may race have no
    one result to be checked against."""
    is_settled = any(kernel.is_recurrence or kernel.stores[0].races for kernel in kernels)
    return cycles >= WORTH_SEARCHING and not is_settled
