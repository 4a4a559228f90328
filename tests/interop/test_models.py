"""Whole models from other libraries, unchanged and with no fallback, agree with eager."""

import pytest
import torch

import snell
from snell.tensor.graph import Graph

pytestmark = pytest.mark.slow

SMALL = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


@pytest.fixture(autouse=True)
def _afresh():
    torch._dynamo.reset()
    torch.manual_seed(0)


def compiled(net, **options):
    return torch.compile(net, backend="snell", options={"fallback": False, **options})


def enlivened(net):
    """Biases of zero and scales of one would hide faults."""
    for x in net.parameters():
        if x.min() == x.max():
            x.data += 0.3 * torch.randn_like(x)
    return net.eval()


def assert_near(got, expected):
    assert got.shape == expected.shape
    assert (got - expected).norm() <= 1e-4 * expected.norm()


@torch.no_grad()
def test_one_compilation_of_bert_serves_every_length(monkeypatch):
    import transformers

    graphs, real = [], Graph.compile
    monkeypatch.setattr(Graph, "compile", lambda x, **named: graphs.append(x) or real(x, **named))
    net = transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased").eval()
    fast = torch.compile(
        net, backend="snell", dynamic=True, options={"fallback": False, "freeze": True}
    )
    for length in [100, *range(2, 513)]:
        tokens = torch.randint(1000, 9000, (1, length))
        got = fast(tokens)[0]
        if length < 35 or length % 16 in (0, 1) or length % 37 == 0 or length == 511:
            assert_near(got, net(tokens)[0])
    assert len(graphs) == 1


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
@torch._dynamo.config.patch(allow_rnn=True)
def test_a_deep_lstm_in_both_directions(freeze):
    net = torch.nn.LSTM(32, 64, 2, batch_first=True, bidirectional=True).eval()
    x = torch.randn(3, 20, 32)
    (got, got_state), (expected, state) = compiled(net, freeze=freeze)(x), net(x)
    for pair in zip((got, *got_state), (expected, *state), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("is_conditioned", [False, True])
@torch.no_grad()
def test_a_diffusion_unet(is_conditioned):
    import diffusers

    kind = "CrossAttn" if is_conditioned else "Attn"
    sizes = {
        "in_channels": 4,
        "out_channels": 4,
        "layers_per_block": 1,
        "block_out_channels": (32, 64),
        "down_block_types": ("DownBlock2D", f"{kind}DownBlock2D"),
        "up_block_types": (f"{kind}UpBlock2D", "UpBlock2D"),
    }
    if is_conditioned:
        net = diffusers.UNet2DConditionModel(**sizes, cross_attention_dim=24)
    else:
        net = diffusers.UNet2DModel(**sizes)
    fast = compiled(enlivened(net), freeze=True)
    for step in (10, 700):
        args = torch.randn(2, 4, 32, 32), torch.tensor(step), torch.randn(2, 7, 24)
        args = args[: 2 + is_conditioned]
        assert_near(fast(*args).sample, net(*args).sample)
    inputs = dict(zip(("sample", "timestep", "encoder_hidden_states"), args, strict=False))
    exported = snell.from_torch(net, args).compile()(**inputs)["sample"]
    assert_near(torch.from_numpy(exported), net(*args).sample)


@pytest.mark.parametrize("kind", ["bert", "llama", "vit"])
def test_a_transformer_has_eagers_gradients(kind):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **SMALL, use_cache=False)
    net = enlivened(transformers.AutoModel.from_config(config))
    x = torch.randn(2, 3, 224, 224) if kind == "vit" else torch.randint(9, 999, (2, 19))
    weights = torch.randn_like(net(x)[0])

    def gradient(f):
        found = torch.autograd.grad(
            (f(x)[0] * weights).sum(), [*net.parameters()], materialize_grads=True
        )
        return torch.cat([x.flatten() for x in found])

    assert_near(gradient(compiled(net)), gradient(net))
