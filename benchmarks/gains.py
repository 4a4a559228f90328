"""What ten seconds of search gain over none, kernel by kernel, and how long they really take.

The kernels are the suite's matmuls and the contractions, through `jit`. `--cases FILE` adds those
of a Python file, through `torch.compile`: its `CASES` has, by name, a function and one that makes
the inputs. Each kernel has an empty cache. It fails if a target is missed.
"""

import argparse
import importlib
import os
import re
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import contractions
import torch
from cases import CASES, normal
from timing import once, paired

import snell

LEAST_MEAN, LEAST_GAIN, MOST_OVERTIME = 1.15, 0.95, 0.1


def jitted(function, budget):
    return snell.jit(function, budget=budget)


def through_torch(function, budget):
    def anew(*inputs):
        return function(*inputs)

    anew.__code__ = anew.__code__.replace()  # Dynamo keeps what it has compiled with the code
    return torch.compile(anew, backend="snell", dynamic=False, options={"budget": budget})


def kernels(path):
    for case in (x for x in CASES if x.group == "matmuls"):
        yield case.name, partial(jitted, lambda a, b: a @ b), partial(normal, *case.shapes)
    square = contractions.SIZE, contractions.SIZE
    for text in (*contractions.MATMULS, *contractions.OTHERS):
        yield text, partial(jitted, contractions.function(text)), partial(normal, square, square)
    if path:
        sys.path.insert(0, str(Path(path).parent))
        for name, (function, inputs) in importlib.import_module(Path(path).stem).CASES.items():
            yield name, partial(through_torch, function), inputs


def measure(compiled, inputs, budget):
    """The gain, and the seconds that the search added to the compilation."""
    calls, starts = [], []
    for seconds in (0, budget):
        with tempfile.TemporaryDirectory() as os.environ["SNELL_CACHE_DIR"]:
            calls.append(partial(compiled(seconds), *inputs))
            starts.append(once(calls[-1]))
    return paired(*calls), starts[1] - starts[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of the kernels to run")
    parser.add_argument("--budget", type=float, default=10)
    parser.add_argument("--cases", metavar="FILE")
    args, found = parser.parse_args(), []
    torch.set_grad_enabled(False)
    through_torch(torch.sin, 0)(torch.ones(1))  # so that no kernel pays for the imports
    for name, compiled, inputs in kernels(args.cases):
        if re.search(args.pattern, name):
            torch.manual_seed(0)
            found.append(measure(compiled, inputs(), args.budget))
            print("{:34}{:5.2f}x after {:4.1f} s".format(name, *found[-1]), flush=True)
    gains, seconds = zip(*found, strict=True)
    mean = statistics.geometric_mean(gains)
    print(f"{len(gains)} kernels: {mean:.3f}x, the least {min(gains):.2f}x; {max(seconds):.1f} s")
    is_late = max(seconds) > args.budget * (1 + MOST_OVERTIME)
    sys.exit(mean < LEAST_MEAN or min(gains) < LEAST_GAIN or is_late)


if __name__ == "__main__":
    main()
