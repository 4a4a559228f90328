"""What the compiler makes of blocks whose products are in int8."""

import pytest
import torch
from support.compiling import builder, calls
from torch import nn
from torch.nn import functional

import snell


class Encoder(nn.Module):
    def __init__(self, width=768):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x):
        heads = (f(x).unflatten(-1, (-1, 64)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        x = self.first(x + self.out(mixed))
        return self.second(x + self.down(functional.gelu(self.up(x))))


class Bottleneck(nn.Module):
    """Its shortcut reads the same codes as its first layer, from another region."""

    def __init__(self):
        super().__init__()
        self.narrow, self.wide = nn.Conv2d(256, 128, 1), nn.Conv2d(128, 512, 1)
        self.middle, self.shortcut = nn.Conv2d(128, 128, 3, 2, 1), nn.Conv2d(256, 512, 1, 2)

    def forward(self, x):
        return self.wide(self.middle(self.narrow(x).relu()).relu()) + self.shortcut(x)


def kernels_of(block, shape):
    return calls(snell.from_torch(block().requires_grad_(False), torch.randn(shape), quant="int8"))


def test_an_encoder_stores_neither_its_scores_nor_the_sums_of_its_blocks():
    stored = [x for kernel in kernels_of(Encoder, (1, 128, 768)) for x in kernel.writes]
    assert not [x for x in stored if x.dtype == snell.i32 or x.shape[-2:] == (128, 128)]


@pytest.mark.slow
def test_every_sum_over_a_weights_bytes_takes_dot_products():
    own, found = builder(), []
    for kernel in kernels_of(Bottleneck, (1, 256, 28, 28)):
        for stage in (x for x in own.schedule(kernel).stages if x.reduced and not x.over):
            sums_integers = stage.values[0].dtype == snell.i32
            if sums_integers and len(stage.values[0].body.free) > len(stage.reduced):
                found += [stage.vector] * (len({x.buffer for x in stage.loads}) > 1)
    assert len(found) >= 12 and all(vector and vector.depth for vector in found)
