"""What WGSL lacks, and what an adapter limits. `make test-slow` runs the other tables too."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import support.cases.layers  # noqa: F401
import torch
from support.cases.ops import assert_agrees
from support.commands import refusal, run
from support.compiling import builder, calls, normal
from support.devices import WEBGPU, require_cpu
from support.gpu import attention, instructions, quantised

import snell
from snell.backends.webgpu import adapters

pytestmark = pytest.mark.webgpu
FULL, BARE = WEBGPU
QUICK = "sin float32", "log2 float32", "exp float32", "exact functions float32", "integer matmul"


@pytest.mark.parametrize("name", QUICK)
def test_some_of_the_op_cases(name):
    assert_agrees(name, FULL)


def bit_patterns(dtype, count=4096, seed=0):
    """Half are anything, and half have only a few bits set or clear, which makes ties and edges."""
    rng, word = np.random.default_rng(seed), f"u{np.dtype(dtype).itemsize}"
    draws = rng.integers(0, np.iinfo(word).max, (5, count), word, endpoint=True)
    sparse = np.bitwise_and.reduce(draws[1:])
    return np.choose(np.arange(count) % 4, [draws[0], draws[1], sparse, ~sparse]).view(dtype)


def test_f64_arithmetic_is_exact_though_wgsl_has_none():
    a, b = bit_patterns(np.float64), bit_patterns(np.float64, seed=1)
    a[:999], b[:999] = normal(999, dtype=float), normal(999, seed=1, dtype=float)
    a[:7], b[:7] = [0, -0.0, np.inf, np.inf, 1, 5e-324, 3], [-0.0, -0.0, -np.inf, 0, 0, 2, -3]

    def each(a, b):
        return a + b, a * b, a / b, a < b, a <= b, a.float(), a.floor(), a.round()

    expected = each(torch.from_numpy(a), torch.from_numpy(b))
    for got, want in zip(snell.jit(each, device=BARE)(a, b), expected, strict=True):
        np.testing.assert_array_equal(got, want)
        assert (np.signbit(got) == np.signbit(want.numpy()))[got == 0].all()


def test_f32_quotients_and_roots_are_exact_though_a_gpus_own_are_not():
    a, b = bit_patterns(np.float32), bit_patterns(np.float32, seed=1)
    a[:999], b[:999] = np.arange(999) ** 2, np.arange(999) % 128
    a[-6:], b[-6:] = [0, -0.0, np.inf, 3e38, 1e-45, -1e-45], [0, 3, np.inf, 3e38, 2, 1e-45]

    def each(a, b):
        return a / b, a / a, a.sqrt(), -a, a.abs(), a.floor(), a.ceil()

    with np.errstate(all="ignore"):
        expected = a / b, a / a, np.sqrt(a), -a, abs(a), np.floor(a), np.ceil(a)
    for got, want in zip(snell.jit(each, device=BARE)(a, b), expected, strict=True):
        np.testing.assert_array_equal(got, want)
        assert (np.signbit(got) == np.signbit(want))[got == 0].all()


def test_64_bit_integers_are_exact_and_narrowed_only_where_their_range_allows():
    a, b = bit_patterns(np.int64), bit_patterns(np.int64, seed=1) >> np.arange(4096) % 64 | 1

    def each(a, b):
        return a + b, a * b, a.div(b, rounding_mode="trunc"), a < b, a.float(), a.double()

    expected = each(torch.from_numpy(a), torch.from_numpy(b))
    for got, want in zip(snell.jit(each, device=BARE)(a, b), expected, strict=True):
        np.testing.assert_array_equal(got, want)
    graph = snell.Graph()
    graph.output("y", (graph.input("x", (99,), snell.i8).long() * 3 + snell.arange(99)).int())
    (kernel,) = calls(graph, BARE)
    assert "64(" not in builder(BARE).kernels([kernel])[kernel].text.rpartition("fn work")[2]


@pytest.mark.parametrize("device", WEBGPU)
def test_a_mask_hides_and_a_row_that_is_masked_whole_is_nan(device):
    x, seen = normal(3, 70) * 50, np.arange(70) < np.array([[0], [1], [69]])
    got = snell.jit(lambda x, seen: snell.where(seen, x, -np.inf).softmax(-1), device=device)(
        x, seen
    )
    expected = torch.from_numpy(np.where(seen, x, -np.inf)).softmax(-1)
    np.testing.assert_allclose(got, expected, rtol=2e-5, atol=1e-30)


def test_a_gradient_is_pytorchs():
    x, w = normal(9, 12), normal(12, 5, seed=1)
    (got,) = snell.jit(lambda x, w: snell.autograd.grad((x @ w).tanh().sum(), [w]), device=FULL)(
        x, w
    )
    (torch.from_numpy(x) @ (own := torch.tensor(w, requires_grad=True))).tanh().sum().backward()
    np.testing.assert_allclose(got, own.grad, atol=1e-5)


def test_quantised_weights_stay_packed_and_meet_the_packed_dot():
    graph, x, own = quantised("q4_0", 1), normal(1, 256), builder(FULL)
    schedules = [own.schedule(kernel) for kernel in calls(graph, FULL)]
    (dot,) = (x for x in schedules if "dot4" in instructions(x))
    assert "array<vec4u>" in own.source(dot)
    got, expected = (graph.compile(device=name)(x=x)["y"] for name in (FULL, "reference"))
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-4)


def test_a_kernel_may_have_more_buffers_than_there_are_bindings():
    xs = [np.arange(50 + n, dtype=np.uint8) * n for n in range(12)]
    graph = snell.Graph()
    total = sum(graph.input(f"x{n}", x.shape, snell.u8)[:50] for n, x in enumerate(xs))
    graph.output("y", total[:49])
    assert max(len(x.buffers) for x in calls(graph, BARE)) == 13
    got = graph.compile(device=BARE)(**{f"x{n}": x for n, x in enumerate(xs)})["y"]
    assert (got == sum(x[:49] for x in xs)).all()


def test_a_buffer_that_is_larger_than_a_binding_is_split(monkeypatch):
    monkeypatch.setattr(device := adapters.open_device(BARE), "piece", 4096)
    monkeypatch.setattr(device, "pipelines", {})
    graph, table = snell.Graph(), normal(70, 32, dtype=np.float16)
    rows = graph.input("rows", (graph.dim("n", max=999),), snell.i32)
    state = graph.state("state", table)
    graph.output("y", state.index_select(0, rows).float())
    graph.update(state, state + state)
    program, picked = graph.compile(device=BARE), np.arange(90, dtype=np.int32) % 70
    assert (program(rows=picked[:3])["y"] == table[:3]).all()
    assert (program(rows=picked)["y"] == table[picked] * 2).all()
    assert (program.clone().state["state"] == table * 4).all()
    with pytest.raises(snell.ResourceError, match=r"don't fit in .* 8 bindings of 4,096 bytes"):
        program(rows=np.zeros(999, np.int32))


@pytest.mark.slow
def test_a_weight_past_the_real_limit_of_a_binding_and_more_tasks_than_a_dispatch_has():
    graph, weight = snell.Graph(), np.arange(70_000 * 512, dtype=np.int32).reshape(-1, 512)
    graph.output("y", (graph.weight("w", weight) + graph.input("x", (), snell.i32)).amax(1))
    assert (graph.compile(device=BARE)(x=1)["y"] == weight[:, -1] + 1).all()


def test_what_cannot_be_done_is_named():
    graph = snell.Graph()
    graph.output("y", (snell.arange(graph.dim("n", max=2**40)) % 3).amax())
    program = graph.compile(device=FULL)
    assert program(n=5)["y"] == 2
    with pytest.raises(snell.UnsupportedError, match=r"reaches 8,589,934,59\d, and .* 32 bits"):
        program(n=2**33)
    if (device := adapters.open_device(FULL)).target.is_software:
        with pytest.raises(snell.DeviceError, match="65,535 steps"):
            in_order = snell.jit(lambda x, at: x.scatter(0, at, x), device=FULL)
            in_order(normal(1 << 21), np.zeros(1 << 21, np.int32))
    if device.available:
        graph.update(state := graph.state("s", np.broadcast_to(np.float32(0), 1 << 38)), state + 1)
        with pytest.raises(snell.ResourceError, match=r"would take 1,024\.0 GiB of memory"):
            graph.compile(device=FULL)
    with pytest.raises(snell.DeviceError, match="there is no webgpu:99"):
        graph.compile(device="webgpu:99")


def test_a_device_that_is_lost_says_so():
    script = """if True:
        import numpy, snell
        from snell.backends.webgpu.adapters import open_device
        (f := snell.jit(lambda x: x + 1, device="webgpu"))(x := numpy.ones(3, "f"))
        open_device("webgpu").own.destroy()
        f(x)"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert re.search(r"DeviceError: .* was lost, with all that it held", done.stderr)


