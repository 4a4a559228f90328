"""Each instruction, each way to feed it, and whatever else the search may try, gives the answer."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.compiling import builder, cached_attention, calls, heaviest, normal, problems
from support.devices import CUDA, IS_EMULATED, targets
from support.gpu import attention, instructions, matmul, quantised, schedule_of
from support.random_graphs import random_candidate

import snell
from snell import bf16, f16, f32, i8
from snell.compiler.search.candidates import propose
from snell.compiler.search.records import Record
from snell.schedulers.gpu.scheduler import GpuScheduler
from snell.schedulers.gpu.streams import weight_streams

pytestmark = pytest.mark.cuda
TURNS = [(False, False), (False, True), (True, False), (True, True)]


def require_row(name):
    if not any(x.name.startswith(name) for x in builder(CUDA).hardware.instructions):
        pytest.skip(f"this GPU has no {name}")


@pytest.mark.parametrize("turned", TURNS, ids=str)
@pytest.mark.parametrize(
    ("row", "dtype", "bulk"),
    [
        ("wgmma_bf16", bf16, True),
        ("wgmma_f16", f16, False),
        ("mma_bf16", bf16, True),
        ("mma_f16", f16, False),
        ("mma_i8", i8, True),
        ("patches", f32, False),
    ],
    ids=str,
)
def test_an_instruction_reads_its_operands_either_way_round(row, dtype, bulk, turned):
    if row != "patches":
        require_row(row)
    graph = matmul(144, 80, 400, (dtype, dtype), turned)
    schedule = schedule_of(graph, CUDA, instruction=row, bulk=bulk)
    assert instructions(schedule) == {"fma_f32" if row == "patches" else row}
    assert problems([schedule], CUDA) == [None]


def run_with(graph, schedule_choices, **arrays):
    """The graph's result, once its heaviest kernel has these decisions."""
    own, kernel = builder(CUDA), heaviest(graph, CUDA)
    candidate = propose(kernel, own.scheduler, schedule_choices)
    assert candidate.follows(schedule_choices)
    own.records.put(kernel.record, Record(candidate.choices))
    return graph.compile(device=CUDA)(**arrays)["y"]


@pytest.mark.parametrize(
    ("row", "producers", "stores", "band"),
    [("wgmma_bf16", 128, True, 4), ("wgmma_bf16", 0, True, 0), ("mma_bf16", 128, False, 8)],
)
def test_blocks_that_stay_for_several_tasks_compute_each_once(row, producers, stores, band, cache):
    require_row("wgmma")
    choices = {"instruction of i j k": row, "tile of i j k": (64, 16, 128), "depth of i j k": 32}
    choices |= {"loop 1 of tasks": "i", "slots of k/32": 3, "blocks": 1}
    choices |= {"producers": producers, "stores in bulk": stores, "band": band}
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, x).astype(bf16.numpy) for x in ((1100, 136), (136, 256)))
    got = run_with(matmul(1100, 256, 136), {x: str(y) for x, y in choices.items()}, a=a, b=b)
    np.testing.assert_array_equal(got, a.astype(float) @ b.astype(float))


def test_masked_tasks_are_dealt_back_and_forth_with_none_left_out(cache):
    require_row("wgmma")
    shape = 72, 256, 16
    choices = {"tile of i j l k": "(64, 64, 128)", "producers": "128", "blocks": "1"}
    arrays = {name: normal(*shape, seed=n, dtype=bf16.numpy) for n, name in enumerate("qkv")}
    got = run_with(attention(*shape), choices, **arrays)
    tensors = (torch.from_numpy(x.astype(np.float32)) for x in arrays.values())
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=True)
    np.testing.assert_allclose(got.astype(np.float32), expected, rtol=2**-5, atol=2**-5)


@pytest.mark.parametrize(("quant", "nbytes"), [("q8_0", 36 << 10), ("q4_0", 108 << 10)])
def test_weights_that_are_copied_ahead_give_the_same_bits(quant, nbytes, cache):
    require_row("wgmma")
    graph, x = quantised(quant, 1, 512, 4480), normal(1, 512)
    assert weight_streams(schedule_of(graph, CUDA, prefetch=nbytes))
    got, expected = (run_with(graph, {"prefetch": str(n)}, x=x) for n in (nbytes, 0))
    np.testing.assert_array_equal(got, expected)


def test_rows_with_gaps_between_them_are_not_copied_as_one_range():
    graph, w, x = snell.Graph(), normal(128, 32, 256), normal(1, 256, seed=1)
    rows = graph.weight("w", w)[:, :20].flatten(0, 1)
    graph.output("y", graph.input("x", x.shape) @ rows.T)
    expected = x.astype(float) @ w[:, :20].reshape(-1, 256).T
    np.testing.assert_allclose(graph.compile(device=CUDA)(x=x)["y"], expected, atol=1e-4)


def test_a_weight_is_not_copied_for_a_loop_that_has_no_step():
    graph = snell.Graph()
    x = graph.input("x", (graph.dim("rows", min=0, max=1), 1024))
    graph.output("y", (x @ graph.weight("w", normal(2048, 1024)).T).sum(0))
    assert not graph.compile(device=CUDA)(x=normal(0, 1024))["y"].any()


