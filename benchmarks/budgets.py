"""One of the suite's models after each of several budgets: what each took, and what it gained.

Each budget has a process and an empty cache of its own. It fails if a compilation overruns its
budget by a tenth, or if the next to last budget leaves the model 3% slower than the last does.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time

import results
from cases import CASES
from suite import Side
from timing import REST

TURNS, MOST_OVERTIME, NEARLY = 25, 0.1, 0.97


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=[x.name for x in CASES if x.group == "models"])
    parser.add_argument("budgets", type=float, nargs="+", help="in seconds, the longest last")
    args, threads = parser.parse_args(), results.machine()["threads"]
    case, sides = next(x for x in CASES if x.name == args.model), {}
    with contextlib.ExitStack() as stack:
        for budget in (0, *args.budgets):
            cache = stack.enter_context(tempfile.TemporaryDirectory())
            sides[budget] = Side(case, "snell", budget, threads, cache)
            stack.callback(sides[budget].stop)
        turns = [{x: rested(side) for x, side in sides.items()} for _ in range(TURNS)]
    is_late = False
    for budget in args.budgets:
        added = sides[budget].start_seconds - sides[0].start_seconds
        is_late |= added > budget * (1 + MOST_OVERTIME)
        gain, share = (speed(turns, budget, x) for x in (0, args.budgets[-1]))
        print(
            f"{budget:g} s took {added:.1f}: {gain:.3f}x, and {share:.1%} of the last one's speed"
        )
    is_short = any(speed(turns, x, args.budgets[-1]) < NEARLY for x in args.budgets[-2:-1])
    sys.exit(is_late or is_short)


def rested(side):
    time.sleep(REST)
    return side.ask("")


def speed(turns, budget, against):
    return statistics.median(turn[against] / turn[budget] for turn in turns)


if __name__ == "__main__":
    main()
