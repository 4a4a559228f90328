"""Each instruction, each way to feed it, and whatever else the search may try, gives the answer."""

import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.compiling import builder, cached_attention, calls, heaviest, normal, problems
from support.devices import CUDA, IS_EMULATED, targets
from support.gpu import attention, instructions, matmul, quantised, schedule_of
from support.random_graphs import random_candidate

import snell
from snell import bf16, f16, f32, i8
from snell.compiler.search.candidates import propose
from snell.schedulers.gpu.scheduler import GpuScheduler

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
    def size():
        return rng.choice(
            [rng.choice([8, 16, 48, 64, 96, 136, 256]), rng.randint(4, 150), (17, 200)]
        )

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
                2, rng.choice([200, 384]), rng.choice([24, 64]), rng.choice([bf16, f32])
            ),
            lambda: quantised(
                rng.choice(["q8_0", "q4_0"]), rng.choice([1, 3, 16, 70]), rng.choice([96, 512])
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


@pytest.mark.parametrize("examples", [3, pytest.param(150, marks=pytest.mark.slow)])
def test_random_candidates_for_contractions_pass_the_check(examples):
    settings(max_examples=examples)(given(st.integers(0, 2**32))(check_candidates))()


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
