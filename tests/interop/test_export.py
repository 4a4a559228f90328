"""`snell.from_torch` gives a graph that computes what the module does."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import snell


class Function(nn.Module):
    def __init__(self, f, **held):
        super().__init__()
        self.f = f
        for name, x in held.items():
            self.register_buffer(name, x) if isinstance(x, torch.Tensor) else setattr(self, name, x)

    def forward(self, x):
        return self.f(self, x)


def run(graph, **inputs):
    return graph.compile(device="reference")(**inputs)


@pytest.mark.slow
def test_a_module_with_dynamic_shapes_can_be_saved_and_run(tmp_path):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    shapes = {"src": {1: Dim("length", min=3, max=16)}}
    graph = snell.from_torch(layer, {"src": torch.randn(2, 5, 16)}, dynamic_shapes=shapes)
    graph.compile().save(tmp_path / "layer.snell")
    program = snell.load(tmp_path / "layer.snell")
    for x in (torch.randn(2, n, 16) for n in (3, 16)):
        np.testing.assert_allclose(program(src=x)["output"], layer(x).detach(), atol=1e-5)
    for x, cause in (
        (torch.randn(2, 17, 16), r"src\.1 is 17, past its maximum of 16"),
        (torch.randn(3, 5, 16), "input 'src' has shape"),
        (torch.randn(2, 5, 16).double(), "input 'src' must be f32"),
        (torch.empty(2, 5, 16, device="meta"), "input 'src' can't be read"),
    ):
        with pytest.raises(snell.SnellError, match=cause):
            program(src=x)


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


@pytest.mark.parametrize(
    ("f", "names"),
    [
        (lambda _, x: x + 1, ["output"]),
        (lambda _, x: (x, None, [x + 1]), ["output.0", "output.2.0"]),
        (lambda _, x: {"a": x + 1, "b": (x * 2,)}, ["a", "b.0"]),
        (lambda _, x: Pair(x - 1, x + 1), ["low", "high"]),
        (lambda _, x: x.add_(1).sum(), ["x", "output"]),
    ],
)
def test_results_are_named_for_their_places(f, names):
    assert list(run(snell.from_torch(Function(f), torch.ones(3)), x=torch.ones(3))) == names


def test_buffers_that_are_written_are_state_and_entry_points_share_them():
    total = torch.full((3,), 5.0)
    add = snell.from_torch(Function(lambda m, x: m.total.add_(x).sum(), total=total), torch.ones(3))
    reader = Function(lambda m, x: m.total * x, total=total)
    read = snell.from_torch(reader, torch.ones(3), state=["total"])
    program = snell.compile({"add": add, "read": read}, device="reference")
    assert [program["add"](x=[1, 2, 3])["output"] for _ in range(2)] == [21, 27]
    assert list(program["read"](x=[1, 1, 2])["output"]) == [7, 9, 22]
    assert total.tolist() == [5] * 3
    with pytest.raises(snell.ArgumentError, match="'sum', and the model has no such buffer"):
        snell.from_torch(reader, torch.ones(3), state=["sum"])


def test_tied_weights_are_kept_once():
    table, head = nn.Embedding(9, 4), nn.Linear(4, 9, bias=False)
    head.weight = table.weight
    tokens, net = torch.tensor([1, 8]), nn.Sequential(table, head)
    graph = snell.from_torch(net, (tokens,))
    assert str(graph).count("WEIGHT") == 1
    np.testing.assert_allclose(run(graph, input=tokens)["output"], net(tokens).detach(), rtol=1e-5)


def test_an_example_with_strides_and_a_recurrent_layer():
    net, x = nn.LSTM(3, 4).eval(), torch.randn(3, 2, 5).permute(2, 1, 0)
    got = run(snell.from_torch(net, x), input=x)
    np.testing.assert_allclose(got["output.0"], net(x)[0].detach(), atol=1e-6)


def test_random_numbers_take_a_seed():
    graph, x = snell.from_torch(nn.Dropout(), torch.ones(99)), torch.ones(99)
    a, b, c = (run(graph, input=x, seed=seed)["output"] for seed in (1, 1, 2))
    assert (a == b).all() and (a != c).any()


@pytest.mark.parametrize(
    ("model", "error", "cause"),
    [
        (torch.sin, snell.ArgumentError, "must be a torch.nn.Module"),
        (Function(lambda _, x: x.mode()), snell.UnsupportedError, "can't compile aten.mode"),
        (Function(lambda _, x: x[x > 0]), snell.UnsupportedError, "can't compile aten.index"),
        (Function(lambda _, x: x if x.sum() > 0 else -x), snell.ModelError, "can't trace"),
    ],
)
def test_what_cannot_be_exported_is_named(model, error, cause):
    with pytest.raises(error, match=cause):
        snell.from_torch(model, torch.ones(3, 3))


def test_a_buffer_that_one_entry_point_writes_is_no_weight_of_another():
    total = torch.ones(3)
    add = snell.from_torch(Function(lambda m, x: m.total.add_(x).sum(), total=total), torch.ones(3))
    read = snell.from_torch(Function(lambda m, x: m.total * x, total=total), torch.ones(3))
    with pytest.raises(snell.GraphError, match="'total'"):
        snell.compile({"add": add, "read": read}, device="reference")


def test_the_examples_on_the_pytorch_page_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, names = (Path(__file__).parents[2] / "docs" / "pytorch.md").read_text("utf-8"), {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.S)), names)
    expected = names["model"](torch.ones(300, 64)).detach()
    np.testing.assert_allclose(names["y"], expected[:5], atol=1e-5)
    np.testing.assert_allclose(names["z"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("condition", "good", "bad"),
    [
        (lambda n, m: n % 4 == 0, (12, 3), (9, 3)),
        (lambda n, m: n == 3, (2, 3), (3, 3)),
        (lambda n, m: n > m, (4, 3), (4, 4)),
        (lambda n, m: (n < m) | (m == 7), (3, 3), (9, 7)),
    ],
)
def test_sizes_that_would_take_another_branch_are_refused(condition, good, bad, tmp_path):
    net = Function(lambda _, x: x + 1 if condition(*x.shape) else x - 1)
    graph = snell.from_torch(net, torch.ones(8, 5), dynamic_shapes=[[Dim.AUTO, Dim.AUTO]])
    graph.compile(device="reference").save(tmp_path / "net.snell")
    program = snell.load(tmp_path / "net.snell", device="reference")
    np.testing.assert_array_equal(program(x=torch.ones(good))["output"], net(torch.ones(good)))
    with pytest.raises(snell.ShapeError, match=r"traced for sizes with .*x\.[01]"):
        program(x=torch.ones(bad))


@pytest.mark.parametrize(
    ("f", "good", "bad"),
    [
        (lambda _, x: x * 2 if x.shape[0] == 1 else x + 1, (2, 1), (1, 2)),
        (lambda _, x: x.squeeze().softmax(0), (2, 2), (1, 2)),
        (lambda _, x: -x if x.numel() == 1 else x + 1, (1, 2), (1, 1)),
    ],
)
def test_a_size_of_1_is_refused_only_where_it_would_take_another_branch(f, good, bad):
    net = Function(f)
    graph = snell.from_torch(net, torch.ones(3, 4), dynamic_shapes=[[Dim("n"), Dim("m")]])
    x = torch.randn(good)
    np.testing.assert_allclose(run(graph, x=x)["output"], net(x), rtol=1e-6)
    with pytest.raises(snell.ShapeError, match=r"something else at size 1 of x\.0"):
        run(graph, x=torch.ones(bad))


@pytest.mark.slow
def test_trying_a_size_of_1_changes_no_buffer_and_draws_no_number():
    net = Function(lambda m, x: m.total.add_(1) * torch.rand_like(x), total=torch.zeros(()))
    state = torch.get_rng_state()
    graph = snell.from_torch(net, torch.ones(3), dynamic_shapes=[[Dim("n")]])
    assert net.total == 0 and state.equal(torch.get_rng_state())
    assert run(graph, x=[1], seed=0)["output"].shape == (1,)


def test_a_dim_keeps_its_minimum_and_may_be_a_fraction():
    net, x = Function(lambda _, x: x / x.shape[0] ** 0.5), torch.ones(7)
    graph = snell.from_torch(net, torch.ones(3), dynamic_shapes=[[Dim("n", min=2)]])
    np.testing.assert_allclose(run(graph, x=x)["output"], net(x), rtol=1e-6)
    with pytest.raises(snell.ShapeError, match="minimum of 2"):
        run(graph, x=x[:1])


def test_arguments_keep_their_names_and_stay_apart_although_their_example_is_one():
    class Net(nn.Module):
        def forward(self, X, x, pair, *more):  # noqa: N803
            return X - x + 10 * pair["a"] + 100 * more[1]

    z = torch.ones(1)
    graph = snell.from_torch(Net(), (z, z, {"a": z}, 5, z))
    assert run(graph, X=[3], x=[2], **{"pair.a": [2], "more.1": [3]})["output"] == 321


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_upsampling(mode):
    x = torch.randn(1, 2, 5, 6)
    for net in (nn.Upsample(scale_factor=1.5, mode=mode), nn.Upsample((7, 4), mode=mode)):
        np.testing.assert_allclose(
            run(snell.from_torch(net, x), input=x)["output"], net(x), 0, 1e-5
        )


def test_neighbouring_seeds_share_no_numbers():
    x = torch.ones(9)
    graph = snell.from_torch(Function(lambda _, x: [torch.rand_like(x) for _ in "abc"]), x)
    assert len({y.tobytes() for n in range(4) for y in run(graph, x=x, seed=n).values()}) == 12
