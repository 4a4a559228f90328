"""The progress bar of a search, on standard error."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def searching(budget: float) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each number of candidates timed. Nothing shows before that."""
    start, timed, show = time.monotonic(), 0, None
    with contextlib.ExitStack() as stack:

        def report(count: int) -> None:
            nonlocal timed, show
            timed, show = timed + count, show or stack.enter_context(_bar(budget))
            show(min(time.monotonic() - start, budget), timed)

        yield report


def left_alone(imported: int, kernels: int) -> None:
    print(
        f"snell: {imported} of {kernels} kernels weren't searched, as their records were imported "
        "or saved with the program; `snell cache reopen` lets the search go on from imported ones",
        file=sys.stderr,
    )


@contextlib.contextmanager
def _bar(budget: float) -> Iterator[Callable[[float, int], None]]:
    from rich.console import Console  # a compilation that doesn't search shouldn't wait for this
    from rich.progress import BarColumn, Progress

    text = "{task.completed:.0f} of {task.total:.0f} s, {task.fields[timed]} candidates timed"
    # No thread to refresh it: that would disturb the timings.
    with Progress(
        "Searching", BarColumn(), text, console=Console(stderr=True), auto_refresh=False
    ) as bar:
        task = bar.add_task("", total=budget, timed=0)
        yield lambda seconds, timed: bar.update(task, completed=seconds, timed=timed, refresh=True)
