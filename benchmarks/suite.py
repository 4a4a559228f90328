"""Times snell beside its peers, checks the answers, and adds the results to a JSON file.

Each side has a process and a cache of its own, and the sides take turns. docs/performance.md has
the method.
"""

import argparse
import multiprocessing
import os
import re
import resource
import statistics
import sys
import tempfile
import time
import warnings

import numpy as np
import results
from cases import CASES
from timing import REST, once

TUNED, UNTUNED = "snell", "snell, no search"


def serve(pipe, case, side, budget, threads, cache):
    """A side's process. It starts, and then does as it is asked."""
    # Inductor keeps its precompiled headers in the folder for temporary files.
    os.environ |= dict.fromkeys(("SNELL_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), cache)
    os.environ |= {"SNELL_THREADS": str(threads), "SNELL_LIBRARIES": "0"}
    os.environ["TORCHINDUCTOR_FREEZING"] = "1"
    warnings.filterwarnings("ignore", module="torch|transformers")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # a failed export to ONNX prints its whole graph
    try:
        case.load(side, threads)
        began = time.perf_counter()
        answer, phases = case.start(side, budget)
    except Exception as error:
        return pipe.send(f"{type(error).__name__}: {str(error).splitlines()[0]}")
    pipe.send((np.asarray(answer), time.perf_counter() - began, list(phases)))
    while (request := pipe.recv()) is not None:
        if request == "bounds":
            pipe.send(case.against_roofline())
        elif request == "peak":
            unit = 1 if sys.platform == "darwin" else 1024
            pipe.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit)
        else:
            pipe.send(min(once(phases[request]) for _ in range(case.calls)))


class UnavailableError(Exception):
    pass


class Side:
    def __init__(self, *arguments):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, *arguments))
        self.process.start()
        theirs.close()
        if isinstance(started := self.pipe.recv(), str):
            raise UnavailableError(started)
        self.answer, self.start_seconds, self.phases = started

    def ask(self, request):
        self.pipe.send(request)
        return self.pipe.recv()

    def stop(self):
        self.pipe.send(None)
        self.process.join()


def measure(case, args, tuned_cache):
    budget, sides, found = min(case.budget, args.budget), {}, {}
    with tempfile.TemporaryDirectory() as own, tempfile.TemporaryDirectory() as theirs:
        try:
            sides[UNTUNED] = Side(case, "snell", 0, args.threads, own)
            Side(case, "snell", budget, args.threads, tuned_cache).stop()
            sides[TUNED] = Side(case, "snell", 0, args.threads, tuned_cache)
            for peer in case.peers:
                try:
                    sides[peer] = Side(case, peer, 0, args.threads, theirs)
                except UnavailableError as error:
                    found[peer] = {"unavailable": str(error)}
            expected = next(sides[x].answer for x in (*case.peers, TUNED) if x in sides)
            for name, side in sides.items():
                error = float(np.linalg.norm(side.answer - expected) / np.linalg.norm(expected))
                if not error <= case.tolerance:
                    sys.exit(f"{case.name}: {name} is wrong by {error:.1e}")
                found[name] = {"error": error, "start_seconds": side.start_seconds, "seconds": {}}
            for phase in sides[TUNED].phases:
                for name, side in [*sides.items()] * args.turns:
                    time.sleep(REST)
                    found[name]["seconds"].setdefault(phase, []).append(side.ask(phase))
            for name, side in sides.items():
                found[name]["peak_bytes"] = side.ask("peak")
            bounds = sides[TUNED].ask("bounds")
            starts = warm_starts(case, args.threads, theirs) if case.group == "models" else {}
        finally:
            for side in sides.values():
                side.stop()
    return {"group": case.group, "budget": budget, **bounds, "sides": found, "starts": starts}


def warm_starts(case, threads, cache):
    """Inductor's with its cache, and that of Dynamo alone, which every back end has to wait for."""
    found = {}
    for name in ("Inductor", "Dynamo"):
        side = Side(case, name, 0, threads, cache)
        found[name] = side.start_seconds
        side.stop()
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of the groups or cases to run")
    parser.add_argument("--budget", type=float, default=600, help="most seconds of search for each")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--threads", type=int, default=results.machine()["threads"])
    parser.add_argument("--json", help="the file to add to, in place of those in docs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        for case in (x for x in CASES if re.search(args.pattern, f"{x.group} {x.name}")):
            found = measure(case, args, cache)
            path = results.F32 if case.group in ("models", "matmuls") else results.PATH
            results.add(args.json or path, args.threads, "cases", case.name, found)
            for phase in found["bounds"]:
                sides = {
                    x: y["seconds"][phase] for x, y in found["sides"].items() if "seconds" in y
                }
                times = (f"{x} {statistics.median(y) * 1e3:.2f} ms" for x, y in sides.items())
                print(f"{case.name} {phase}:", "; ".join(times), flush=True)


if __name__ == "__main__":
    main()
