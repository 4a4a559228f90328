"""A report as plain text."""

import textwrap
from collections.abc import Iterator, Sequence

from snell.explain.findings import Findings, KernelReport, Line, Machine, Phase, Step
from snell.explain.units import amount, bandwidth, counted, duration, percent, size

LONGEST_EXCERPT = 72  # characters of a user's line, in a table


def render(report: Findings, details: bool, source: bool) -> str:
    parts = ["\n".join([report.title, *_machine(report.machine), *report.notes])]
    parts += ["\n".join(_summary(phase)) for phase in report.phases]
    if details:
        for phase in report.phases:
            parts += ["\n".join(_details(phase, kernel, source)) for kernel in phase.kernels]
    return "\n\n".join(parts)


def where(line: Line) -> str:
    return f"{line.file}:{line.number}"


def passes(kernel: KernelReport) -> str:
    walks = (
        f"{counted(count, 'pass')} over {axis} < {kernel.axes[axis]}"
        for axis, count in kernel.passes.items()
    )
    return ", ".join(walks) or "none"


def provenance(kernel: KernelReport) -> str:
    """Where a kernel's schedule came from."""
    if kernel.stale:
        return "stale: some choices in its tuning record no longer apply"
    source = "tuned" if kernel.tuned else "first candidate"
    if kernel.library:
        source = f"{kernel.library} won"
    if not kernel.trials:
        return source
    return f"{source}, the best of {counted(len(kernel.trials), 'candidate')}"


def status(kernel: KernelReport) -> str:
    """Its provenance in one word."""
    if kernel.stale:
        return "stale"
    return kernel.library or ("tuned" if kernel.tuned else "first")


def made(step: Step, phase: Phase) -> str:
    """The kernels that a step went into."""
    return "all" if len(step.kernels) == len(phase.kernels) else " ".join(step.kernels)


def timing(kernel: KernelReport) -> str:
    if kernel.seconds is None:
        return "not timed: it fails on made-up arguments"
    calls = counted(kernel.calls, "call")
    return f"{calls} of {duration(kernel.seconds)}, {percent(kernel.share)} of the whole"


def roofline(kernel: KernelReport) -> str:
    return (
        f"{kernel.roof} allows {duration(kernel.bound)}, for {size(kernel.nbytes)}"
        f" and {amount(kernel.instructions)} vector instructions"
    )


def _machine(machine: Machine) -> Iterator[str]:
    threads = counted(machine.threads, machine.unit)
    yield f"{machine.instruction_set}, {threads}: {amount(machine.peak)} vector instructions/s"
    yield ", ".join(f"{level} {bandwidth(x)}" for level, x in machine.bandwidths.items())


def _summary(phase: Phase) -> Iterator[str]:
    calls = counted(sum(kernel.calls for kernel in phase.kernels), "call")
    share = percent(phase.bound / phase.seconds if phase.seconds else None)
    launches = f" ({phase.launches} launched)" if phase.launches else ""
    yield f"== {phase.name}: {phase.summary}" if phase.summary else f"== {phase.name}"
    yield (
        f"{duration(phase.seconds)} in {calls} of {counted(len(phase.kernels), 'kernel')}"
        f"{launches}, {share} of the roofline; the arena takes {size(phase.arena.nbytes)}"
    )
    yield ""
    head = "kernel", "calls", "each", "share", "roofline", "roof", "schedule", "line"
    yield from _table([head, *map(_row, phase.kernels)], "<>>>><<<")
    yield ""
    yield "From the naive form:"
    steps = [
        (f"{n}. {x.rule}", made(x, phase), x.summary) for n, x in enumerate(phase.derivation, 1)
    ]
    yield from _table(steps, "<<<")


def _row(kernel: KernelReport) -> Sequence[str]:
    origin = "a copy into a state"
    if kernel.lines:
        origin = f"{where(kernel.lines[0])}  {_excerpt(kernel.lines[0].text)}"
    times = duration(kernel.seconds), percent(kernel.share), percent(kernel.roofline_share)
    return kernel.name, str(kernel.calls), *times, kernel.roof, status(kernel), origin


def _excerpt(text: str) -> str:
    return f"{text[:LONGEST_EXCERPT]}..." if len(text) > LONGEST_EXCERPT else text


def _table(rows: Sequence[Sequence[str]], alignments: str) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, alignments, widths, strict=True)
        yield "  ".join(f"{cell:{align}{width}}" for cell, align, width in cells).rstrip()


def _details(phase: Phase, kernel: KernelReport, source: bool) -> Iterator[str]:
    lines = (f"{where(x)}, in {x.function}  {x.text}".rstrip() for x in kernel.lines)
    fields = {
        "time": timing(kernel),
        "roofline": f"{percent(kernel.roofline_share)}: {roofline(kernel)}",
        "lines": "\n".join(lines) or "none",
        "buffers": "\n".join(kernel.buffers),
        "rules": ", ".join(kernel.rules) or "none",
        "passes": passes(kernel),
        "schedule": "\n".join([provenance(kernel), *textwrap.wrap("; ".join(kernel.steps), 88)]),
        "loops": kernel.loops,
    }
    yield f"-- {phase.name} {kernel.name} ({kernel.key})"
    for name, value in fields.items():
        yield f"{name:10}" + value.replace("\n", "\n" + " " * 10)
    if source:
        yield f"\n{kernel.source.rstrip()}"
