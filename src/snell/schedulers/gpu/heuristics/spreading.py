"""When a stage should take its neighbours' spread, and how warps and lanes should lie."""

import math

from snell.schedulers.gpu import space
from snell.schedulers.gpu.schedule import GpuStage, Spread

MEETING = 40  # instructions that a trip through shared memory is worth, besides its elements
TRIP = 2  # instructions for each element of that trip: a store and a load
MOST_FOLLOWING = 128  # elements in a thread, beyond which they would spill

# Neighbouring lanes' patches lie so many across and down: a row of banks, in vectors, and a warp.
LANES_ACROSS, LANES_DOWN = 8, 4
PATCH_VECTOR = 4  # neighbouring elements that a patch keeps, to load them as one


def is_following_cheaper(stage: GpuStage, followed: Spread, own: Spread) -> bool:
    """A neighbour's spread may leave threads idle, but its own costs a trip through memory."""
    size = math.prod(stage.steps.values())
    ours, theirs = (size >> sum(map(bool, spread)) for spread in (own, followed))
    work = stage.operations + 1
    trip = ours * (work + TRIP) + theirs + MEETING
    return theirs * work <= trip and theirs <= MOST_FOLLOWING


def warp_directions(has_shared_operand: bool) -> tuple[str, str]:
    """Warps that divide the sum each read only their part of an operand that all outputs share."""
    return (space.ALONG, space.ACROSS) if has_shared_operand else (space.ACROSS, space.ALONG)