def test_an_index_that_a_mask_hides_from_a_long_sum_is_not_checked():
    graph, table, indices = snell.Graph(), normal(50, 8), np.arange(65536, dtype=np.int32) % 50
    rows = graph.input("table", table.shape).index_select(0, graph.input("at", (65536,), snell.i32))
    seen = snell.arange(65536, dtype=snell.i32) <= graph.input("last", (), snell.i32)
    graph.output("y", snell.where(seen[:, None], rows, 0).sum(0))
    indices[101:] = -99
    got = graph.compile(device=CUDA)(table=table, at=indices, last=np.int32(100))["y"]
    np.testing.assert_allclose(got, table[indices[:101]].sum(0), atol=1e-4)


def test_lanes_read_their_own_fragments_where_a_warp_cannot_load_matrices():
    own = builder(CUDA).hardware
    rows = tuple(x for x in own.instructions if not x.name.startswith("wgmma"))
    scheduler = GpuScheduler(replace(own, instructions=rows, matrix_loads=None))
    schedule = propose(heaviest(matmul(144, 80, 400), CUDA), scheduler).schedule
    assert instructions(schedule) == {"mma_bf16"}
    assert problems([schedule], CUDA) == [None]


@pytest.mark.parametrize("quant", ["q8_0", "q4_0"])
@pytest.mark.parametrize(("rows", "row"), [(1, "dp4a"), (40, "mma_i8")])
def test_quantised_weights_meet_an_integer_instruction(quant, rows, row):
    graph, x = quantised(quant, rows), normal(rows, 256)
    own = builder(CUDA)
    assert row in {
        name for kernel in calls(graph, CUDA) for name in instructions(own.schedule(kernel))
    }
    got, expected = (graph.compile(device=name)(x=x)["y"] for name in (CUDA, "reference"))
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("dtype", [bf16, f16])
def test_an_f32_factor_loses_nothing_on_tensor_cores(dtype):
    graph = matmul(64, 32, 64, (f32, dtype))
    assert instructions(schedule_of(graph, CUDA)) <= {"mma_bf16", "wgmma_bf16"}
    program, b = graph.compile(device=CUDA), normal(64, 32, dtype=dtype.numpy)
    a = normal(64, 64, seed=1) * np.float32(2) ** np.arange(-96, 96, 3, np.float32)[:, None]
    exact, scale = (
        x @ y
        for x, y in [
            (a.astype(float), b.astype(float)),
            (abs(a.astype(float)), abs(b.astype(float))),
        ]
    )
    assert (abs(program(a=a, b=b)["y"] - exact) <= 4e-7 * scale).all()

    a, b = (np.round(x * 30).astype(x.dtype) for x in (normal(64, 64), b))
    a[0, 0], a[1, 1], a[2], b[2, 3], b[4, 5] = np.inf, np.nan, 0, -np.inf, np.nan
    a[3], b[0, 7] = np.finfo(np.float32).max * (np.arange(64) == 0), 0.5
    with np.errstate(all="ignore"):
        expected = (a.astype(float)[:, :, None] * b.astype(float)).sum(1).astype(np.float32)
    np.testing.assert_array_equal(program(a=a, b=b)["y"], expected)


def test_tf32_is_used_only_where_it_is_allowed(monkeypatch):
    graph, a, b = matmul(128, 64, 96, (f32, f32)), normal(128, 96), normal(96, 64, seed=1)

    def error():
        return abs(graph.compile(device=CUDA)(a=a, b=b)["y"] - a.astype(float) @ b).max()

    assert instructions(schedule_of(graph, CUDA, instruction="mma_tf32")) == {"fma_f32"}
    assert error() < 1e-4
    monkeypatch.setenv("SNELL_TF32", "1")
    assert instructions(schedule_of(graph, CUDA)) == {"mma_tf32"}
    assert 1e-4 < error() < 0.1


@pytest.mark.parametrize("dtype", [bf16, f16, f32])
def test_attention_keeps_its_scores_in_one_kernel(dtype):
    graph = attention(2, 640, 64, dtype)
    arrays = {name: normal(2, 640, 64, seed=n, dtype=dtype.numpy) for n, name in enumerate("qkv")}
    (kernel,) = calls(attention(32, 4096, 128, dtype), CUDA)
    assert any(x.over for x in builder(CUDA).schedule(kernel).stages)
    got, expected = (
        graph.compile(device=x)(**arrays)["y"].astype(float) for x in (CUDA, "reference")
    )
    tolerance = {bf16: 2**-6, f16: 2**-9, f32: 2e-6}[dtype]  # two steps of the type
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.skipif(not IS_EMULATED, reason="the emulator counts them")
@pytest.mark.parametrize("turned", TURNS, ids=str)
@pytest.mark.parametrize("dtype", [bf16, f32])
def test_staged_tiles_have_no_bank_conflicts(dtype, turned):
    device = "cuda:emulated:sm_80"
    driver, graph = builder(device).device.api, matmul(128, 128, 256, (dtype, dtype), turned)
    before = driver.bank_conflicts()
    assert problems([schedule_of(graph, device, tile=(128, 128, 256))], device) == [None]
    requests, conflicts = np.subtract(driver.bank_conflicts(), before)
    assert requests > 1000
    assert conflicts == 0


