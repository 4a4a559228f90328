"""Windows, norms, scatters, scans and sorts, for the table in `ops.py`."""

import numpy as np

from support.cases.ops import BF16, EXACT, INF, NAN, case, functional, tiled, whole
from support.compiling import normal

SUMS = {"rtol": 1e-5, "atol": 1e-5}


def calls(*rows):
    """Each row is a function of `torch.nn.functional`, the arrays that it takes, and keywords."""
    return lambda lib, *xs: [
        functional(lib, name)(*(xs[n] for n in taken), **named) for name, taken, named in rows
    ]


case(
    "convolutions",
    calls(
        (
            "conv2d",
            (0, 1, 2),
            {"stride": (2, 3), "padding": (3, 1), "dilation": (2, 1), "groups": 3},
        ),
        ("conv1d", (3, 4), {"padding": "same"}),
        ("conv3d", (0, 5), {"padding": 1}),
    ),
    *(normal(2, 6, 11, 13), normal(9, 2, 3, 2), normal(9)),
    *(normal(2, 3, 37), normal(5, 3, 3), normal(3, 2, 2, 3, 1)),
    **SUMS,
)
case(
    "transposed convolutions",
    calls(
        (
            "conv_transpose2d",
            (0, 1, 2),
            {
                "stride": (3, 2),
                "padding": (2, 1),
                "output_padding": (2, 1),
                "groups": 2,
                "dilation": (1, 2),
            },
        ),
        ("conv_transpose1d", (3, 4), {"padding": 3}),
    ),
    *(normal(1, 4, 5, 6), normal(4, 3, 4, 3), normal(6), normal(3, 19), normal(3, 2, 3)),
    **SUMS,
)
case(
    "an infinity spreads only as far as a transposed kernel",
    calls(("conv_transpose1d", (0, 1), {"stride": 2})),
    np.float32([[[1, 2, INF, 3, 4]]]),
    np.float32([[[1, 2, 3]]]),
)
ties = whole(-3, 0, 1, 2, 8, 9).astype(np.float32)
ties[0, 0, 2, 3:5], ties[0, 1, :2] = NAN, -INF
case(
    "max pooling",
    calls(
        (
            "max_pool2d",
            (0,),
            {
                "kernel_size": (3, 2),
                "stride": 2,
                "padding": 1,
                "ceil_mode": True,
                "return_indices": True,
            },
        ),
        ("adaptive_max_pool2d", (0,), {"output_size": (3, 3), "return_indices": True}),
    ),
    ties,
    **EXACT,
)
case(
    "average pooling",
    calls(
        ("avg_pool2d", (0,), {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
        ("avg_pool3d", (0,), {"kernel_size": 2, "padding": 1, "count_include_pad": False}),
        ("adaptive_avg_pool2d", (0,), {"output_size": (5, 3)}),
    ),
    normal(2, 3, 8, 9),
)
case(
    "interpolation",
    calls(
        ("interpolate", (0,), {"scale_factor": 1.7, "mode": "bilinear"}),
        ("interpolate", (0,), {"size": (3, 12), "mode": "bicubic", "align_corners": True}),
        ("interpolate", (0,), {"size": (10, 4), "mode": "nearest"}),
        ("interpolate", (0,), {"size": (2, 4), "mode": "bilinear", "antialias": True}),
    ),
    normal(1, 2, 5, 9),
    **SUMS,
)
case(
    "padding modes",
    calls(
        *(
            ("pad", (0,), {"pad": (3, 2, 1, 0), "mode": x})
            for x in ("reflect", "replicate", "circular")
        )
    ),
    normal(2, 5, 19),
    **EXACT,
)
case(
    "normalisation",
    lambda lib, x, w, b: [
        functional(lib, "layer_norm")(x.mT, (6,), w, b),
        functional(lib, "rms_norm")(x.mT, (6,), w),
        functional(lib, "group_norm")(x, 2, w, b),
        functional(lib, "instance_norm")(x),
        functional(lib, "batch_norm")(x, b.detach(), w.abs().detach(), w, b),
        functional(lib, "normalize")(x, 1.5),
    ],
    *(normal(2, 6, 19) + 30, normal(6), normal(6, seed=1)),
    rtol=1e-4,
    atol=1e-4,
)
case(
    "places",
    lambda _, x: (
        x.roll((2, -13), (0, 1)),
        x.diagonal(-2),
        x.diagonal_scatter(x[0, :4], 7),
        x.slice_scatter(x[:, :3] * 2, 1, -8, None, 3),
        x.select_scatter(x[0], 0, -2),
        x.as_strided((4, 5), (3, 2), 7),
    ),
    normal(6, 11),
    **EXACT,
)
case(
    "scatters that combine",
    lambda _, x, at, v: (
        x.index_put([at - 9], v, accumulate=True),
        x.index_put([x > 0], v[0]),
        x.index_fill(0, at[:2], 5),
        x.masked_scatter(x > 0, v),
        x.scatter_reduce(0, at, v, "amin", include_self=False),
        x.scatter_reduce(0, at, v, "mean"),
    ),
    *(normal(9), whole(0, 7, 67), normal(67)),
)
case(
    "products and running values",
    lambda _, x, n: (x.prod(0), x.cumprod(0), x.logcumsumexp(0), *n.cummax(0), *n.cummin(0)),
    normal(37) / 4 + 1,
    np.float32([*whole(-9, 9, 60), NAN, 50, NAN, 0]),
)
keys = tiled(0.0, -0.0, 2, NAN, -INF, 2, -7.5, INF, -NAN, 1e-40)
case(
    "short sorts",
    lambda _, x: (*x.sort(stable=True), x.topk(4).values, x[:3].median()),
    keys,
    **EXACT,
)
case(
    "a long sort",
    lambda _, x: tuple(x.sort(dim=0, descending=True, stable=True)),
    np.stack([np.resize(keys, 601), normal(601)], 1).astype(BF16),
    **EXACT,
)
case(
    "shifts and powers by tensors",
    lambda _, x, n: (x << n, x >> n, x**n),
    tiled(1, -1, 77, -77, 3, dtype=np.int8),
    tiled(0, 1, 6, 7, 8, 70, -1, dtype=np.int8),
)
