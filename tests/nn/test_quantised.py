import gguf
import ml_dtypes
import numpy as np
import pytest
from support.compiling import normal

import snell
from snell import nn


def awkward_weights():
    """Coarse values, so that magnitudes tie and products land on halves; and a block of zeros."""
    weights = np.concatenate(
        [normal(40, 96), normal(40, 96, dtype=ml_dtypes.bfloat16), normal(7, 96).round()],
        dtype=np.float32,
    )
    weights[3, 32:64] = 0
    weights[4, :32] = [127, *np.arange(31) - 15.5]
    return weights


def through_gguf(array, name):
    kind = gguf.GGMLQuantizationType[name.upper()]
    return gguf.dequantize(gguf.quantize(array, kind), kind)


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_weights_are_quantised_exactly_as_gguf_does(name, device):
    graph, weights = snell.Graph(), awkward_weights()
    table = nn.Embedding(nn.quantise(graph.weight("w", weights), name))
    graph.output("rows", table(graph.input("ids", (len(weights),), snell.i64)))
    rows = graph.compile(device=device)(ids=np.arange(len(weights)))["rows"]
    np.testing.assert_array_equal(rows, through_gguf(weights, name))


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_a_quantised_layer_multiplies_the_dequantised_values(name, device):
    graph, weights = snell.Graph(), awkward_weights()
    x = graph.input("x", (graph.dim("rows", max=40), 96))
    graph.output("y", nn.Linear(nn.quantise(graph.weight("w", weights), name))(x))
    program = graph.compile(device=device)
    for rows in (1, 7, 37):
        # Whole numbers that reach 127 in each block are their own q8_0 codes.
        inputs = (
            np.random.default_rng(rows)
            .choice([-127, 127, 127, 5, 0], (rows, 96))
            .astype(np.float32)
        )
        inputs[:, ::32] = 127
        expected = inputs.astype(np.float64) @ through_gguf(weights, name).T
        np.testing.assert_allclose(program(x=inputs)["y"], expected, rtol=1e-6, atol=2e-3)