@pytest.mark.skipif(sys.platform != "linux", reason="it hides Vulkan's drivers")
def test_with_no_adapter_the_message_says_what_to_install(tiny):
    hidden = dict.fromkeys(("VK_ICD_FILENAMES", "VK_DRIVER_FILES"), "none") | {
        "XDG_RUNTIME_DIR": "/"
    }
    assert "mesa-vulkan-drivers" in refusal("bench", tiny, "--device", "webgpu", **hidden)


def test_no_shader_knows_a_subgroups_size_and_a_bare_one_has_none():
    (kernel,) = calls(attention(2, 256, 64, snell.f32), FULL)
    full, bare = (builder(x).source(builder(x).schedule(kernel)) for x in WEBGPU)
    assert not re.search(r"subgroupShuffle|@builtin\(\w*subgroup|enable ", bare)
    assert ("@builtin(subgroup_size)" in full) == (
        "subgroup" in builder(FULL).device.target.features
    )


@pytest.mark.slow
def test_devices_lists_what_works_and_why_the_rest_does_not():
    require_cpu()
    found = json.loads(run("devices", "--json").stdout)
    named = {x["name"]: x for x in found["devices"]}
    assert found["default"] == "cpu"
    assert all(named[x]["flops"] > 0 < named[x]["bytes_per_s"] for x in ("cpu", "webgpu:0"))
    assert "cuda:0" in named or "driver" in named["cuda"]["why"]
