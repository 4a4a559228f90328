"""Lays an acyclic graph out from left to right, by Sugiyama's method.

All the long edges from one vertex share a track, which has a place of its own in each column that
it crosses. So no edge runs through a vertex, and a value with many readers is one line.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

SWEEPS = 8
TRACK = 0.35  # of a vertex's height

Place = tuple[int, int]  # a vertex or its track, and a column


@dataclass(frozen=True)
class Layering:
    """Points are a column, and a height in vertices."""

    vertices: list[tuple[int, float]]
    edges: list[tuple[int, int, list[tuple[int, float]]]]  # from, to, and the points on the way


def lay_out(inputs: Sequence[Sequence[int]]) -> Layering:
    """`inputs` gives each vertex's inputs, which come before it."""
    ranks = _ranks(inputs)
    paths = {
        (a, b): [*((a, column) for column in range(ranks[a], ranks[b])), (b, ranks[b])]
        for b, own in enumerate(inputs)
        for a in own
    }
    left, right = defaultdict[Place, set[Place]](set), defaultdict[Place, set[Place]](set)
    for path in paths.values():
        for a, b in itertools.pairwise(path):
            right[a].add(b)
            left[b].add(a)
    columns: list[list[Place]] = [[] for _ in range(max(ranks, default=-1) + 1)]
    for place in sorted({*enumerate(ranks), *left}):
        columns[place[1]].append(place)

    def height(place: Place) -> float:
        return 1 if ranks[place[0]] == place[1] else TRACK

    heights = {place: float(n) for column in columns for n, place in enumerate(column)}
    for sweep in range(SWEEPS + 1):
        near = right if sweep % 2 else left
        for column in columns[:: -1 if sweep % 2 else 1]:
            wanted = {x: fmean(heights[y] for y in near[x] or [x]) for x in column}
            column.sort(key=wanted.__getitem__)
            heights |= zip(column, _spread(column, wanted, height), strict=True)
    top = min(heights.values(), default=0)

    def point(place: Place) -> tuple[int, float]:
        return place[1], heights[place] - top

    edges = [(a, b, list(map(point, path))) for (a, b), path in paths.items()]
    return Layering(list(map(point, enumerate(ranks))), edges)


def _ranks(inputs: Sequence[Sequence[int]]) -> list[int]:
    """Each result as early as it can be, and all else just before it is needed."""
    ranks: list[int] = []
    for own in inputs:
        ranks.append(max((ranks[x] + 1 for x in own), default=0))
    needed: dict[int, int] = {}
    for vertex in reversed(range(len(inputs))):
        ranks[vertex] = needed.get(vertex, ranks[vertex])
        for x in inputs[vertex]:
            needed[x] = min(needed.get(x, len(inputs)), ranks[vertex] - 1)
    return ranks


def _spread(
    column: Sequence[Place], wanted: dict[Place, float], height: Callable[[Place], float]
) -> list[float]:
    """The nearest heights that keep the order and don't overlap, by pooling adjacent violators."""
    offsets, pools, below = [], list[list[float]](), 0.0
    for place in column:
        offsets.append(below + height(place) / 2)
        below += height(place)
        pools.append([wanted[place] - offsets[-1]])
        while len(pools) > 1 and fmean(pools[-2]) > fmean(pools[-1]):
            pools[-2:] = [pools[-2] + pools[-1]]
    shifts = (fmean(pool) for pool in pools for _ in pool)
    return [shift + offset for shift, offset in zip(shifts, offsets, strict=True)]
