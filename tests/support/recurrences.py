"""Steps that run unchanged in PyTorch and in snell, and a way to run each rival form of a scan."""

from typing import NamedTuple

import numpy as np
import torch

import snell
from snell.driver import building, settings
from snell.ir.rivals import decisions, resolved

H, D, E = 2, 3, 5  # heads, and the widths of a key and a value
STATE, KEY, VALUE = (H, D, E), (H, D), (H, E)


class Case(NamedTuple):
    step: object  # from the carries, the slices and the weights, to the carries and the ys
    carries: list
    slices: list  # the shape of each
    weights: list
    form: str | None


def outer(k, v):
    return k[:, :, None] * v[:, None]


def read(q, state):
    return (q[:, :, None] * state).sum(1)


def linear(s, q, k, v):
    s = s + outer(k, v)
    return [s], [read(q, s)]


def retention(s, q, k, v, decay):
    return [decay[:, None, None] * s + k[..., None] @ v[:, None]], [(q[:, None] @ s)[:, 0]]


def shared_keys(s, c, b, x, dt, a):
    s = (dt * a)[:, None, None] * s + dt[:, None, None] * b[:, None] * x[:, None]
    return [s], [(s * c[:, None]).sum(1) + x]


def key_gated(s, q, k, v, g):
    s = g[:, :, None] * s + outer(k, v)
    return [s], [read(q, s) / 2]


def value_gated(s, q, k, v, g):
    s = s * g[:, None] + outer(k, v) / 3
    return [s], [read(q, s)]


def normalised(s, n, q, k, v, g):
    s, n = g[:, :, None] * s + outer(k, v), g * n + k
    return [s, n], [read(q, s) / (1 + (q * n).sum(-1, keepdim=True).square())]


def both_sides(s, q, p, k, v, g):
    before = (s * p[:, None]).sum(2)
    s = s - g[:, None, None] * s + outer(k, v) + outer(q, p) + 0.25
    return [s], [
        before,
        (q[:, None, :, None] * k[:, :, None, None] * s[:, None]).sum(2),
        s.sum((0, 1)),
    ]


def delta(s, q, k, v, rate):
    s = s + outer(k * rate[:, None], v) - outer(k, read(k, s)) * rate[:, None, None]
    return [s], [read(q, s)]


def gated_delta(s, q, k, v, g, rate):
    s = s * g[:, None, None]
    surprise = (v - read(k, s)) * rate[:, None]
    s = s + outer(k, surprise)
    return [s], [read(q, s), surprise.abs()]


def diagonal_plus_rank_one(s, q, k, v, g, a, b):
    s = s * g[:, :, None] + outer(b, read(a, s)) + outer(k, v)
    return [s], [read(q, s)]


def selective(s, c, b, x, dt, a):
    s = (dt[:, None] * a).sin() * s + outer(b, dt * x)
    return [s], [read(c, s)]


def average(mean, x, g):
    mean = mean + g * (x - mean)
    return [mean], [mean.sigmoid(), x]


def rotation(re, im, x, c, s):
    return [c * re - s * im + x, s * re + c * im], [re * im]


def delayed(a, b, last, x, g):
    return [g * a + b / 4 + last, a, x], [a]


def saturating(h, x, g):
    return [(g * h + x).tanh()], [h]


def quadratic(s, k, v):
    return [s * s / 2 + outer(k, v)], [read(k, s)]


def gated_by_itself(s, k, v):
    return [s * read(k, s).sigmoid()[:, None] + outer(k, v)], [read(k, s)]


def nonlinear_feedback(s, k, v):
    return [s + outer(k, (v - read(k, s)).tanh())], [read(k, s)]


def dense(h, x, w):
    return [h @ w + x], [h]


def transposed(s, x):
    return [s.T / 2 + x], [s]


def truncated(h, x):
    return [h.detach() / 2 + x], [h]


