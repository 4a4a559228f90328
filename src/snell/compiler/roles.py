"""Who owns a value's memory, and for how long."""

from enum import StrEnum


class Role(StrEnum):
    INPUT = "input"  # the caller's memory
    LENT = "lent"  # likewise, but it is updated in place, as a state is
    WEIGHT = "weight"
    STATE = "state"
    SHARED = "shared"  # a value that outlives its region
    TEMPORARY = "temporary"
    TILE = "tile"  # private to a task


RESIDENT = Role.WEIGHT, Role.STATE
IN_PLACE = Role.STATE, Role.LENT  # each version takes the memory of the one before
CALLERS = Role.INPUT, Role.LENT  # with nothing after its end that may be read
