"""The one table of operations. Each case runs unchanged in PyTorch and on every snell device.

A case takes the library, `torch` or `snell`, and then its arguments.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import torch

import snell
from snell.runtime.arrays import like
from support.compiling import normal
from support.devices import flushes

INF, NAN = float("inf"), float("nan")
BF16 = ml_dtypes.bfloat16


@dataclass(frozen=True)
class Case:
    function: object
    arguments: tuple
    tolerance: dict  # where PyTorch's default isn't the right measure


CASES = {}


def case(name, function, *arguments, **tolerance):
    assert name not in CASES
    CASES[name] = Case(function, arguments, tolerance)


def assert_agrees(name, device):
    case = CASES[name]
    arguments, tolerance = [np.array(x) for x in case.arguments], case.tolerance
    if flushes(device):
        arguments, tolerance = _without_subnormals(arguments, tolerance)
    tensors = [like(x, torch.empty(0)) for x in arguments]
    got = snell.jit(lambda *xs: case.function(snell, *xs), device=device)(*tensors)
    torch.testing.assert_close(got, case.function(torch, *tensors), equal_nan=True, **tolerance)


def _without_subnormals(arguments, tolerance):
    """None goes in, and one that arises may be zero."""
    least = float(np.finfo(np.float32).tiny)
    singles = [x for x in arguments if x.dtype in (np.float32, snell.bf16.numpy)]
    for x in singles:
        x[abs(x) < least] *= 0
    if singles and tolerance:
        tolerance = tolerance | {"atol": max(tolerance["atol"], least)}
    return arguments, tolerance


def tiled(*values, dtype=np.float32):
    """Repeated to a prime length, to reach a loop's vectors and its tail."""
    return np.resize(np.array(values, dtype), 67)


def dtype(lib, name):
    names = {"i8": "int8", "u8": "uint8", "i16": "int16", "i32": "int32", "f64": "float64"}
    return getattr(lib, names[name] if lib is torch else name)


def functional(lib, name):
    """What PyTorch keeps in `torch.nn.functional` is a method in snell."""
    return getattr(torch.nn.functional if lib is torch else snell.Tensor, name)


def whole(low, high, *shape, dtype=np.int64, seed=0):
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)


SPECIAL = (0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.5, 1e-30, -1e-41, 7.25, 1e30, INF, -INF, NAN)
EXACT = {"rtol": 0, "atol": 0}

# Functions of one float, relative to the result: over every magnitude, and at the special values.
for kind, relative in ((np.float32, 1e-6), (np.float64, 2e-15)):
    info = np.finfo(kind)
    sizes = np.exp2(np.linspace(info.minexp - info.nmant, info.maxexp - 1, 3001))
    sweep = np.concatenate([sizes, -sizes, np.linspace(-12, 12, 2001), SPECIAL]).astype(kind)
    tight = {"rtol": relative, "atol": float(info.smallest_subnormal) * 4}
    for name in ("log2", "log", "log1p", "sin", "cos", "sqrt", "rsqrt", "tanh", "erf", "exp2"):
        case(f"{name} {kind.__name__}", lambda _, x, f=name: getattr(x, f)(), sweep, **tight)
    # x * log2(e) is rounded, which costs these half a unit in the last place of x.
    loose = {"rtol": float(info.eps) * info.maxexp, "atol": float(info.tiny)}
    for name in ("exp", "expm1", "sigmoid"):
        case(f"{name} {kind.__name__}", lambda _, x, f=name: getattr(x, f)(), sweep, **loose)
    case(
        f"exact functions {kind.__name__}",
        lambda _, x: (x.floor(), x.ceil(), x.round(), x.trunc(), x.reciprocal(), x.sign()),
        sweep,
        **EXACT,
    )

for kind in (np.float32, np.float16, BF16):
    a, b = (normal(5, 37, seed=n, dtype=kind) for n in (1, 2))
    for name, function in {
        "arithmetic": lambda _, x, y: (x + y, x - y, x * y, x / y, -x, 2 - x, 3 / x, x * 0.1, x**2),
        "sums": lambda _, x, y: (x.sum(1), y.sum(), x.mean(0), x.sum((0, 1), True), x.cumsum(1)),
        "variance": lambda _, x, y: (x.var(1), y.std(0, correction=0, keepdim=True)),
        "softmax": lambda _, x, y: (x.softmax(-1), y.softmax(0)),
        "matmul": lambda _, x, y: (x @ y.T, x.T @ y, x[0] @ y.T, x @ y[0], x[0] @ y[1]),
        "activations": lambda lib, x, y: (
            functional(lib, "silu")(x),
            functional(lib, "gelu")(y),
            x.relu(),
        ),
    }.items():
        case(f"{name} {np.dtype(kind)}", function, a, b)

