"""`torch.compile(backend="snell")` agrees with eager in all that a caller can see.

Most of this is about translation, and runs on the reference device, which compiles nothing.
"""

import copy
import itertools
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import snell
from snell.runtime import program as programs


@pytest.fixture(autouse=True)
def _afresh():
    torch._dynamo.reset()
    torch.manual_seed(0)


def compiled(f, dynamic=None, **options):
    options = {"fallback": False, "device": "reference"} | options
    return torch.compile(f, backend="snell", fullgraph=True, dynamic=dynamic, options=options)


def agree(f, *calls, dynamic=None, **options):
    """Results with their strides, and the arguments afterwards."""
    fast = compiled(f, dynamic, **options)
    for args in calls:
        twins = copy.deepcopy(args)
        with torch.no_grad():
            got, expected = fast(*args), f(*twins)
        assert_close(got, expected, equal_nan=True, check_stride=True, rtol=1e-4, atol=1e-5)
        assert_close(args, twins, equal_nan=True)


@pytest.mark.slow
def test_it_needs_no_import_of_snell():
    code = "import torch; print(torch.compile(torch.neg, backend='snell')(torch.ones(1)).item())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "-1.0\n"


def test_a_small_network_on_each_device(device):
    net = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(128, 5),
    ).eval()
    agree(net, (torch.randn(2, 3, 8, 8),), device=device, freeze=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_strided_arguments_and_results(dynamic):
    big, image = torch.randn(20, 30), torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    views = [(big[n : n + 7, 3:8].T, big[n, :7].expand(5, 7), image) for n in (1, 2)]
    agree(lambda a, b, x: (a * 2, (a + b)[1:, ::2], x.relu(), b.T), *views, dynamic=dynamic)


def test_tensors_pass_without_copies(monkeypatch):
    seen, real = [], programs.Signature.bind
    monkeypatch.setattr(programs.Signature, "bind", lambda *a: seen.append(real(*a)) or seen[-1])
    x = torch.randn(8, 9)
    views = x, x.T, x[1:5, ::2], x[3].expand(4, 9)
    compiled(lambda *xs: [y.sum() for y in xs])(*views)
    assert {y.ctypes.data for y in seen[0][0].values()} == {y.data_ptr() for y in views}


def test_results_alias_what_they_alias_in_eager():
    def f(x):
        y = x.sin()
        return y, y[1:].T, x.sin(), x * 1, x[2]

    x = torch.randn(4, 5)
    memory = [y.untyped_storage().data_ptr() for y in (*compiled(f)(x), x)]
    assert [memory.index(y) for y in memory] == [0, 0, 2, 3, 4, 4]


def test_mutation_through_views_and_of_overlapping_arguments():
    def f(a, b):
        a[::2].add_(10)
        b.mul_(a.flip(0))
        return a.sum()

    x = torch.randn(9)
    agree(f, (x[:6], x[3:]), (x[:6], x[3:]))
    for calls in itertools.permutations([(x[:6], x[3:]), (x[1:7], x[2:8]), (-x[:6], -x[3:])], 2):
        torch._dynamo.reset()
        with pytest.warns(snell.FallbackWarning, match="shares its memory"):
            agree(f, *calls, fallback=True)


def test_promotion_scalars_and_empty_tensors():
    def f(i, h, s, e):
        return i / 2, i * 0.5, h * s, i + h, 2**i, i.sum(), s.cumsum(0), e.sum(1), e @ e.T, s + 1

    i = torch.tensor([-7, 1, 2], dtype=torch.int8)
    agree(f, (i, torch.randn(3).half(), torch.tensor(1.25).double(), torch.randn(3, 0)))


def test_the_default_dtype_is_followed():
    torch.set_default_dtype(torch.float64)
    try:
        x = torch.arange(1, 9)
        assert_close(compiled(lambda x: (x / 3).log())(x), (x / 3).log(), rtol=1e-14, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, n: torch.histc(x, 3, 0, n),
        lambda x, n: torch.baddbmm((x * 0).reciprocal()[None], x[None], x[None], beta=n),
    ],
    ids=["the data's own range", "no first operand"],
)
def test_a_dynamic_number_that_is_zero_means_what_a_zero_does(f):
    x, options = torch.randn(5, 5), {"fallback": False, "device": "reference"}
    fast = torch.compile(f, backend="snell", dynamic=True, options=options)
    for n in (3, 0):
        assert_close(fast(x, n), f(x, n))


