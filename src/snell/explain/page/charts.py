"""The geometry of the plots: the roofline, the search's progress, and the arena."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from snell.explain import units
from snell.explain.findings import Arena, KernelReport, Machine, Phase, Search

WIDTH, HEIGHT = 560, 320
LEFT, RIGHT, TOP, BOTTOM = 58, WIDTH - 14, 12, HEIGHT - 42
LABELLED = 0.02  # of its phase's time, for a kernel to be named in a plot
IN_RANGE = 0.01  # and for the roofline's axes to reach it. Others may be drawn at the edge
SLOWEST = 2  # times the first candidate's: slower ones are drawn at the plot's edge
ARENA_HEIGHT = 220
LINE, LETTER = 11, 6  # of text

Point = tuple[float, float]


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    start: float  # where `low` is drawn
    stop: float
    ticks: Sequence[tuple[float, str]]
    logarithmic: bool = False

    def __call__(self, value: float) -> float:
        warp: Callable[[float], float] = math.log if self.logarithmic else float
        low, high = warp(self.low), warp(self.high)
        part = (warp(min(max(value, self.low), self.high)) - low) / (high - low)
        return self.start + part * (self.stop - self.start)


def _decades(values: Sequence[float], start: float, stop: float) -> Scale:
    low, high = min(values) / 1.6, max(values) * 1.6
    powers = (10.0**n for n in range(math.ceil(math.log10(low)), math.floor(math.log10(high)) + 1))
    ticks = [(x, units.amount(x) if x >= 1 else f"{x:g}") for x in powers]
    return Scale(low, high, start, stop, ticks, logarithmic=True)


def _even(
    low: float, high: float, start: float, stop: float, name: Callable[[float], str]
) -> Scale:
    power = 10 ** math.floor(math.log10((high - low) / 6))
    step = next(power * n for n in (1, 2, 5, 10) if (high - low) / (power * n) <= 7)
    marks = (n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1))
    return Scale(low, high, start, stop, [(x, name(x)) for x in marks])


@dataclass(frozen=True)
class Dot:
    kernel: KernelReport
    x: float
    y: float
    radius: float
    note: str


@dataclass(frozen=True)
class Label:
    text: str
    x: float
    y: float
    angle: float = 0


@dataclass(frozen=True)
class Plot:
    x: Scale
    y: Scale
    dots: Sequence[Dot]
    lines: Sequence[tuple[str, str | None]]  # a path, and its kernel if it has one
    labels: Sequence[Label] = ()
    names: Sequence[Label] = ()  # of kernels


def _path(points: Iterable[Point]) -> str:
    return "M" + "L".join(f"{x:.1f} {y:.1f}" for x, y in points)


def roofline(phase: Phase, machine: Machine) -> Plot | None:
    """None if no kernel does any arithmetic."""
    timed = [
        (x, x.instructions / x.nbytes, x.instructions / x.seconds)
        for x in phase.kernels
        if x.seconds and x.instructions and x.nbytes
    ]
    if not timed:
        return None
    top = max(machine.issue, machine.peak)
    shown = [x for x in timed if x[0].share >= IN_RANGE]
    ridges = [top / x for x in machine.bandwidths.values()]
    x = _decades([min(ridges) / 8, max(ridges) * 8, *(x[1] for x in shown)], LEFT, RIGHT)
    floor = x.low * min(machine.bandwidths.values())
    y = _decades([top * 1.2, floor, *(x[2] for x in shown)], BOTTOM, TOP)
    lines, labels = _slopes(machine, top, x, y)
    lines.append(_path([(x(min(ridges)), y(top)), (RIGHT, y(top))]))
    labels.append(Label(f"{units.amount(top)} instructions/s", x(min(ridges)), y(top) - 6))
    if y(machine.peak) - y(top) > LINE:
        ridge = x(machine.peak / min(machine.bandwidths.values())), y(machine.peak)
        lines.append(_path([ridge, (RIGHT, ridge[1])]))
        text = f"{units.amount(machine.peak)} multiply-adds/s"
        labels.append(Label(text, RIGHT - len(text) * LETTER, ridge[1] - 3))
    dots = [
        Dot(k, x(intensity), y(rate), 3 + 14 * math.sqrt(k.share), _against_roof(k))
        for k, intensity, rate in timed
    ]
    return Plot(x, y, dots, [(line, None) for line in lines], labels, _names(dots, labels))


def _slopes(machine: Machine, top: float, x: Scale, y: Scale) -> tuple[list[str], list[Label]]:
    """The roofs of memory, the highest first. A label that has no room above its line goes below,
    and if it has none there either, it is left out."""
    rates = sorted(machine.bandwidths.items(), key=lambda item: -item[1])
    starts = [y(x.low * rate) for _, rate in rates]
    lines, labels, taken = [], [], -math.inf
    for (level, rate), start, below in zip(rates, starts, [*starts[1:], math.inf], strict=True):
        end = x(top / rate), y(top)
        lines.append(_path([(LEFT, start), end]))
        angle = math.atan2(end[1] - start, end[0] - LEFT)
        height = LINE / math.cos(angle)
        baselines = [start - 4] if start - height > taken else []
        baselines += [start + height] if below > start + height else []
        for baseline in baselines[:1]:
            at = LEFT + 8 * math.cos(angle), baseline + 8 * math.sin(angle)
            labels.append(Label(f"{level} {units.bandwidth(rate)}", *at, math.degrees(angle)))
        taken = max([start, *baselines[:1]])
    return lines, labels


def _against_roof(kernel: KernelReport) -> str:
    return f"{units.percent(kernel.roofline_share)} of the {kernel.roof} roof"


def _names(dots: Sequence[Dot], labels: Sequence[Label]) -> list[Label]:
    """Beside each large dot, on the first side where nothing is in the way."""
    names: list[Label] = []
    for dot in (dot for dot in dots if dot.kernel.share >= LABELLED):
        across, down = dot.radius + 11, dot.radius + 8
        for dx, dy in ((across, 0), (0, down), (-across, 0), (0, -down)):
            x, y = dot.x + dx, dot.y + dy
            near = any(abs(x - o.x) < o.radius + 9 and abs(y - o.y) < o.radius + 5 for o in dots)
            near |= any(_covers(label, x, y) for label in labels)
            if not near and all(abs(x - o.x) > 20 or abs(y - o.y) > 12 for o in names):
                names.append(Label(dot.kernel.name, x, y))
                break
    return names


def _covers(label: Label, x: float, y: float) -> bool:
    """Whether a name that is centred there would touch a level label."""
    is_across = -LINE < x - label.x < len(label.text) * LETTER + LINE
    return not label.angle and is_across and abs(y - label.y + LINE / 3) < LINE


def progress(phase: Phase, search: Search) -> Plot | None:
    """Times relative to each kernel's first trial. None if none of the phase's was searched."""
    ratios, winners = dict[str, list[Point]](), dict[str, float]()
    for kernel in phase.kernels:
        if timed := [(x.at, x.seconds) for x in kernel.trials if x.seconds]:
            ratios[kernel.name] = [(at, seconds / timed[0][1]) for at, seconds in timed]
            won = (x.seconds / timed[0][1] for x in kernel.trials if x.won and x.seconds)
            winners[kernel.name] = min([1, *won])
    if not ratios:
        return None
    lowest = min(ratio for own in ratios.values() for _, ratio in own)
    highest = min(max(ratio for own in ratios.values() for _, ratio in own), SLOWEST)
    x = _even(0, max(search.seconds, 1) * 1.02, LEFT, RIGHT, lambda x: f"{x:g}")
    y = _even(max(lowest - 0.1, 0), highest + 0.05, BOTTOM, TOP, lambda x: f"{x:.0%}")

    def best(name: str, until: float = math.inf) -> float:
        """Never better than the winner: a time that wasn't confirmed was only luck."""
        seen = min((ratio for at, ratio in ratios.get(name, ()) if at <= until), default=1)
        return max(seen, winners.get(name, 1))

    def whole(until: float) -> float:
        return sum(k.share * best(k.name, until) / best(k.name) for k in phase.kernels) or 1

    def stairs(moments: Iterable[float], level: Callable[[float], float]) -> str:
        spans = itertools.pairwise([*sorted(set(moments)), x.high])
        return _path((x(at), y(level(span[0]))) for span in spans for at in span)

    dots, lines = [], list[tuple[str, str | None]]()
    for kernel in (kernel for kernel in phase.kernels if kernel.name in ratios):
        own = ratios[kernel.name]
        dots += [Dot(kernel, x(at), y(r), 2.5, f"{r:.0%} of its first candidate") for at, r in own]
        level = functools.partial(best, kernel.name)
        lines.append((stairs((at for at, _ in own), level), kernel.name))
    moments = [0, *(at for own in ratios.values() for at, _ in own)]
    lines.append((stairs(moments, lambda at: whole(at) / whole(-1)), None))
    final = whole(math.inf) / whole(-1)
    name = Label(f"whole: {final:.0%}", RIGHT - 40, y(lowest) + LINE)  # under every line and dot
    return Plot(x, y, dots, lines, names=[name])


def arena(memory: Arena) -> tuple[Scale, list[int]]:
    """The scale of its bytes, and the waves to number."""
    step = 1 << max((memory.nbytes // 5).bit_length(), 6)
    ticks = [(n, units.size(n)) for n in range(0, memory.nbytes + 1, step)]
    waves = range(0, memory.waves, 1 if memory.waves <= 30 else 10)
    return Scale(0, memory.nbytes, ARENA_HEIGHT, 8, ticks), list(waves)