QKV, PRODUCTS, PASSES = [KEY, KEY, VALUE], "matrix products", "two passes"
CASES = {
    case.step.__name__: case
    for case in [
        Case(linear, [STATE], QKV, [], PRODUCTS),
        Case(retention, [STATE], QKV, [(H,)], PRODUCTS),
        Case(shared_keys, [STATE], [(D,), (D,), VALUE, (H,)], [(H,)], PRODUCTS),
        Case(key_gated, [STATE], [*QKV, KEY], [], PRODUCTS),
        Case(value_gated, [STATE], [*QKV, VALUE], [], PRODUCTS),
        Case(normalised, [STATE, KEY], [*QKV, KEY], [], PRODUCTS),
        Case(both_sides, [STATE], [KEY, VALUE, KEY, VALUE, (H,)], [], PRODUCTS),
        Case(delta, [STATE], [*QKV, (H,)], [], PRODUCTS),
        Case(gated_delta, [STATE], [*QKV, (H,), (H,)], [], PRODUCTS),
        Case(diagonal_plus_rank_one, [STATE], [*QKV, KEY, KEY, KEY], [], PRODUCTS),
        Case(selective, [STATE], [*QKV, VALUE], [(D, E)], PASSES),
        Case(average, [(E,)], [(E,), ()], [], PASSES),
        Case(rotation, [(E,), (E,)], [(E,), (E,)], [()], PASSES),
        Case(delayed, [(), (), ()], [(), ()], [], PASSES),
        Case(saturating, [(E,)], [(E,), (E,)], [], None),
        Case(quadratic, [STATE], [KEY, VALUE], [], None),
        Case(gated_by_itself, [STATE], [KEY, VALUE], [], None),
        Case(nonlinear_feedback, [STATE], [KEY, VALUE], [], None),
        Case(dense, [(E,)], [(E,)], [(E, E)], None),
        Case(transposed, [(E, E)], [(E, E)], [], None),
        Case(truncated, [(E,)], [(E,)], [], None),
    ]
}
AFFINE = [name for name, case in CASES.items() if case.form]


def arguments(case, length, dtype=np.float64, seed=0):
    shapes = [*case.carries, *((length, *x) for x in case.slices), *case.weights]
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.uniform(-0.9, 0.9, shape), dtype) for shape in shapes]


def _parted(case, args):
    carried, bound = len(case.carries), len(case.carries) + len(case.slices)
    return list(args[:carried]), list(args[carried:bound]), args[bound:]


def scanned(case, args, reverse=False):
    init, xs, weights = _parted(case, args)
    last, ys = snell.scan(lambda c, x: case.step(*c, *x, *weights), init, xs, reverse=reverse)
    return [*last, *ys]


def looped(case, args, reverse=False):
    """The same in PyTorch, one step at a time."""
    carries, xs, weights = _parted(case, args)
    order, rows = -1 if reverse else 1, []
    for step in range(len(xs[0]))[::order]:
        carries, ys = case.step(*carries, *(x[step] for x in xs), *weights)
        rows.append(ys)
    return [*carries, *map(torch.stack, zip(*rows[::order], strict=True))]


def traced(function, shapes, dtype=snell.f64, graph=None):
    graph = graph or snell.Graph()
    inputs = [graph.input(f"x{n}", shape, dtype) for n, shape in enumerate(shapes)]
    for n, output in enumerate(function(inputs)):
        graph.output(f"y{n}", output)
    return graph


def labels(graph):
    return [label for x in decisions([graph._function()]) for label in x.labels]


def rival(graph, place, device="reference"):
    """A function from arrays to arrays, that takes this rival of each decision."""
    function = graph._function()
    chosen = {x.name: x.labels[place] for x in decisions([function])}
    program = building.build({"main": resolved(function, chosen)}, settings.resolve(device))
    return lambda args: list(program(**{f"x{n}": x for n, x in enumerate(args)}).values())
