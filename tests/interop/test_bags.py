"""Embedding bags, whose loops end with each bag."""

import pytest
import torch
from support.devices import CUDA, on_webgpu
from torch.nn import functional


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "dynamic", "device"),
    [
        *((mode, True, "reference") for mode in ("sum", "mean", "max")),
        ("sum", True, "cpu"),
        ("max", False, "cpu"),
        pytest.param("mean", False, CUDA, marks=pytest.mark.cuda),
        on_webgpu("mean", False, "webgpu"),
    ],
)
@torch.no_grad()
def test_bags_of_any_lengths(mode, dynamic, device):
    def bags(index, weight, offsets, factors):
        factors = factors if mode == "sum" else None
        named = {"mode": mode, "padding_idx": 2, "include_last_offset": True}
        return (
            functional.embedding_bag(index, weight, offsets[:-1], mode=mode),
            functional.embedding_bag(index, weight, offsets, per_sample_weights=factors, **named),
            functional.embedding_bag(index.view(-1, 4), weight, mode=mode, padding_idx=1),
        )

    torch.manual_seed(0)
    torch._dynamo.reset()
    weight, offsets = torch.randn(9, 11), torch.tensor([0, 0, 1, 30, 30, 37, 40, 40])
    weight[0] = torch.inf  # which no bag holds
    inputs = torch.randint(1, 9, (40,)), weight, offsets, torch.randn(40)
    options = {"device": device, "budget": 0}
    compiled = torch.compile(bags, backend="snell", dynamic=dynamic, options=options)
    torch.testing.assert_close(compiled(*inputs), bags(*inputs))
