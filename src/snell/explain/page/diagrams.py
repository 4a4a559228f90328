"""The geometry of a region's two graphs: its primitives, and the kernels that they became."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from snell.explain.findings import Vertex
from snell.explain.page.layering import lay_out

MARGIN = 8
MOST_NAMED = 19  # columns of primitives that have room for their names; more are drawn as signs
_SIGNS = {"add": "+", "mul": "\N{MULTIPLICATION SIGN}", "div": "÷", "mod": "%", "and": "&"}
_SIGNS |= {"less_than": "<", "select": "?", "cast": "→", "bitcast": "≡", "sqrt": "√", "iota": "i"}
_SIGNS |= {"recip": "⅟", "exp2": "2ˣ", "log2": "lg", "sin": "∿", "sum_reduce": "Σ", "scan": "∫"}
_SIGNS |= {"max_reduce": "▲", "gather": "↑", "scatter": "↓"}
_SIGNS |= {"input": "x", "weight": "w", "state": "s", "earlier": "v"}


@dataclass(frozen=True)
class Box:
    vertex: Vertex
    text: str
    x: float  # of its centre
    y: float


@dataclass(frozen=True)
class Diagram:
    width: float
    height: float
    box: tuple[float, float]  # the width and height of each
    boxes: list[Box]
    edges: list[tuple[str, str | None]]  # a path, and the kernel that it stays inside
    signs: dict[str, str]  # those used, with their meanings


def primitives(vertices: Sequence[Vertex]) -> Diagram:
    named = _draw(vertices, [x.label.removesuffix("_reduce") for x in vertices], 62, 22, 78, 30)
    if named.width <= MOST_NAMED * 78:
        return named
    return _draw(vertices, [_SIGNS.get(x.label, x.label[:2]) for x in vertices], 16, 16, 23, 23)


def kernels(vertices: Sequence[Vertex]) -> Diagram:
    return _draw(
        vertices,
        [x.label if len(x.label) < 12 else f"{x.label[:10]}…" for x in vertices],
        78,
        26,
        136,
        34,
    )


def _draw(
    vertices: Sequence[Vertex], texts: Sequence[str], width: int, height: int, dx: int, dy: int
) -> Diagram:
    layering = lay_out([vertex.inputs for vertex in vertices])

    def centre(point: tuple[int, float]) -> tuple[float, float]:
        return MARGIN + width / 2 + point[0] * dx, MARGIN + height / 2 + point[1] * dy

    def path(points: Sequence[tuple[float, float]]) -> str:
        """Level across each column, and an S between one and the next."""
        text, reach = "M{:.0f} {:.0f}".format(*points[0]), min(width / 2, dx / 2 - 8)
        for (x0, y0), (x1, y1) in itertools.pairwise(points):
            if round(y0) != round(y1):
                mid = (x0 + x1) / 2
                text += f"H{x0 + reach:.0f}C{mid:.0f} {y0:.0f} {mid:.0f} {y1:.0f} "
                text += f"{x1 - reach:.0f} {y1:.0f}"
        return f"{text}H{points[-1][0]:.0f}"

    centres = list(map(centre, layering.vertices))
    boxes = [Box(x, text, *at) for x, text, at in zip(vertices, texts, centres, strict=True)]
    edges = []
    for a, b, points in layering.edges:
        inside = (x for x in vertices[b].kernels if x in vertices[a].kernels and x != texts[b])
        centres += (route := list(map(centre, points)))
        edges.append((path(route), next(inside, None)))
    right, bottom = (max((at[n] for at in centres), default=0) for n in (0, 1))
    signs = {x.text: x.vertex.label for x in boxes if x.text == _SIGNS.get(x.vertex.label)}
    size = right + width / 2 + MARGIN, bottom + height / 2 + MARGIN
    return Diagram(*size, (width, height), boxes, edges, signs)
