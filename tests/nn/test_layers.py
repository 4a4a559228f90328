"""Each layer takes PyTorch's state dict, and gives its values and gradients."""

import numpy as np
import pytest
import torch
from support.compiling import normal

import snell
from snell import nn
from snell.autograd import grad
from snell.tensor.traces import flatten

FIRST = {"batch_first": True}
SEQUENCE, HIDDEN = (2, 5, 8), np.arange(5) >= np.array([[3], [5]])
LAYERS = [  # a name, its arguments, more for PyTorch alone, its inputs' shapes, and more inputs
    ("Linear", (6, 4), {}, [(2, 3, 6)], {}),
    ("Linear", (6, 4, False), {}, [(6,)], {}),
    ("Conv1d", (4, 6, 3, 2, 1, 1, 2), {}, [(2, 4, 9)], {}),
    ("Conv2d", (3, 4, (3, 2), 1, 1, 2), {}, [(2, 3, 7, 6)], {}),
    ("Conv3d", (2, 3, 2), {}, [(1, 2, 4, 3, 3)], {}),
    ("Embedding", (7, 4), {}, [], {"input": np.array([[1, 1, 6], [0, 3, 1]])}),
    ("LayerNorm", (6,), {}, [(3, 6)], {}),
    ("RMSNorm", (6,), {}, [(3, 6)], {}),
    ("GroupNorm", (2, 6), {}, [(3, 6, 4)], {}),
    ("BatchNorm1d", (3,), {}, [(6, 3)], {}),
    ("BatchNorm2d", (3, 1e-3, 0.3), {}, [(4, 3, 2, 5)], {}),
    ("LSTMCell", (5, 3), {}, [(2, 5)], {}),
    ("LSTMCell", (5, 3, False), {}, [(2, 5)], {"hx": (normal(2, 3), normal(2, 3, seed=1))}),
    ("GRUCell", (5, 3), {}, [(2, 5), (2, 3)], {}),
    ("MultiheadAttention", (8, 2), FIRST, [(2, 3, 8), SEQUENCE, SEQUENCE], {}),
    ("MultiheadAttention", (8, 2), FIRST, [SEQUENCE] * 3, {"key_padding_mask": HIDDEN}),
    ("MultiheadAttention", (8, 2), FIRST, [SEQUENCE] * 3, {"attn_mask": normal(4, 5, 5)}),
    ("TransformerEncoderLayer", (8, 2, 16, 0.0, "gelu"), FIRST, [SEQUENCE], {}),
]
PLAIN = [
    ("MaxPool1d", {"kernel_size": 3, "stride": 2, "padding": 1}, [normal(2, 3, 8)]),
    ("MaxPool2d", {"kernel_size": 2, "ceil_mode": True}, [normal(2, 3, 5, 4)]),
    ("AvgPool1d", {"kernel_size": 2}, [normal(2, 3, 8)]),
    ("AvgPool2d", {"kernel_size": 3, "stride": 1, "padding": 1}, [normal(2, 3, 5, 4)]),
    ("AdaptiveAvgPool2d", {"output_size": (2, 3)}, [normal(2, 3, 5, 4)]),
    ("MSELoss", {"reduction": "sum"}, [normal(3, 4), normal(3, 4, seed=1)]),
    ("L1Loss", {}, [normal(3, 4), normal(3, 4, seed=1)]),
    ("BCEWithLogitsLoss", {}, [normal(3, 4), np.eye(3, 4, dtype="f")]),
    ("CrossEntropyLoss", {"label_smoothing": 0.1}, [normal(3, 4), np.array([3, -100, 0])]),
]


def tensors(tree):
    return torch.utils._pytree.tree_map(torch.tensor, tree)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("name", "arguments", "theirs", "shapes", "more"), LAYERS)
def test_a_layer_agrees_with_pytorch(name, arguments, theirs, shapes, more, training):
    torch.manual_seed(0)
    twin = torch.nn.ModuleDict({"it": getattr(torch.nn, name)(*arguments, **theirs)})
    for x in twin.train(training).parameters():
        x.data += torch.randn_like(x) / 4
    p = nn.Parameters(graph := snell.Graph(), values=twin.state_dict(), training=training)
    given = [normal(*shape, seed=n) for n, shape in enumerate(shapes)]
    inputs = [graph.weight(f"x{n}", x) for n, x in enumerate(given)]
    named = torch.utils._pytree.tree_map(lambda x: graph.weight(str(id(x)), x), more)
    inputs += [named.pop("input")] if "input" in named else []
    y = flatten(getattr(nn, name).new(p, "it", *arguments)(*inputs, **named))[1][0]
    for key, value in ({"y": y} | grad(y.sin().sum(), p)).items():
        graph.output(key, value)
    program = graph.compile(device="reference")
    got, expected = program(), flatten(twin["it"](*tensors(given), **tensors(more)))[1][0]
    expected.sin().sum().backward()
    wanted = {"y": expected.detach()} | {key: x.grad for key, x in twin.named_parameters()}
    torch.testing.assert_close(tensors(got), wanted, atol=2e-5, rtol=1e-4)
    after = {key: twin.state_dict()[key] for key in program.state}
    torch.testing.assert_close(tensors(dict(program.state)), after)


@pytest.mark.parametrize(("name", "options", "given"), PLAIN)
def test_one_with_no_parameters_does_too(name, options, given):
    ours, theirs = (getattr(x, name)(**options) for x in (nn, torch.nn))
    got = snell.jit(lambda *xs: ours(*xs), device="reference")(*given)
    np.testing.assert_allclose(got, theirs(*tensors(given)), rtol=1e-5, atol=1e-6)


def dropping(device, **options):
    p = nn.Parameters(graph := snell.Graph(), **options)
    for name in "ab":
        graph.output(name, nn.Dropout(p, 0.25)(snell.ones(4000)))
    return graph.compile(device=device)


def test_dropout_draws_anew_for_each_use_call_and_seed(device):
    program = dropping(device)
    masks = [*program().values(), *program().values(), dropping("reference", seed=1)()["a"]]
    np.testing.assert_allclose(np.unique(masks), [0, 4 / 3])
    np.testing.assert_allclose(np.mean(masks, 1), 1, atol=0.04)
    np.testing.assert_allclose(np.corrcoef(masks), np.eye(5), atol=0.06)
    np.testing.assert_array_equal(masks[0], dropping("reference")()["a"])
    assert (dropping("reference", training=False)()["a"] == 1).all()


def test_first_values_have_pytorchs_spread():
    p = nn.Parameters(graph := snell.Graph())
    nn.TransformerEncoderLayer.new(p, "a", 256, 4, 512)
    nn.Conv2d.new(p, "b", 64, 256, 3)
    graph.output("y", snell.ones(1))
    twin = {"a": torch.nn.TransformerEncoderLayer(256, 4, 512), "b": torch.nn.Conv2d(64, 256, 3)}
    state = graph.compile(device="reference").state
    for name, x in torch.nn.ModuleDict(twin).state_dict().items():
        assert state[name].std() == pytest.approx(x.std().item(), rel=0.15), name


def test_values_that_do_not_fit_are_named():
    p = nn.Parameters(snell.Graph(), values={"a.weight": normal(2, 2)})
    with pytest.raises(snell.ShapeError, match=r"'a.weight' has shape \(3, 2\)"):
        nn.Linear.new(p, "a", 2, 3)
    with pytest.raises(snell.ArgumentError, match=r"none for 'b\.weight'"):
        nn.Linear.new(p, "b", 2, 3)
