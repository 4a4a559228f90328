import collections
import dataclasses
import gc
import re
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import snell
from snell.interop.torch.custom_op import inline

Best = collections.namedtuple("Best", "value place")
OFFSET = torch.arange(6.0)


def plain(x, weights, *, scale):
    y = (x @ weights["w"] * scale + OFFSET).softmax(-1)
    return {"y": y, "best": Best(y.amax(-1), y.argmax(-1)), "half": [x.bfloat16(), None]}


block, double = snell.jit(plain), snell.jit(lambda x: x * 2)


class Model(torch.nn.Module):
    def __init__(self, f=block, g=double):
        super().__init__()
        self.f, self.g, self.scale = f, g, 0.5
        self.w = torch.nn.Parameter(torch.linspace(-1, 1, 48).reshape(6, 8).T)

    def forward(self, x):
        result = self.f(x.sin(), {"w": self.w}, scale=self.scale)
        return self.g(result["y"]) + 1, result["best"].place, result["half"][0]


def expected(x, scale=0.5):
    model = Model(plain, lambda x: x * 2)
    model.scale = scale
    return model(x)


def compiled(f, **options):
    return torch.compile(f, backend="aot_eager", fullgraph=True, **options)


@pytest.fixture
def x():
    torch.compiler.reset()
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(0))


WAYS = {
    "eager": lambda model, x: model,
    "compile": lambda model, x: compiled(model),
    "snell": lambda model, x: torch.compile(model, backend="snell", fullgraph=True),
    "dynamic": lambda model, x: compiled(model, dynamic=True),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
}


@pytest.mark.parametrize("way", WAYS)
def test_both_passes_agree_with_pytorch(way, x):
    def gradients(model):
        y, _, half = model(given := x.neg().requires_grad_())
        loss = (y * OFFSET).sum() + half.float().sum()
        return torch.autograd.grad(loss, [given, *model.parameters()])

    model = WAYS[way](Model(), x.requires_grad_())
    torch.testing.assert_close(model(-x), expected(-x))
    torch.testing.assert_close(gradients(model), gradients(Model(plain, lambda x: x * 2)))
    with torch.no_grad():
        torch.testing.assert_close(model(x), expected(x))


@pytest.mark.slow
def test_new_shapes_constants_and_functions_are_compiled_again(x):
    run = compiled(model := Model())
    for rows, model.scale in [(4, 0.5), (3, 0.5), (2, 2.0), (2, 3.0)]:
        torch.testing.assert_close(run(x[:rows]), expected(x[:rows], model.scale))
    model.g = snell.jit(lambda x: x * 0)
    assert (run(x[:2])[0] == 1).all()


def test_an_object_that_dynamo_cannot_guard_breaks_the_graph(x):
    @dataclasses.dataclass(frozen=True)
    class Options:
        scale: int = 1

    scaled = snell.jit(lambda x, options: x * options.scale)

    def f(x):
        return scaled(x, Options(5))

    with pytest.raises(torch._dynamo.exc.Unsupported, match="a snell function takes arrays"):
        compiled(f)(x)
    torch.testing.assert_close(torch.compile(f, backend="aot_eager")(x), x * 5)


def test_a_gradient_that_goes_around_the_block_is_computed(x):
    w = torch.ones(8, requires_grad=True)
    compiled(lambda x, w: (double(w.detach() * x) * w).sum())(x, w).backward()
    torch.testing.assert_close(w.grad, 2 * x.sum(0))


def test_gradients_of_gradients_pass_pytorchs_own_check(x):
    f = snell.jit(lambda x, w: ((x @ w).tanh().cumsum(0), x.sin()), device="reference")
    given = x[:2, :3].double().requires_grad_(), x[:3, 3:5].double().requires_grad_()
    assert torch.autograd.gradcheck(f, given)
    assert torch.autograd.gradgradcheck(f, given)


def test_blocks_that_differ_only_by_a_detach_keep_their_own_gradients(x):
    for f, slope in ((lambda x: x * x, 2), (lambda x: x * x.detach(), 1)):
        y = snell.jit(f, device="reference")(x.requires_grad_())
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], x * slope)


def test_an_output_that_is_not_used_spoils_no_gradient():
    x = torch.zeros(3, requires_grad=True)
    snell.jit(lambda x: (x * 2, x.sqrt()), device="reference")(x)[0].sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_a_tangent_is_never_dropped(x):
    with forward_ad.dual_level(), pytest.raises(snell.GraphError, match="no forward-mode"):
        double(forward_ad.make_dual(x, x))


def test_a_trace_of_real_tensors_records_the_block(x):
    torch.testing.assert_close(make_fx(lambda x: double(x))(x)(-x), -2 * x)


def test_an_exported_graph_outlives_the_function_and_can_be_inlined(x):
    class Pick(torch.nn.Module):
        def forward(self, x, i):
            return snell.jit(lambda x, i: (x[i] + np.ones(8, np.float32), i))(x, i)

    i = torch.tensor([3, 0])
    exported = torch.export.export(Pick(), (x, i))
    gc.collect()
    torch.testing.assert_close(exported.module()(x, i), (x[i] + 1, i))
    (node,) = exported.graph.find_nodes(op="call_function", target=torch.ops.snell.block.default)
    larger = snell.jit(lambda x, i: inline([-x, i], node.args[1])[0] * 2)
    torch.testing.assert_close(larger(x, i), (1 - x[i]) * 2)
    with pytest.raises(snell.OutOfRangeError, match=r"test_custom_op\.py:\d+"):
        larger(x, i + 1)
    with pytest.raises(snell.GraphError, match=r"traced for f32\[4, 8\], not Tensor\(f32\[3, 8\]"):
        larger(x[:3], i)