def random_contraction(rng):
    scale = 1 if IS_EMULATED else rng.choice([1, 8])  # for more tasks than multiprocessors

    def size():
        even = rng.choice([8, 16, 48, 64, 96, 136, 256]) * scale
        return rng.choice([even, rng.randint(4, 150 * scale), (17, 200 * scale)])

    kinds = [
        (bf16, bf16),
        (f16, f16),
        (f32, bf16),
        (f16, f32),
        (f32, f32),
        (i8, i8),
        (snell.f64,) * 2,
    ]
    return rng.choice(
        [
            lambda: matmul(size(), size(), size(), rng.choice(kinds), rng.choice(TURNS)),
            lambda: matmul(size(), size(), size(), rng.choice(kinds), rng.choice(TURNS)),
            lambda: attention(
                2 * scale, rng.choice([200, 384]), rng.choice([24, 64]), rng.choice([bf16, f32])
            ),
            lambda: quantised(
                rng.choice(["q8_0", "q4_0"]),
                rng.choice([1, 3, 16, 70]),
                rng.choice([96, 512]),
                96 * scale**2,
            ),
            lambda: cached_attention(rng.choice([200, 1024]), rng.choice([f16, bf16, f32])),
        ]
    )()


def check_candidates(seed):
    rng = random.Random(seed)
    graph, device = random_contraction(rng), rng.choice(targets(CUDA))
    scheduler = builder(device).scheduler
    for kernel in calls(graph, device):
        schedules = [random_candidate(kernel, scheduler, rng).schedule for _ in range(2)]
        assert problems(schedules, device) == [None] * 2, schedules


@pytest.mark.parametrize(
    ("share", "examples"),
    [(0, 3), *(pytest.param(n, 10, marks=pytest.mark.slow) for n in range(1, 16))],
)
def test_random_candidates_for_contractions_pass_the_check(share, examples):
    seeds = st.integers(share << 32, (share + 1) << 32)
    settings(max_examples=examples)(given(seeds)(check_candidates))()


@pytest.mark.parametrize("count", [1, 24])
def test_a_row_that_is_masked_whole_gives_nan_and_its_neighbours_do_not(count):
    graph = snell.Graph()
    shapes = {"q": (2, count, 64), "k": (2, 8192, 64), "v": (2, 8192, 64)}
    q, k, v = (graph.input(name, shape) for name, shape in shapes.items())
    visible = (
        snell.arange(8192, dtype=snell.i32) <= graph.input("last", (count,), snell.i32)[:, None]
    )
    graph.output("y", snell.where(visible, q @ k.mT, -np.inf).softmax(-1) @ v)
    assert any("rescale" in x.rules for x in calls(graph, CUDA))
    programs = [graph.compile(device=name) for name in (CUDA, "reference")]
    arrays = {name: normal(*shape, seed=n) / 3 for n, (name, shape) in enumerate(shapes.items())}
    for last in (np.full(count, -1), np.arange(count) * 20 - 1, np.full(count, 700)):
        got, expected = (x(last=last.astype(np.int32), **arrays)["y"] for x in programs)
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_a_small_model_shares_a_long_cache_among_blocks_when_it_decodes():
    assert any("split_k" in x.rules for x in calls(cached_attention(8192), CUDA, bucket=-1))
    assert not any("split_k" in x.rules for x in calls(cached_attention(200), CUDA, bucket=-1))


def test_a_long_paged_cache_is_shared_among_blocks_too_and_its_table_is_still_checked():
    graph, pages, page = snell.Graph(), 64, 64
    q, table = graph.input("q", (2, 1, 64)), graph.input("table", (pages,), snell.i32)
    k, v = (
        graph.input(name, (2, pages, page, 64)).index_select(1, table).flatten(1, 2)
        for name in "kv"
    )
    visible = snell.arange(pages * page, dtype=snell.i32) <= graph.input("last", (), snell.i32)
    graph.output("y", snell.where(visible, q @ k.mT, -np.inf).softmax(-1) @ v)
    assert any("split_k" in x.rules and x.can_fail for x in calls(graph, CUDA))
    arrays = {"q": normal(2, 1, 64) / 8, "last": np.int32(1000)}
    arrays |= {name: normal(2, pages, page, 64, seed=n) for n, name in enumerate("kv")}
    listed = np.random.default_rng(0).permutation(pages).astype(np.int32)
    programs = [graph.compile(device=name) for name in (CUDA, "reference")]
    got, expected = (x(table=listed, **arrays)["y"] for x in programs)
    np.testing.assert_allclose(got, expected, atol=1e-5)
    listed[9] = pages
    with pytest.raises(snell.OutOfRangeError, match=f"index {pages} is out of range"):
        programs[0](table=listed, **arrays)
