"""NumPy and PyTorch take any byte of a bool but zero as true, as when a 0/255 mask is viewed."""

import numpy as np
import pytest
import torch

import snell

BYTES = np.resize(np.uint8([0, 255, 2, 1, 128, 0, 64]), 67)
MASK, TRUTH = BYTES.view(bool), BYTES != 0


def uses(mask):
    other = mask.roll(1, 0)
    return {
        "count": mask.sum(),
        "float": mask.float() * 3,
        "not": ~mask,
        "and": mask & other,
        "equal": mask == other,
        "running": mask.cumsum(0),
        "gathered": mask[np.array([1, 2, 4, 5])].int(),
        "largest": mask.int().argmax(),
    }


def check(results):
    for name, expected in uses(torch.from_numpy(TRUTH)).items():
        np.testing.assert_array_equal(np.asarray(results[name]), expected.numpy(), name)


@pytest.mark.parametrize("source", ["input", "weight", "state"])
def test_any_byte_but_zero_is_true_in_a_program(device, source):
    graph = snell.Graph()
    if source == "input":
        mask, arguments = graph.input("m", MASK.shape, snell.bool), {"m": MASK}
    else:
        mask, arguments = getattr(graph, source)("m", MASK), {}
    for name, value in uses(mask).items():
        graph.output(name, value)
    program = graph.compile(device=device)
    check(program(**arguments))
    if source == "state":
        program.state["m"] = MASK
        check(program())


def test_any_byte_but_zero_is_true_for_jit():
    jitted = snell.jit(uses)
    check(jitted(MASK))
    check(jitted(torch.from_numpy(BYTES).view(torch.bool)))
    for freeze in (False, True):
        scaled = snell.jit(lambda x: x * MASK, freeze=freeze)(np.ones(67, np.float32))
        np.testing.assert_array_equal(scaled, TRUTH)


def test_bytes_and_bools_cannot_be_viewed_as_each_other():
    for array, dtype in ((BYTES, snell.bool), (MASK, snell.u8)):
        with pytest.raises(snell.DTypeError, match="can't view"):
            snell.jit(snell.Tensor.view)(array, dtype)
