"""A mask that is data skips the blocks that it leaves empty, and changes no result."""

import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.compiled_torch import compiled
from support.compiling import builder, cached_attention, calls, executable, normal, problems
from support.devices import CUDA, on_webgpu, targets
from support.random_graphs import scramble
from support.reductions import ONE_PASS

import snell
from snell.autograd import vjp
from snell.compiler.plan import planner
from snell.compiler.search.candidates import propose
from snell.compiler.search.records import Record
from snell.driver import building
from snell.driver.settings import resolve
from snell.ir.dtypes import from_numpy
from snell.schedulers import heuristics, skipping
from snell.schedulers.cpu.heuristics import workload
from snell.schedulers.gpu.heuristics.workload import GpuWorkload
from snell.schedulers.summaries import kernels as summaries
from snell.tuning.records import Records

INF, LOWEST = math.inf, float(np.finfo(np.float32).min)
HEADS, FEATURES, LENGTH = 2, 16, 400
slow, cuda = pytest.mark.slow, pytest.mark.cuda
CASES = {}


def case(mask):
    """Registers a function of (lib, q, k, v, m), and how to make m from the visible pairs."""

    def register(function):
        function.mask = mask
        CASES[function.__name__] = function
        return function

    return register


def ids(length):
    return np.searchsorted([0.1, 0.3, 0.7], np.arange(length) / length)


