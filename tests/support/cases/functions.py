"""Elementary and special functions, activations and losses, for the table in `ops.py`.

Here they meet PyTorch at ordinary and special values. `test_accuracy` covers their whole range.
"""

import numpy as np
import torch

import snell
from support.cases.ops import BF16, EXACT, INF, NAN, SPECIAL, case, functional, tiled, whole
from support.compiling import normal


def special(lib, name):
    if lib is snell:
        return getattr(snell.Tensor, name)
    return getattr(torch.special if hasattr(torch.special, name) else torch, name)


def each(names):
    return lambda lib, *xs: [special(lib, name)(*xs) for name in names.split()]


def pairs(first, second, dtype=np.float32):
    return [x.ravel().astype(dtype) for x in np.meshgrid(first, second)]


x = tiled(*SPECIAL, 0.3, -0.9, 2, -2, 11.5, -30.25)
case("trigonometric", each("tan asin acos atan sinc"), x)
case("hyperbolic", each("sinh cosh asinh acosh atanh log10 logit"), x)
case("error functions", each("erfc erfcx erfinv ndtr ndtri log_ndtr entr"), x)
case("gamma functions", lambda _, x: (x.lgamma(), x.digamma(), (x.abs() + 1.5).mvlgamma(3)), x)
case("Bessel waves", each("bessel_j0 bessel_j1 bessel_y0 bessel_y1 spherical_bessel_j0"), x)
case("modified Bessel", each("i0 i1e modified_bessel_k0 scaled_modified_bessel_k1"), x)
case("functions in f64", each("atan sinh erfc erfinv lgamma"), x.astype(np.float64))
case(
    "functions of narrow types",
    lambda _, x, n: (x.asinh(), x.hypot(n), x.nextafter(-x), *x.frexp(), n.atan2(n - 1), n.erfc()),
    x.astype(BF16),
    whole(-3, 4, 67, dtype=np.int8),
)

x, y = pairs(SPECIAL, SPECIAL)
case("functions of two", each("atan2 hypot logaddexp logaddexp2 xlogy xlog1py"), x, y)
case("bit patterns", each("copysign nextafter"), x, y, **EXACT)
case(
    "parts and choices",
    lambda _, x, y, n: (
        *x.frexp(),
        *(x.ldexp(n), x.frac(), x.signbit(), x.nan_to_num(2.0, neginf=-3.0)),
        *(x.fmax(y), x.fmin(y), x.heaviside(y), x.isposinf(), x.isneginf()),
        *(x.isclose(y, 0.5, 0.1), x.isclose(y, equal_nan=True)),
    ),
    x,
    y,
    whole(-200, 200, len(x), dtype=np.int32),
    **EXACT,
)
case("zeta", each("zeta"), *pairs((0.5, 1, 1.5, 2, 3, 8), (-3.25, -2, 0, 0.25, 1, 30, NAN)))
edges = (-1, 0, 0.25, 1, 2.5, 30, INF)
case("incomplete gamma", each("igamma igammac"), *pairs(edges, edges))
case(
    "Chebyshev polynomials",
    each("chebyshev_polynomial_t chebyshev_polynomial_u shifted_chebyshev_polynomial_v"),
    *pairs((-2.5, -1, -0.3, 0, 0.125, 0.9, 1, 3), (-1, 0, 1, 2, 3, 4.5, 7)),
)

ACTIVATIONS = {
    "elu": (0.5,),
    "selu": (),
    "celu": (2.0,),
    "leaky_relu": (0.2,),
    "relu6": (),
    "hardtanh": (-2.0, 0.75),
    "hardsigmoid": (),
    "hardswish": (),
    "hardshrink": (1.0,),
    "softshrink": (0.75,),
    "softplus": (2.0, 5.0),
    "softsign": (),
    "tanhshrink": (),
    "threshold": (0.5, -7.0),
    "mish": (),
    "logsigmoid": (),
}
case(
    "more activations",
    lambda lib, x: [functional(lib, name)(x, *rest) for name, rest in ACTIVATIONS.items()],
    tiled(*SPECIAL, -120, 120, -4),
)
case(
    "activations along a dim",
    lambda lib, x, slopes: (
        x.prelu(slopes),
        functional(lib, "glu")(x, 1),
        functional(lib, "softmin")(x, 2),
        functional(lib, "cosine_similarity")(x.relu(), x[0], 1),
        x.lerp(x[0], x[1]),
    ),
    normal(3, 4, 19),
    normal(4),
)
case(
    "losses",
    lambda lib, x, p, q: (
        functional(lib, "mse_loss")(x, p),
        functional(lib, "l1_loss")(x, p, reduction="sum"),
        functional(lib, "smooth_l1_loss")(x, p, reduction="none", beta=0.5),
        functional(lib, "huber_loss")(x, p, reduction="none", delta=2.0),
        functional(lib, "binary_cross_entropy")(p, q.detach(), x[0].detach(), reduction="none"),
        functional(lib, "binary_cross_entropy_with_logits")(x * 50, p, pos_weight=q[0].detach()),
        functional(lib, "kl_div")(x, p, reduction="batchmean"),
    ),
    normal(5, 19),
    *(whole(0, 5, 5, 19, dtype=np.float32, seed=n) / 4 for n in (1, 2)),
)
case(
    "losses over classes",
    lambda lib, x, classes, weight: (
        functional(lib, "nll_loss")(x, classes, reduction="none", ignore_index=-1),
        functional(lib, "cross_entropy")(
            x, classes, weight.detach(), ignore_index=-1, label_smoothing=0.1
        ),
        functional(lib, "cross_entropy")(x, x.sigmoid(), weight.detach(), label_smoothing=0.2),
    ),
    normal(6, 7, 3),
    whole(-1, 7, 6, 3),
    abs(normal(7)),
)
