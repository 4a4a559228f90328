"""Runs a function of real or complex tensors as a graph, whose own arrays are all real."""

import numpy as np

import snell


def normal(*shape, dtype=np.float32, seed=0):
    random = np.random.default_rng(seed)
    real, imag = random.standard_normal((2, *shape))
    return np.asarray(real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def as_pairs(x):
    return np.stack([x.real, x.imag], -1) if np.iscomplexobj(x) else x


def graph_of(f, *arrays):
    graph, tensors = snell.Graph(), []
    for n, x in enumerate(arrays):
        dtype = {"f": snell.f32, "d": snell.f64, "i": snell.i32}[x.real.dtype.char]
        given = graph.input(f"x{n}", as_pairs(x).shape, dtype)
        tensors.append(snell.view_as_complex(given) if np.iscomplexobj(x) else given)
    result = f(*tensors)
    graph.output("y", snell.view_as_real(result) if result.is_complex() else result)
    return graph, result.is_complex()


def run(f, *arrays, device="reference"):
    graph, is_complex = graph_of(f, *arrays)
    given = {f"x{n}": as_pairs(x) for n, x in enumerate(arrays)}
    y = np.asarray(graph.compile(device=device)(**given)["y"])
    return y.view(np.promote_types(y.dtype, np.complex64))[..., 0] if is_complex else y


def error(got, expected):
    """Relative, over all elements."""
    assert got.shape == expected.shape
    return np.linalg.norm(np.ravel(got - expected)) / np.linalg.norm(np.ravel(expected))