def test_a_block_from_another_process_is_refused(x):
    with pytest.raises(snell.ArgumentError, match="this process hasn't traced"):
        torch.ops.snell.block([x], "0" * 32)


def test_the_examples_on_the_blocks_page_run():
    page, names = (Path(__file__).parents[2] / "docs" / "blocks.md").read_text("utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), names)
    assert (names["y"] == 1 / 8).all()
    torch.testing.assert_close(names["z"].norm(dim=-1), torch.ones(5))


class Captor(torch.nn.Module):
    """Its function takes the parameters from the module, and not as arguments."""

    def __init__(self, use, wrap=lambda f: f):
        super().__init__()
        self.linear, self.scale = torch.nn.Linear(8, 8), 2.0
        self.register_buffer("shift", torch.ones(8))
        torch.nn.init.eye_(self.linear.weight)
        torch.nn.init.ones_(self.linear.bias)
        self.f = wrap(lambda x: use(x, self.linear) * self.scale + self.shift)

    def forward(self, x):
        return self.f(x).sin()


USES = {
    "views": lambda x, linear: x @ linear.weight.T + linear.bias[None] * linear.weight.detach()[0],
    "derived": lambda x, linear: x @ (linear.weight * 2) + linear.bias.exp(),
}
RUNS = {
    "eager": lambda model: model,
    "compile": lambda model: torch.compile(model, backend="aot_eager"),
}


@pytest.mark.parametrize("run", ["eager", pytest.param("compile", marks=pytest.mark.slow)])
@pytest.mark.parametrize("use", USES)
def test_captured_parameters_are_trained_and_changes_are_seen(use, run, x):
    def history(model, run):
        optimiser, seen = torch.optim.SGD(model.parameters(), 0.1), []
        changes = [
            lambda: None,
            lambda: model.shift.mul_(3),
            lambda: setattr(model, "scale", 0.5),
            lambda: setattr(model, "shift", torch.zeros(8)),
        ]
        for change in changes:
            change()
            optimiser.zero_grad()
            run(x).sum().backward()
            seen += [p.grad.clone() for p in model.parameters()]
            optimiser.step()
        return seen

    ours = Captor(USES[use], snell.jit(device="reference"))
    theirs = Captor(USES[use])
    got, expected = history(ours, RUNS[run](ours)), history(theirs, theirs)
    torch.testing.assert_close(got, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["compile", "export"])
@pytest.mark.parametrize("use", USES)
def test_captured_parameters_stay_in_a_whole_graph(use, way, x):
    ours, theirs = Captor(USES[use], snell.jit(device="reference")), Captor(USES[use])
    with torch.no_grad():
        whole = WAYS[way](ours, x)
        whole(x)
        for model in (whole, theirs):
            for parameter in model.parameters():
                parameter.add_(0.25)
        torch.testing.assert_close(whole(x), theirs(x))


def test_a_change_that_the_graph_itself_makes_is_seen(x):
    model = Captor(USES["views"], snell.jit(device="reference"))

    def f(x, scale):
        model.scale = scale
        return model(x)

    got = torch.compile(f, backend="eager")(x, 5.0)
    torch.testing.assert_close(got, f(x, 5.0))


def test_a_trace_without_gradients_does_not_serve_a_call_that_needs_them(x):
    w = torch.nn.Parameter(torch.ones(8))
    f = snell.jit(lambda x: x.maximum(w - 9) * w.square(), device="reference")
    with torch.no_grad():
        f(x)
    f(x).sum().backward()
    torch.testing.assert_close(w.grad, 2 * x.sum(0))


def test_a_call_with_numpy_arrays_runs_outside_the_graph(x):
    w = np.ones(8, np.float32)
    f = snell.jit(lambda x: x * w, device="reference")
    run = torch.compile(lambda x: torch.from_numpy(f(x.numpy())) + 1, backend="eager")
    for scale in (1, 2):
        w[:] = scale
        torch.testing.assert_close(run(x), x * scale + 1)


def test_so_does_one_whose_own_frame_dynamo_has_given_up_on(x, monkeypatch):
    f, compiled = snell.jit(lambda x: x * 3, device="reference"), []

    def backend(graph, _):
        compiled.append(graph)
        return graph

    monkeypatch.setattr(f, "__code__", f.__code__.replace())  # a copy, which alone is skipped
    torch._dynamo.eval_frame.skip_code(f.__code__)
    run = torch.compile(f, backend=backend)
    np.testing.assert_allclose(run(x.numpy()), x * 3)
    assert not compiled


@pytest.mark.slow
def test_a_block_that_only_ran_eagerly_lasts_until_its_backward_pass_and_no_longer(x):
    y = snell.jit(lambda x: x * 1234.5, device="reference")(x.requires_grad_())
    gc.collect()
    reference = weakref.ref(y.grad_fn.compiled)
    assert (torch.autograd.grad(y.sum(), x)[0] == 1234.5).all()
    del y
    gc.collect()
    assert reference() is None


def test_an_inlined_block_keeps_its_checks():
    loss = snell.jit(lambda p, y: p.binary_cross_entropy(y))
    p, labels = torch.full((3,), 0.5), torch.ones(3)
    (node,) = make_fx(lambda p, y: loss(p, y))(p, labels).graph.find_nodes(
        op="call_function", target=torch.ops.snell.block.default
    )
    larger = snell.jit(lambda p, y: inline([p, y], node.args[1]), device="reference")
    with pytest.raises(snell.CheckError):
        larger(p, labels * 255)