def test_one_compilation_serves_every_length(compilations):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()

    def f(x):
        positions = torch.arange(x.shape[1])[:, None] / x.shape[1]
        return functional.scaled_dot_product_attention(
            *[layer.linear1(x + positions)[:, None]] * 3, is_causal=True
        )

    calls = [(torch.randn(1, n, 16),) for n in (9, 2, 17, 512)]
    torch._dynamo.mark_dynamic(calls[0][0], 1)
    agree(f, *calls, device="cpu")
    assert len(compilations) == 1


def test_sizes_far_beyond_the_first_and_sizes_that_must_be_fixed(compilations):
    agree(
        lambda x: x.view(-1, 2).sum(0),
        *[(torch.randn(n),) for n in (6, 900, 50_000, 8)],
        dynamic=True,
    )
    assert len(compilations) == 1
    shapes = (2, 7), (5, 7), (3, 11)
    agree(
        lambda x: functional.adaptive_avg_pool1d(x, 4),
        *[(torch.randn(x),) for x in shapes],
        dynamic=True,
    )
    assert len(compilations) == 3


def test_python_numbers_that_change():
    x = torch.randn(19)
    calls = (x, 0.5, 2), (x, 1.75, 5), (x, -2.0, -11), (x, 0.25, 0)
    agree(lambda x, scale, start: (x[start:] * scale).clamp(max=scale) + start, *calls)


def test_windows_that_are_only_read_stay_compiled_in_inference_mode():
    fast = compiled(lambda total, earlier, later: total.add_(later - earlier))
    with torch.inference_mode():
        signal, total = torch.randn(9), torch.zeros(6)
        for n in range(3):
            fast(total, signal[n : n + 6], signal[n + 1 : n + 7])
        assert_close(total, signal[3:] - signal[:6])
        with pytest.raises(snell.UnsupportedError, match="shares its memory"):
            fast(signal[:6], signal[1:7], signal[2:8])


@pytest.mark.parametrize(
    "name",
    [
        "SGD",
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ("AdamW", "RMSprop", "Adagrad", "Adamax", "NAdam", "Adadelta")
        ),
    ],
)
def test_a_foreach_optimiser_step_is_compiled(name):
    layers, x = [first := nn.Linear(4, 3), copy.deepcopy(first)], torch.randn(5, 4)
    for layer, is_compiled in zip(layers, (False, True), strict=True):
        make = getattr(torch.optim, name)
        optimiser = make(layer.parameters(), 0.1, weight_decay=0.01, foreach=True)

        def step(layer=layer, optimiser=optimiser):
            nn.utils.clip_grad_norm_(layer.parameters(), 1.0, foreach=True)
            optimiser.step()

        options = {"fallback": False, "device": "reference"}
        step = torch.compile(step, backend="snell", options=options, disable=not is_compiled)
        for _ in range(2):
            layer(x).square().sum().backward()
            step()
    assert_close(layers[1].state_dict(), layers[0].state_dict())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.norm = nn.Conv2d(2, 4, 3, 2, 1, bias=False), nn.BatchNorm2d(4)
        self.up, self.head = nn.ConvTranspose2d(4, 2, 3, 2, 1), nn.Linear(16, 3)

    def forward(self, x):
        x = functional.max_pool2d(self.up(self.norm(self.down(x)).relu()), 2)
        x = functional.interpolate(functional.avg_pool2d(x, 2, 1), 4, mode="bilinear")
        x = functional.scaled_dot_product_attention(x, x * 2, x, is_causal=True)
        return self.head(functional.layer_norm(x.flatten(2), (16,))).mean(1)


