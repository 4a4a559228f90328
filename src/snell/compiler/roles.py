"""Who owns a value's memory, and for how long."""

from enum import StrEnum


class Role(StrEnum):
    INPUT = "input"  # the caller's memory
    WEIGHT = "weight"
    STATE = "state"
    SHARED = "shared"  # a value that outlives its region
    TEMPORARY = "temporary"
    TILE = "tile"  # private to a task


RESIDENT = Role.WEIGHT, Role.STATE
