import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.compiled_torch import compiled
from support.devices import CUDA
from torch import nn

import snell
from snell.backends.cpu.targets import usable_targets
from snell.ir.graph import Op
from snell.quantisation import conditioning
from snell.quantisation.forms import FEWEST_ROWS, LONGEST_BLOCK, block_length

ERRORS = {"int8": 0.015, "bf16": 0.004}  # of one product with normal values, with some to spare


class Einsum(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 100, 20))

    def forward(self, x):
        return torch.einsum("hkn,bhk->bhn", self.weight, x)


LAYERS = {
    "linear": (lambda: nn.Linear(384, 48), (2, 7, 384)),
    "one row": (lambda: nn.Linear(96, 48), (96,)),
    "no whole blocks": (lambda: nn.Linear(131, 20), (5, 131)),
    "einsum": (Einsum, (5, 3, 100)),
    "padded": (lambda: nn.Conv2d(128, 32, 3, padding=1), (1, 128, 9, 9)),
    "strided": (lambda: nn.Conv2d(160, 72, 1, stride=2), (2, 160, 6, 6)),
    "groups": (lambda: nn.Conv1d(200, 40, 3, dilation=2, groups=2), (2, 200, 12)),
    "transposed": (lambda: nn.ConvTranspose2d(96, 24, 4, stride=2, padding=1), (1, 96, 5, 5)),
}


def made(name):
    torch.manual_seed(0)
    layer, shape = LAYERS[name]
    return layer().requires_grad_(False), torch.randn(shape)


def run(graph, x, device="reference"):
    program = graph.compile(device=device)
    (name,) = program._signatures["main"].inputs
    return torch.from_numpy(program(**{name: x.numpy()})["output"])


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def takes_dots(report):
    dots = [x.name for x in usable_targets()[0].isa.instructions if x.depth == 4]
    return any(f", {dot}" in kernel.loops for kernel in report.kernels for dot in dots)


def integer_sums(graph):
    nodes = graph._function().nodes
    return sum(x.op is Op.SUM_REDUCE and x.dtype == snell.i32 for x in nodes)


def on_each_device():
    for name in LAYERS:
        yield name, "reference"
        yield pytest.param(name, "cpu", marks=[pytest.mark.slow] * (name != "padded"))
    yield pytest.param("padded", CUDA, marks=[pytest.mark.slow, pytest.mark.cuda])


@pytest.mark.parametrize(("name", "device"), [*on_each_device()])
def test_a_product_in_int8_stays_near_eagers(name, device):
    layer, x = made(name)
    found = run(snell.from_torch(layer, x, quant="int8"), x, device)
    assert 1e-3 < error(found, layer(x)) < ERRORS["int8"]


@pytest.mark.parametrize(("name", "device"), [*on_each_device()])
def test_a_product_in_bf16_is_eagers_of_the_rounded_operands(name, device):
    layer, x = made(name)
    found = run(snell.from_torch(layer, x, quant="bf16"), x, device)
    layer.weight.copy_(layer.weight.bfloat16())
    assert error(found, layer(x.bfloat16().float())) < 1e-5


def test_an_outlier_is_shared_out_before_it_is_rounded():
    """Rounded as they are, the other elements of its block would all be off by some 0.2."""
    layer, x = nn.Linear(128, 256, bias=False).requires_grad_(False), torch.randn(8, 128)
    x[:, 5], layer.weight[:, 5] = 100, 0
    noise = torch.randn(8, 128) * 100 / 127 / 12**0.5
    found = run(snell.from_torch(layer, x, quant="int8"), x)
    assert error(found, layer(x)) < error(layer(x + noise), layer(x)) / 2


def test_an_outlier_harms_only_its_own_block():
    layer, x = nn.Linear(1024, 32, bias=False).requires_grad_(False), torch.randn(4, 1024)
    x[:, 5], layer.weight[:, :LONGEST_BLOCK] = 1e4, 0
    assert error(run(snell.from_torch(layer, x, quant="int8"), x), layer(x)) < ERRORS["int8"]


def test_columns_that_are_always_large_share_their_size_with_their_small_weights(monkeypatch):
    layer, x = nn.Linear(128, 64, bias=False).requires_grad_(False), torch.randn(8, 128)
    x[:, ::16] *= 30
    layer.weight[:, ::16] /= 30
    balanced = run(snell.from_torch(layer, x, quant="int8"), x)
    monkeypatch.setattr(conditioning, "balance", lambda _: 1.0)
    plain = run(snell.from_torch(layer, x, quant="int8"), x)
    assert error(balanced, layer(x)) < error(plain, layer(x)) / 2


