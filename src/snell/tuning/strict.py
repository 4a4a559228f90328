"""Strict mode: a program runs only with schedules that were chosen for exactly this hardware."""

from collections import Counter
from collections.abc import Sequence

from snell.compiler.kernel.kernel import Kernel
from snell.errors import UntunedError
from snell.tuning.machine import Machine
from snell.tuning.records import Records


def require_records(kernels: Sequence[Kernel], records: Records) -> None:
    missing = [x.record for x in kernels if not records.own(x.record)]
    if not missing:
        return
    holders = Counter[Machine]()
    for key in missing:
        holders.update({x.machine for x in records.elsewhere(key) if records.database.read(*x)})
    nearest = sorted(sorted(holders), key=records.distance)
    others = ", ".join(f"{machine} has {holders[machine]}" for machine in nearest)
    raise UntunedError(
        f"SNELL_STRICT is set, and {len(missing)} of {len(kernels)} kernels have no tuning record "
        f"for this machine, {records.machine}. "
        + (f"Of those, {others}. " if others else "No other machine in the cache has them. ")
        + "Tune here (`snell tune`, or a budget), import records from the same hardware "
        "(`snell cache import`), or unset SNELL_STRICT"
    )
