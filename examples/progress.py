"""What the training examples share: a progress bar, a plot, and the reading of a text."""

import argparse
import sys
from pathlib import Path

from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def options(description, steps, plot):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=positive, default=steps, help="default: %(default)s")
    parser.add_argument("--plot", type=Path, default=plot, help="default: %(default)s")
    parser.add_argument("--budget", type=float, default=0, help="seconds of search")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def read_text(path):
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"Can't read {path}: {error.strerror}")
    except UnicodeDecodeError:
        sys.exit(f"Can't read {path}: it isn't UTF-8 text")


def watch(steps, step, measure):
    """What `step` gives for each of the steps, which is shown as it goes."""
    columns = *Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[x]}")
    curve = {}
    with Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("Training", total=steps.stop, completed=steps.start, x="")
        for n in steps:
            curve[n] = float(step(n))
            bar.update(task, advance=1, x=f"{measure} {curve[n]:.4g}")
    return curve


def plot(curve, measure, path):
    figure = Figure((6, 3.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.plot(list(curve), list(curve.values()), color="#2f6f9f")
    axes.set(xlabel="step", ylabel=measure)
    axes.spines[["top", "right"]].set_visible(False)
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        sys.exit(f"Can't write the plot {path}: {error}")
    print(f"The plot is in {path}")