@pytest.mark.parametrize("device", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_a_training_loop_follows_eager(device):
    x, labels, first = torch.randn(6, 2, 9, 9), torch.arange(6) % 3, Net()
    nets, losses = [first, copy.deepcopy(first)], [[], []]
    for net, run, seen in zip(nets, (compiled(first, device=device), nets[1]), losses, strict=True):
        optimiser = torch.optim.SGD(net.parameters(), 0.1)
        for _ in range(5):
            optimiser.zero_grad()
            seen.append(functional.cross_entropy(run(x), labels))
            seen[-1].backward()
            optimiser.step()
    assert losses[0][-1] < losses[0][0]
    assert_close(losses[0], losses[1], rtol=1e-4, atol=1e-5)
    assert_close(nets[0].state_dict(), nets[1].state_dict(), rtol=1e-4, atol=1e-5)


def test_random_numbers_follow_the_seed_and_dropout_has_its_own_gradient():
    f = compiled(lambda x: (functional.dropout(x, 0.3), torch.rand_like(x), torch.rand_like(x)))
    x, results = torch.ones(4000, requires_grad=True), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(f(x))
    (kept, a, b), again, other = results
    assert kept.equal(again[0]) and not kept.equal(other[0]) and not a.equal(b)
    assert abs(kept.mean() - 1) < 0.05 and torch.autograd.grad(kept.sum(), x)[0].equal(kept)


def test_an_unsupported_operator_falls_back_with_one_warning():
    def f(x):
        y = torch.linalg.eigh(x @ x.T + torch.eye(4))[1].T.abs()
        z = torch.linalg.eigh(y * 2)[1].abs() + x.mode()[0].sum()
        return z[z.sum(1).nonzero()[:, 0]].exp().sum(0), y.max().item()

    with warnings.catch_warnings(record=True, action="always") as caught:
        agree(f, (torch.randn(4, 4),), (torch.randn(4, 4),), fallback=True)
    named = [str(x.message).split()[3] for x in caught if x.category is snell.FallbackWarning]
    assert {"aten._linalg_eigh:", "aten.mode:", "aten.nonzero:"} <= set(named)
    assert len(set(named)) == len(named)
    with pytest.raises(Exception, match=r"(?s)can't compile aten._linalg_eigh.*test_backend.py"):
        compiled(f)(torch.randn(4, 4))


def test_a_parameter_that_changes_is_seen_and_a_frozen_one_is_a_weight(compilations):
    layers, x = [nn.Linear(6, 3) for _ in range(2)], torch.randn(2, 6)
    for freeze in (False, True):
        compilations.clear()
        fast = [compiled(layer, freeze=freeze) for layer in layers]
        with torch.no_grad():
            for _ in range(4):
                assert_close([f(x) for f in fast], [layer(x) for layer in layers])
                layers[0].weight.mul_(-2)
        assert ("WEIGHT" in str(compilations[0])) == freeze
        assert len(compilations) == (4 if freeze else 1)


def test_faults_raise_as_in_eager_and_name_the_line():
    table = nn.Embedding(5, 3)
    f = compiled(lambda i, n: table(i) * (7 // n), device="cpu")
    for bad in (5, -1):
        with pytest.raises(IndexError, match=rf"(?s)index {bad} is out of .* 5.*test_backend"):
            f(torch.tensor([0, bad]), torch.tensor(1))
    with pytest.raises(ZeroDivisionError, match=r"test_backend\.py"):
        f(torch.tensor([0, 1]), torch.tensor(0))


def test_calls_from_several_threads():
    f, inputs = compiled(lambda x: (x @ x).softmax(1), device="cpu"), torch.randn(16, 9, 9)
    f(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        assert_close(torch.stack(list(pool.map(f, inputs))), (inputs @ inputs).softmax(2))


def test_a_block_is_part_of_the_program(compilations):
    block = snell.jit(lambda x: x.cumsum(0))
    x = torch.randn(7)
    assert_close(compiled(lambda x: block(x.sin()) * 2)(x), x.sin().cumsum(0) * 2)
    assert "SCAN" in str(compilations[-1]) and "SIN" in str(compilations[-1])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"frozen": True}, "no option 'frozen'"),
        ({"freeze": "no"}, "'freeze' is True or False"),
        ({"device": "tpu"}, "no device 'tpu'"),
        ({"budget": -1}, "budget"),
    ],
)
def test_a_bad_option_is_named(options, cause):
    with pytest.raises(Exception, match=cause):
        compiled(torch.sin, **options)(torch.ones(2))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_0d_factor_is_not_rounded_to_a_narrow_float(dtype):
    def f(x, scale, count):
        return x * scale, x / scale, x / count

    args = torch.rand(50).to(dtype) / 4, torch.tensor(100300.0), torch.tensor(70001)
    assert_close(compiled(f)(*args), f(*args), rtol=0, atol=0)