def pairs(length):
    """Four documents. A few rows see nothing, and so does a whole run of them."""
    visible = ids(length)[:, None] == ids(length)
    visible[[1, -1]] = visible[length // 3 : length * 2 // 3] = False
    return visible


def attend(lib, q, k, v, visible):
    return lib.where(visible, q @ k.mT / 4, -INF).softmax(-1) @ v


def distances(lib, q):
    return lib.arange(q.shape[-2])[:, None] - lib.arange(q.shape[-2])


@case(ids)
def documents(lib, q, k, v, m):
    return attend(lib, q, k, v, m[:, None] == m)


@case(ids)
def causal_documents(lib, q, k, v, m):
    return attend(lib, q, k, v, (m[:, None] == m) & (distances(lib, q) >= 0))


@case(pairs)
def loaded(lib, q, k, v, m):
    return attend(lib, q, k, v, m)


@case(lambda n: ~pairs(n))
def filled_in_a_window(lib, q, k, v, m):
    scores = (q @ k.mT / 4).masked_fill(distances(lib, q).abs() > 150, -INF)
    return scores.masked_fill(m, -INF).softmax(-1) @ v


@case(lambda n: np.stack([ids(n) < 2, ids(n) < 0])[:, None])
def padded_keys(lib, q, k, v, m):
    return attend(lib, q, k, v, m)


@case(lambda n: np.eye(n // 50, dtype=bool))
def repeated_blocks(lib, q, k, v, m):
    return attend(lib, q, k, v, m.repeat_interleave(50, 0).repeat_interleave(50, 1))


@case(lambda n: np.eye(n // 50, dtype=bool))
def indexed_blocks(lib, q, k, v, m):
    block = lib.arange(q.shape[-2]) // 50
    return attend(lib, q, k, v, m[block[:, None], block])


@case(ids)
def window_and_sinks(lib, q, k, v, m):
    is_near = distances(lib, q).abs() < 20
    return attend(lib, q, k, v, is_near | (lib.arange(q.shape[-2]) < 4))


@case(lambda n: np.where(pairs(n), normal(n, n), -INF).astype(np.float32))
def added(lib, q, k, v, m):
    return (q @ k.mT / 4 + m).softmax(-1) @ v


@case(lambda n: np.where(pairs(n), 0, LOWEST).astype(np.float32))
def added_lowest(lib, q, k, v, m):
    return ((q @ k.mT / 4).tanh() * 30 + m).softmax(-1) @ v


@case(lambda n: (ids(n) == 2).astype(np.float32))
def causal_and_left_padded(lib, q, k, v, m):
    """The first rows see only padding, whose lowest float is then their largest score."""
    scores = q @ k.mT / 4 + (1 - m) * LOWEST
    return lib.where(distances(lib, q) >= 0, scores, -INF).softmax(-1) @ v


@case(pairs)
def filled_with_lowest(lib, q, k, v, m):
    return lib.where(m, q @ k.mT / 4, LOWEST).softmax(-1) @ v


@case(pairs)
def without_softmax(lib, q, k, v, m):
    return lib.where(m, q @ k.mT / 16, 0) @ v


@case(pairs)
def matrix(lib, q, k, v, m):
    return lib.where(m, q[0, :, :1] + k[0, :, 0], 0) @ v / 4


@case(pairs)
def mean_of_visible(lib, q, k, v, m):
    """A row with nothing visible is 0 / 0 at every step."""
    return (lib.where(m, q @ k.mT, 0) / m.sum(-1, True)) @ v


@case(pairs)
def results(lib, q, k, v, m):
    return lib.where(m, q @ k.mT, v[..., :1])


def arrays(function, length=LENGTH):
    qkv = {x: normal(HEADS, length, FEATURES, seed=n) for n, x in enumerate("qkv")}
    return qkv | {"m": function.mask(length)}


def graph_of(function, length=LENGTH, is_symbolic=False):
    graph = snell.Graph()
    size = graph.dim("length", min=17, max=2000) if is_symbolic else length
    inputs = [
        graph.input(name, [size if n == length else n for n in x.shape], from_numpy(x.dtype))
        for name, x in arrays(function, length).items()
    ]
    graph.output("y", function(snell, *inputs))
    return graph


def in_f64(x):
    return torch.from_numpy(x.astype(np.float64) if x.dtype.kind == "f" else x)


def check(program, function, inputs, scale=1):
    expected = function(torch, *map(in_f64, inputs.values())).numpy()
    np.testing.assert_allclose(program(**inputs)["y"], expected, rtol=2e-5, atol=2e-5 * scale)


def skips(kernel):
    return bool(skipping.step_conditions(kernel) or skipping.without_hints(kernel)[1])


@pytest.fixture
def eager(monkeypatch, cache):
    """These sizes are too small for a summary to pay, or for a GPU to want one pass."""
    monkeypatch.setattr(heuristics, "SUMMARY_SHARE", math.inf)
    monkeypatch.setitem(planner.TRUSTED_FORMS, "one pass", 0)


ON_GPUS = "causal_documents", "added_lowest", "mean_of_visible", "matrix", "results"


@pytest.mark.parametrize(
    ("device", "name"),
    [
        *(pytest.param("cpu", x, marks=[slow] * (x != "matrix")) for x in CASES),
        *(pytest.param(CUDA, x, marks=[cuda, slow]) for x in ON_GPUS),
        *(on_webgpu("webgpu", x) for x in ("causal_documents", "results")),
    ],
)
def test_it_skips_and_agrees_with_pytorch(device, name, eager):
    graph = graph_of(CASES[name])
    assert any(map(skips, calls(graph, device)))
    check(graph.compile(device=device), CASES[name], arrays(CASES[name]))


@pytest.mark.parametrize("device", ["cpu", pytest.param(CUDA, marks=[cuda, slow])])
def test_what_is_skipped_is_not_read_unless_the_plan_turns_that_off(device, eager, monkeypatch):
    graph, inputs = graph_of(documents, 800), arrays(documents, 800)
    inputs["v"][:, 100:120] = math.nan
    assert np.isfinite(graph.compile(device=device)(**inputs)["y"][:, 600:]).all()

    monkeypatch.setattr(Records, "report_unfit", lambda *_: None)  # most of these names are unused
    off = Record({f"masked blocks of v{n}": "computed" for n in range(99)})
    for key in executable(graph, device).plans:
        builder(device).records.put(key, off)
    assert not any(map(skips, calls(graph, device)))


@pytest.mark.parametrize("name", ["added", pytest.param("loaded", marks=slow)])
def test_any_mask_length_and_magnitude_gives_what_the_naive_graph_does(name, eager):
    function = CASES[name]
    program = graph_of(function, is_symbolic=True).compile()

    @settings(max_examples=12)
    @given(st.integers(17, 420), st.integers(0, 2**32), st.sampled_from([1, 1e9]))
    def run(length, seed, scale):
        rng, inputs = np.random.default_rng(seed), arrays(function, length)
        rows, columns = (np.sort(rng.integers(0, 5, length)) for _ in range(2))
        visible = (rng.random((5, 5)) < 0.3)[rows[:, None], columns]
        visible[*rng.integers(0, length, (2, 3))] = True
        inputs = {x: inputs[x] * np.float32(scale) for x in "qkv"} | {"m": visible}
        inputs["q"][0, rng.integers(length), 0] = math.nan
        if name == "added":
            hidden = rng.choice([-INF, LOWEST], (length, 1))
            inputs["m"] = np.where(visible, normal(length, length), hidden).astype(np.float32)
            inputs["m"][*rng.integers(0, length, (2, 2))] = INF, math.nan
        check(program, function, inputs, scale)

    run()


@slow
@pytest.mark.parametrize(
    ("device", "name"),
    [("cpu", "loaded"), ("cpu", "added_lowest"), pytest.param(CUDA, "documents", marks=cuda)],
)
def test_gradients_skip_too(device, name, eager):
    function, cotangent = CASES[name], normal(HEADS, LENGTH, FEATURES, seed=3)
    inputs, graph = arrays(function), snell.Graph()
    q, k, v, m = (graph.input(x, y.shape, from_numpy(y.dtype)) for x, y in inputs.items())
    grads = vjp(function(snell, q, k, v, m), [q, k, v], graph.input("g", cotangent.shape))
    for x, grad in zip("qkv", grads, strict=True):
        graph.output(f"d{x}", grad)
    assert sum(map(skips, calls(graph, device))) >= 3

    *wanted, mask = map(in_f64, inputs.values())
    y = function(torch, *(x.requires_grad_() for x in wanted), mask)
    got = graph.compile(device=device)(**inputs, g=cotangent)
    for ours, theirs in zip(
        got.values(), torch.autograd.grad(y, wanted, in_f64(cotangent)), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=2e-4, atol=2e-4)


@slow
def test_pytorchs_own_attention_skips_in_both_directions(eager, monkeypatch):
    made, honest = [], summaries.skip_blocks
    monkeypatch.setattr(summaries, "skip_blocks", lambda *x: made.append(honest(*x)) or made[-1])
    *qkv, mask = (torch.from_numpy(x)[None] for x in arrays(loaded).values())
    qkv = [x.requires_grad_() for x in qkv]

    def attention(q, k, v, mask):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask[None])

    def with_gradients(function):
        y = function(*qkv, mask)
        return y, *torch.autograd.grad(y, qkv, torch.ones_like(y))

    got = with_gradients(compiled(attention, device="cpu"))
    torch.testing.assert_close(got, with_gradients(attention), rtol=2e-4, atol=2e-4)
    assert len({kernels[-1] for kernels in made if skips(kernels[-1])}) >= 4


@slow
@pytest.mark.parametrize("device", ["cpu", pytest.param(CUDA, marks=cuda)])
def test_one_query_skips_within_each_part_of_its_keys(device, eager, monkeypatch):
    monkeypatch.setattr(workload, "WORTH_SPLITTING", 0)
    graph, keys = snell.Graph(), 5003
    inputs = {"q": normal(1, 1, 64), "k": normal(1, keys, 64), "v": normal(1, keys, 64, seed=1)}
    graph.output(
        "y",
        added(
            snell, *(graph.input(x, y.shape) for x, y in inputs.items()), graph.input("m", (keys,))
        ),
    )
    assert any("split_k" in x.rules and skips(x) for x in calls(graph, device))
    program = graph.compile(device=device)
    for visible in ids(keys) == 1, ids(keys) < 0:
        for hidden in -INF, LOWEST:
            check(program, added, inputs | {"m": np.where(visible, 0, hidden).astype(np.float32)})


@slow
@cuda
@pytest.mark.parametrize("longest", [320, 1 << 20])
def test_copies_run_ahead_over_the_gaps(longest, eager, monkeypatch):
    """The longer dim has more chunks than a block can list at once."""
    monkeypatch.setattr(GpuWorkload, "parts", [1])
    graph, keys = snell.Graph(), 320 if longest == 320 else 17000
    size = keys if longest == 320 else graph.dim("keys", min=17, max=longest)
    q, k, v = (
        graph.input(x, (n, 64), snell.f16) for x, n in zip("qkv", (64, size, size), strict=True)
    )
    mask = graph.input("m", (size,), snell.bool)
    graph.output("y", loaded(snell, q.float(), k.float(), v.float(), mask))
    inputs = {
        x: normal(n, 64, seed=ord(x), dtype=np.float16)
        for x, n in zip("qkv", (64, keys, keys), strict=True)
    }
    inputs["m"] = np.isin(np.arange(keys), [3, 130, 131, keys - 70, keys - 1])
    for target in targets(CUDA)[:: 2 if longest == 320 else 4]:
        (kernel,) = filter(skips, calls(graph, target))
        assert any(
            x.over and x.rings for x in propose(kernel, builder(target).scheduler).schedule.stages
        )
        check(graph.compile(device=target), loaded, inputs)


@slow
@pytest.mark.parametrize(("device", "examples"), [("cpu", 8), pytest.param(CUDA, 3, marks=cuda)])
def test_random_plans_and_schedules_agree(device, examples, eager, tmp_path_factory):
    for rng in map(random.Random, range(examples)):
        function, target = rng.choice(list(CASES.values())), rng.choice(targets(device))
        graph = graph_of(
            function, 300, is_symbolic="blocks" not in function.__name__ and rng.random() < 0.5
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SNELL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
            scramble(patch, graph, target, rng, rng.choice(["one pass", "as written"]), share=0.15)
            program = building.build({"main": graph._function()}, resolve(), builder(target))
        check(program, function, arrays(function, 300))


@slow
@pytest.mark.parametrize("name", ["documents", "added", "matrix", "results"])
def test_the_search_accepts_a_right_schedule_whatever_the_summary_is(name, eager):
    scheduler = builder().scheduler
    for kernel in filter(skips, calls(graph_of(CASES[name]))):
        assert problems([propose(kernel, scheduler).schedule]) == [None]


def large(function, queries=4096, keys=4096, mask=None, dtype=snell.bool):
    graph = snell.Graph()
    q, k, v = (
        graph.input(x, (8, n, 64)) for x, n in zip("qkv", (queries, keys, keys), strict=True)
    )
    graph.output("y", function(snell, q, k, v, graph.input("m", mask or (queries, keys), dtype)))
    return graph


@pytest.mark.parametrize("device", ["cpu", pytest.param(CUDA, marks=[cuda, slow])])
def test_all_heads_share_one_small_summary(device):
    summary, main = calls(large(documents, mask=(4096,), dtype=snell.i64), device)
    assert summary.writes[0].nbytes == (4096 // heuristics.SUMMARY_BLOCK) ** 2
    assert skips(main)
    assert "skip_blocks" in main.rules


def test_equal_layers_share_it_too():
    def layers(lib, q, k, v, m):
        for _ in range(3):
            q = q + loaded(lib, q, k, v, m)
        return q

    kernels = calls(large(layers))
    assert sum(map(skips, kernels)) == 3
    assert sum(x.writes[0].dtype == snell.bool for x in kernels) == 1


NEAR_MISSES = {
    "a short sequence": lambda: large(loaded, 128, 128),
    "a bias for each head": lambda: large(added, mask=(8, 4096, 4096), dtype=snell.f32),
    "a cache": lambda: cached_attention(4096),
    "a window": lambda: large(lambda lib, q, k, v, m: ONE_PASS["sliding_window"](lib, q, k, v)),
    "a relu": lambda: large(lambda lib, q, k, v, m: m.relu() @ v, dtype=snell.f32),
    "a fill that counts": lambda: large(
        lambda lib, q, k, v, m: lib.where(m, q @ k.mT, -1e9).softmax(-1) @ v
    ),
    "a product": lambda: large(lambda lib, q, k, v, m: (m * (q @ k.mT)) @ v),
    "a sum that sees all": lambda: large(
        lambda lib, q, k, v, m: (lib.where(m, q @ k.mT, 0) + 1) @ v
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_nothing_else_gets_a_summary(name):
    assert not any("skip_blocks" in x.rules for x in calls(NEAR_MISSES[name]()))
