"""The search's own settings: what is worth its time, and how boldly it explores."""

from collections.abc import Iterable

from snell.compiler.kernel.kernel import Kernel

WORTH_SEARCHING = 20_000  # cycles. A shorter kernel's timings are mostly noise
ESTIMATE_MARGIN = 0.75  # for an untimed rival graph, whose many small kernels miss their estimates

# The tree
EXPLORATION = 0.6  # against values that are logarithms of time
VISIT_DAMPING = 4  # how fast a child's novelty fades as it is visited
FIRST_PLAY = 0.05  # how much worse than its parent an untried option is supposed to be
UNLIKELY = 0.1  # the prior of a lone option that the heuristics don't suggest. The first has 0.5
PRIOR_JITTER = 0.5  # of a prior, either way, so that simulations differ
PLAYOUTS = 32  # that the sketch ranks, for each candidate that is built
AFRESH = 0.5  # of candidates are finished by the heuristics: what suits the best may not suit them
ELITISM = 0.25  # the rate at which a candidate's chance to be imitated falls with its rank,
THRIFT = 0.7  # and at which the chance of one more change falls
MATURE = 250  # candidates that a tree has built, after which
ISLAND_SHARE = 0.3  # of its simulations improve one island's best. Short searches can't spare them
KEPT_LEAVES = 200  # each is valued again after every round

# The sketch
SKETCH_NOISE = 0.08  # in logarithms of time
SKETCH_MEMORY = 4  # uses of an option. Its effect changes as the best candidates do
WORST_EFFECT = 0.4  # so that an option which needs another beside it is still tried

# The cost model
REMEMBERED = 160  # trials of one subject that it is fitted to. The fit is cubic in these
OPTIMISM = 0.8  # standard deviations in a candidate's favour
FIT_STEPS = 5  # of Gauss-Newton, which has converged by then
GUESS_WEIGHT = 0.02  # of the schedulers' guess at each kind of work's cost, against the timings
TRAIT_RIDGE = 8  # trials' worth of belief that an option does nothing but what is counted
NOISE = 0.03  # a timing's deviation, in logarithms,
SLOW_NOISE = 0.1  # and what it gains with the logarithm of how much slower than the best it is
OPTION_VARIANCE = 0.003  # of what the prior misses about each option,
VARIANCE = 0.03  # and about how they go together
DECISION_SCALE = 5  # decisions that two candidates differ in, for their errors to part ways
SHARE_SCALE = 0.5  # and the same for the difference in their kinds of work,
SHARE_WEIGHT = 0.8  # which explains this much of the likeness


def is_worth_searching(kernels: Iterable[Kernel], cycles: float) -> bool:
    return cycles >= WORTH_SEARCHING and all(map(_has_one_result, kernels))


def _has_one_result(kernel: Kernel) -> bool:
    """To check candidates against. A recurrence may magnify the roundings of a sum in it."""
    return not kernel.stores[0].races and not (kernel.is_recurrence and kernel.reductions)