x, y = tiled(*SPECIAL), tiled(*SPECIAL[:-1][::-1])
case("comparisons", lambda _, x, y: (x < y, x <= y, x > y, x >= y, x == y, x != x, x.isinf()), x, y)
case(
    "signed zero", lambda _, x: (1 / -x, 1 / (x + 0.0), 1 / x.abs(), 1 / x.sin()), tiled(0, -0.0, 4)
)
case(
    "NaN wins",
    lambda _, x, y: (x.maximum(y), y.maximum(x), x.minimum(y), x.relu(), x.clamp(-1, 2)),
    x,
    y,
)
case("no false identities", lambda _, x: (x * 0, x - x, x / x, ~(x < 1), x.isfinite()), x)
case(
    "where drops NaN",
    lambda lib, x: (lib.where(x > 0, x.log(), x), (1 / x).masked_fill(x == 0, 3.0)),
    x,
)
x, y = tiled(5.5, -5.5, 0, 1e9, -7, INF, 0.25), tiled(2, -2, 0.75, 0, INF)
case(
    "float remainders",
    lambda _, x, y: (x % y, x.fmod(y), x // y, x.div(y, rounding_mode="trunc")),
    x,
    y,
)
x, y = tiled(-3, -1, -0.5, 0, 2, 1, INF, -INF, NAN), tiled(3, 2, 0, -1, 0.5, -4, 5, INF)
case("powers", lambda _, x, y: (x**y, x**3, x**-2, x**0, x**1.5, 2**y), x, y)
x = tiled(-3e4, -120, -46, -12, 0.3, 12, 46, 120, 3e4)
case("gelu by tanh", lambda lib, x: functional(lib, "gelu")(x, approximate="tanh"), x)
case("silu far out", lambda lib, x: functional(lib, "silu")(x), x)

x = normal(5, 70)
x[0], x[1, :65], x[2], x[3] = -INF, -INF, x[2] + 200, x[3] - 200
case("infinite rows", lambda _, x: (x.softmax(1), x.log_softmax(1), x.logsumexp(1)), x)
x = whole(0, 3, 5, 41, dtype=np.float32)
x[1, 22] = x[1, 40] = NAN
x[2], x[3] = -INF, INF
case(
    "extremes",
    lambda _, x: (x.amax(1), x.amin(0), x.argmax(1), x.argmin(1), x.argmax(), x.amax()),
    x,
)
case(
    "long sum",
    lambda _, x: (x.sum(), x.mean()),
    np.random.default_rng(0).random(4_000_037, np.float32) * 0.01 + 0.7,
)
case("variance of a large mean", lambda _, x: x.var(1), normal(4, 96) + 2000, rtol=1e-4, atol=0)
case(
    "bf16 sums are wide",
    lambda _, x: (x.sum(1), x @ x.T),
    (abs(normal(3, 3001)) + 0.5).astype(BF16),
)

for kind in (np.int8, np.uint8, np.int16, np.int32, np.int64):
    info = np.iinfo(kind)
    x = tiled(info.max, info.min + 1, info.max // 2 + 7, 0, 1, 99, 12, dtype=kind)
    y = tiled(5, 2, 3, 1, 40, *[-5, -1, -3] * (info.min < 0), dtype=kind)
    for name, function in {
        "wrapping": lambda _, x, y: (
            x + y,
            x - y,
            x * y,
            -x,
            (x + x) // 2,
            x.abs(),
            x + 1 > x,
            x**3,
        ),
        "division": lambda _, x, y: (
            x // y,
            x % y,
            x.fmod(y),
            x.div(y, rounding_mode="trunc"),
            x // 4,
            x / y,
        ),
        "bits": lambda _, x, y: (x & y, x | y, x ^ y, ~x, x << 3, x >> 2, x >> 7),
        "reductions": lambda _, x, y: (
            x.sum(),
            x.amax(),
            x.amin(),
            y.argmin(),
            x.cumsum(0),
            x.any(),
            x.all(),
        ),
    }.items():
        case(f"integer {name} {kind.__name__}", function, x, y)
case(
    "lowest integer",
    lambda _, x: (x.amin(), x.argmin(), x.abs()),
    tiled(3, -(2**31), dtype=np.int32),
)
x = tiled(2**24 + 1, 2**53, 2**53 + 1, -(2**55) - 3, dtype=np.int64)
case(
    "beyond floats",
    lambda _, x: (x + 1, x // 3, x == 2**53, x.clamp(max=2**53), x.float()),
    x,
    **EXACT,
)
a, b = whole(0, 2, 2, 67, dtype=bool)
case(
    "bools",
    lambda _, a, b: ((a + b).int(), (~a).float(), a ^ b, a | b, a & b, (a * b).sum(), a.amax()),
    a,
    b,
)
case(
    "integer matmul",
    lambda _, x, y: x.int() @ y.int().T,
    whole(-128, 128, 9, 64, dtype=np.int8),
    whole(-128, 128, 33, 64, dtype=np.int8),
)

x = tiled(0.1, 1.0009, 2049, 70000, -3e-6, 1.00390625, 1.01171875, 6e-8, NAN, -INF)
case(
    "narrow floats round",
    lambda _, x: (x.half().float(), x.bfloat16().float() - x, x.double()),
    x,
    **EXACT,
)
x = tiled(-0.9, 0.4, 2.7, -2.7, 0.0, 300.5, -200.2)
case(
    "casts",
    lambda lib, x: (
        x.int().float(),
        x.long().bool(),
        x.bool().half(),
        x.int().to(dtype(lib, "i8")).long(),
    ),
    x,
)
case("bit casts", lambda lib, x: (x.view(dtype(lib, "i32")), x.half().view(dtype(lib, "i16"))), x)
case(
    "promotion",
    lambda _, i, u, h, s: (
        i / 2,
        i * 0.5,
        i + u,
        h * s,
        i + h,
        i > 1.5,
        u.sqrt(),
        h + h.bfloat16(),
        i + s,
    ),
    tiled(-7, 1, 2, 120, dtype=np.int8),
    tiled(200, 3, 0, dtype=np.uint8),
    normal(67, dtype=np.float16),
    np.array(1.25),
)

x = normal(5, 6, 7)
case(
    "views",
    lambda _, x: (
        x.transpose(0, 2),
        x.mT,
        x.flatten(1),
        x.unflatten(1, (2, -1)),
        x.movedim(0, 2),
        x.view(-1, 7),
    ),
    x,
)
case(
    "stacked reshapes",
    lambda _, x: x.permute(2, 0, 1).reshape(15, 14).flip(0).T.reshape(6, 35)[1:, 2::3].repeat(2, 3),
    x,
)
case(
    "broadcasts",
    lambda _, x: (
        x[:, :1].expand(2, -1, 4, 7),
        x.unsqueeze(1).squeeze(),
        x.repeat_interleave(2, 1),
    ),
    x,
)
case(
    "subscripts",
    lambda _, x: (x[1], x[-1, ..., None], x[:, -100:-1:3], x[None, 2:, 4], x[4:2], x[..., 3]),
    x,
)
case(
    "pieces",
    lambda _, x: (*x.split(4, 1), *x.split([1, 6], -1), *x.chunk(3, 0), x.narrow(2, -3, 2)),
    x,
)
case("windows", lambda _, x: (x.unfold(2, 3, 2), x.unfold(1, 4, 1).sum(-1)), x)
case(
    "joins",
    lambda lib, x: (lib.cat([x, x[:, :2] * 2, x[:, :0], x], 1), lib.stack([x, -x, x.exp()], -1)),
    x,
)
case(
    "padding",
    lambda lib, x: functional(lib, "pad")(
        functional(lib, "pad")(1 / x, (1, 2), value=5.0), (2, -1, 1, 0)
    ).cos(),
    x,
)
case("triangles", lambda _, x: (x.tril(), x.triu(2), x.tril(-1).sum(-1)), x)
case(
    "ranges",
    lambda lib, x: (x + lib.arange(7), lib.arange(9, -4, -3), lib.full((2, 3), 1.5) * x[0, 0, 0]),
    x,
)
case(
    "empty and scalar",
    lambda lib, e, s: (
        e.sum(1),
        e.mean(1),
        e.sum(0),
        e @ e.T,
        s.mean(0),
        s.cumsum(0),
        s.softmax(-1),
        e.softmax(0),
        s * s,
    ),
    normal(3, 0),
    np.array(-2.5, np.float32),
)

i, j = whole(-5, 5, 4), whole(0, 6, 3, 1)
case(
    "indexing",
    lambda _, x, i, j: (x[i], x[:, i], x[i, j], x[i, :, j], x[[0, 2], 1], x[..., j, None]),
    x,
    i,
    j,
)
case(
    "gather",
    lambda _, x, i, j: (x.gather(1, i), x.index_select(2, j)),
    x,
    whole(0, 6, 4, 9, 7),
    whole(0, 7, 11),
)
order = np.argsort(normal(5, 6, 7, seed=3), 1)[:, :4]
case("scatter", lambda _, x, i: (x.scatter(1, i, x * 2), x.scatter(1, i, -7.0), x), x, order)
case(
    "slices",
    lambda _, x, i: (x.index_copy(1, i, x[:, :2] * 3), x.index_add(1, i * 0, x[:, :2])),
    x,
    np.array([4, 1]),
)
case(
    "repeated indices add up",
    lambda _, x, i, v: (x.scatter_add(0, i, v), x.index_add(0, i, v)),
    np.ones(5, np.float32),
    whole(0, 4, 40_009),
    whole(0, 9, 40_009, dtype=np.float32) / 2,
)

for equation, shapes in {
    "abk,kcb->ca": ((19, 5, 7), (7, 37, 5)),
    "...ij,...jk": ((2, 1, 5, 8), (3, 8, 4)),
    "ij,jk,kl->li": ((5, 6), (6, 7), (7, 3)),
    "iij->ji": ((4, 4, 3),),
    "i,j": ((3,), (9,)),
    "bij->": ((2, 3, 4),),
}.items():
    arrays = [normal(*shape, seed=n) for n, shape in enumerate(shapes)]
    case(f"einsum {equation}", lambda lib, *xs, e=equation: lib.einsum(e, *xs), *arrays)
case(
    "batched matmul",
    lambda _, x, y: (x @ y, x[0, 0, 0] @ y),
    normal(2, 1, 13, 17),
    normal(3, 17, 29),
)


x = normal(5, 37)
case("largest with its place", lambda _, x: (*x.max(1), *x.min(0, True), x.max(), x.min(-x)), x)
case(
    "aliases",
    lambda _, x: (
        x.t().mm(x),
        x[0].outer(x[1]),
        x[0].expand_as(x),
        *x.unbind(),
        x.clamp_min(0).type_as(x.half()),
    ),
    x,
)
case(
    "keywords",
    lambda lib, x: (
        x.var(1, False),
        x.flip(dims=(0,)),
        x.softmax(1, dtype=dtype(lib, "f64")),
        x.any(()),
    ),
    x,
)
case(
    "logic",
    lambda lib, x: (
        (x > 0).logical_or(x < -1).logical_and(x).logical_not(),
        lib.ones(2, 3) + lib.zeros((3,)),
    ),
    x,
)
case("running sums in blocks", lambda _, x: x.cumsum(1), whole(-99, 99, 2, 40_001, 3))
case("long running sum", lambda _, x: x.cumsum(0), np.full(1 << 22, 0.1, np.float32))


def _masked_sums(lib, x):
    seen = lib.where(lib.arange(100) < 5, x, 0.0)
    return (seen / x).sum(), (seen * INF).sum(), (seen * x.log()).sum(), (seen * x).sum()


case("NaN that finite data makes behind a mask", _masked_sums, np.float32(np.arange(100) < 50))


def _attention(lib, q, k, v, lengths):
    visible = lib.arange(k.shape[1]) < lengths[:, None]
    return lib.where(visible, q @ k.mT * 0.25, -INF).softmax(-1) @ v


case(
    "masked attention",
    _attention,
    normal(3, 70, 16),
    normal(3, 2001, 16),
    normal(3, 2001, 24),
    np.resize([5, 0, 301, 1, 9999, -4, 77], 70),
)