def test_what_many_rows_have_in_common_does_not_drown_their_differences(device):
    """Rounded with it, those would be off by some 20%."""
    layer = nn.Linear(256, 32, bias=False).requires_grad_(False)
    x = torch.randn(FEWEST_ROWS, 256) + 30 * torch.randn(256)
    found, expected = run(snell.from_torch(layer, x, quant="int8"), x, device), layer(x)
    assert error(found - found.mean(0), expected - expected.mean(0)) < ERRORS["int8"]
    assert error(found, expected) < ERRORS["int8"] / 10


@pytest.mark.parametrize("value", [1e30, 1e-30, torch.inf, torch.nan])
def test_no_row_spoils_the_others(value):
    layer = nn.Linear(128, 32, bias=False).requires_grad_(False)
    x = torch.randn(FEWEST_ROWS, 128)
    x[::2] *= value
    found = run(snell.from_torch(layer, x, quant="int8"), x)
    assert error(found[1::2], layer(x)[1::2]) < ERRORS["int8"]


def test_the_requests_in_a_batch_do_not_affect_each_others_rounding():
    layer, batch = nn.Linear(128, 32).requires_grad_(False), torch.export.Dim("batch", max=9)
    x = torch.randn(5, FEWEST_ROWS, 128) + 30 * torch.randn(128)
    graph = snell.from_torch(layer, x[:2], dynamic_shapes=({0: batch},), quant="int8")
    assert run(graph, x)[3:].equal(run(graph, x[3:]))


@pytest.mark.parametrize(("quant", "rows"), [("int8", 6), ("int8", FEWEST_ROWS), ("bf16", 6)])
def test_zeros_infinities_and_nans_give_what_f32_gives_in_kind(quant, rows, device):
    layer, x = nn.Linear(256, 16, bias=False).requires_grad_(False), torch.randn(rows, 256)
    x[0], x[1, :128], x[2, 3], x[3, 200], x[4, 9] = 0, 0, torch.inf, torch.nan, -torch.inf
    found, expected = run(snell.from_torch(layer, x, quant=quant), x, device), layer(x)
    assert found.isfinite().equal(expected.isfinite()) and not found[0].any()
    assert error(found[[1, 5]], expected[[1, 5]]) < ERRORS[quant]


@given(st.integers(96, 20_000))
def test_a_block_is_whole_dot_products_and_needs_few_zeros(steps):
    block = block_length(steps)
    assert 48 <= block <= LONGEST_BLOCK and block % 16 == 0 and -steps % block < steps / 4


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.few_inputs, self.wide, self.few_outputs = map(nn.Linear, (8, 96, 96), (96, 96, 2))

    def forward(self, x):
        y = self.wide(self.few_inputs(x))
        return self.few_outputs((y @ y.mT).softmax(-1) @ y)


def test_explain_lists_the_products_that_are_left_in_f32():
    rows, x = torch.export.Dim("rows", min=17, max=64), torch.randn(40, 8)
    graph = snell.from_torch(Mixed(), x, dynamic_shapes=({0: rows},), quant="int8")
    assert integer_sums(graph) == 1
    report = graph.compile().explain()
    (note,) = report.notes
    assert note.startswith("Left in f32, 4 of 5 products") and "1 of 8 steps at" in note
    assert takes_dots(report)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_back_end_quantises_frozen_weights_at_any_size(dtype):
    layer = made("linear")[0].to(dtype)
    fast = compiled(layer, dynamic=True, freeze=True, quant="int8")
    for x in (torch.randn(n, 384, dtype=dtype) for n in (3, 50)):
        assert fast(x).dtype == dtype
        assert 0.003 < error(fast(x).float(), layer(x).float()) < ERRORS["int8"]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"quant": "int8"}, "quant='int8' rounds the weights once, so it needs freeze=True"),
        ({"quant": "bf16", "freeze": True}, "quant='bf16' is for inference, not training"),
        ({"quant": "int4", "freeze": True}, "quant is 'int8' or 'bf16', not 'int4'"),
    ],
)
def test_quant_is_refused_where_it_cannot_apply(options, problem):
    with pytest.raises(Exception, match=problem):
        compiled(nn.Linear(64, 64), **options)(torch.ones(2, 64))


def test_a_quantised_program_is_saved_with_its_weights_in_bytes(tmp_path):
    layer, x = nn.Linear(512, 256), torch.randn(3, 512)
    program = snell.from_torch(layer, x, quant="int8").compile()
    program.save(path := tmp_path / "layer.snell")
    assert path.stat().st_size < 1.2 * layer.weight.numel()
    found, expected = (own(input=x.numpy())["output"] for own in (snell.load(path), program))
    np.testing.assert_array_equal(found, expected)


def test_a_product_of_bytes_takes_the_dot_instructions():
    class Bytes(nn.Module):
        def forward(self, a, b):
            return torch._int_mm(a, b)

    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((40, 64), (64, 48)))
    program = snell.from_torch(Bytes(), (a, b)).compile()
    np.testing.assert_array_equal(program(a=a, b=b)["output"], a.int() @ b.int())
    assert takes_dots(program.explain())
