"""Times rivals in turns, so that a machine whose speed drifts treats them alike."""

import statistics
import time

REST = 0.15  # seconds before each turn, in which the last rival's threads stop spinning


def race(rivals, turns=7, calls=3):
    """Milliseconds for each named function: the median over its turns of the best call in one."""
    times = {name: [] for name in rivals}
    for _ in range(turns):
        for name, function in rivals.items():
            time.sleep(REST)
            times[name].append(min(once(function) for _ in range(calls)))
    return {name: statistics.median(x) * 1e3 for name, x in times.items()}


def once(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def show(title, times, ours="snell"):
    """Prints a row, and returns how many times as fast we are as the best of the others."""
    ratio = min(t for name, t in times.items() if name != ours) / times[ours]
    columns = "  ".join(f"{name} {t:7.2f} ms" for name, t in times.items())
    print(f"{title:28}{ratio:5.2f}x  {columns}", flush=True)
    return ratio


def paired(slow, fast, seconds=0.7, fewest=9):
    """How many times as fast the second is: the median over pairs of calls, in either order."""
    ratios, end = [], time.monotonic() + seconds
    while len(ratios) < fewest or time.monotonic() < end:
        order = (slow, fast) if len(ratios) % 2 else (fast, slow)
        times = {function: min(once(function), once(function)) for function in order}
        ratios.append(times[slow] / times[fast])
    return statistics.median(ratios)