def test_numbers_wrap_in_comparisons_and_negative_places_are_filled():
    x = torch.tensor([[0, 44, 255]], dtype=torch.uint8)
    agree(lambda x, i: (x > -1, x == 300, x.index_fill(1, i, 7)), (x, torch.tensor([-1])))


def test_a_fraction_of_a_size_needs_no_new_compilation(compilations):
    calls = [(torch.randn(n, 3),) for n in (4, 5, 9)]
    agree(lambda x: x / len(x) ** 0.5 + 1 / len(x), *calls, dynamic=True)
    assert len(compilations) == 1


@pytest.mark.parametrize(
    ("f", "good", "bad"),
    [
        (lambda i: functional.cross_entropy(torch.ones(2, 1), i), [0, 0], [0, 1]),
        (lambda i: functional.embedding_bag(torch.arange(3), torch.eye(3), i), [0, 3], [0, 4]),
        (lambda i: functional.embedding_bag(torch.arange(3), torch.eye(3), i), [0, 1], [1, 2]),
        (lambda i: torch.arange(2).repeat_interleave(i, output_size=3), [1, 2], [2, 2]),
    ],
)
def test_places_and_counts_that_eager_refuses(f, good, bad):
    agree(f, (torch.tensor(good),), device="cpu")
    with torch.no_grad(), pytest.raises(IndexError):
        compiled(f, device="cpu")(torch.tensor(bad))


@pytest.mark.slow
def test_foreach_operators_take_lists_numbers_and_tensors():
    def f(a):
        return [
            torch._foreach_maximum(a, 1.5),
            torch._foreach_minimum(a, a),
            torch._foreach_pow(2.0, a),
            torch._foreach_lerp(a, torch._foreach_neg(a), [0.1, 0.2]),
            torch._foreach_addcdiv(a, a, a, [1.0, 2.0]),
            torch._foreach_add(a, a[0][0], alpha=2),
            torch._foreach_norm(a, 1),
        ]

    agree(f, ([torch.rand(3) + 1, torch.rand(2, 2) + 1],))


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_labels_of_a_margin_loss_end_at_the_first_minus_one(reduction):
    def loss(x):
        labels = torch.tensor([[1, -1, 2, 0], [3, 0, -1, -1], [-1, 0, 0, 0]])
        return functional.multilabel_margin_loss(x, labels, reduction=reduction)

    x = torch.randn(3, 4, requires_grad=True)
    got, expected = compiled(loss)(x), loss(x)
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (got, expected)))


def test_a_uniform_number_never_reaches_its_end():
    x = compiled(lambda x: x.uniform_(1, 2))(torch.zeros(9999, dtype=torch.bfloat16))
    assert (x.min(), x.max()) == (1, 2 - 2**-7)


@pytest.mark.slow
@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
def test_the_fast_paths_of_the_transformer_layers(norm_first, activation):
    layer = nn.TransformerEncoderLayer(8, 2, 12, 0, activation, 1e-3, True, norm_first).eval()
    for x in layer.parameters():
        x.data += torch.randn_like(x) / 4
    stack = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval()
    padding, future = torch.arange(5) >= torch.tensor([[5], [3]]), torch.ones(5, 5).triu(1).bool()

    def f(x):
        masks = (None, None), (future, None), (None, padding), (future, padding)
        heads = (layer.self_attn(x, x, x, padding, average_attn_weights=y) for y in (True, False))
        return [*(stack(x, *y, False) for y in masks), *heads]

    agree(f, (torch.randn(2, 5, 8),))
