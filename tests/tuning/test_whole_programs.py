"""A budget, from the user's side: plans, cuts and layouts, and the whole program's last word."""

import numpy as np
import pytest
from support.benches import anything_but_the_first, script
from support.compiling import builder, cached_attention, calls, executable, heaviest, linear, normal
from support.devices import CUDA, on_webgpu

import snell
from snell.backends.cpu import printer
from snell.backends.cpu.engine import CpuEngine
from snell.backends.gpu.engine import GpuEngine
from snell.compiler.graph.heuristics import CUTS, REGION_CUTS
from snell.compiler.pipeline import Compilation
from snell.compiler.search import heuristics as search_heuristics
from snell.compiler.search.candidates import propose
from snell.compiler.search.records import Record
from snell.driver import turns
from snell.tuning import bench, heuristics

pytestmark = pytest.mark.filterwarnings("error")


def whole_program(monkeypatch, ratio):
    """Whatever takes turns with the incumbent takes so many times as long."""
    monkeypatch.setattr(turns, "in_turns", lambda *_: [1.0, ratio])


def two_layers():
    """Its one region stores the first product."""
    graph = snell.Graph()
    x = graph.input("x", (3, 40, 96))
    a, b = (graph.weight(name, normal(96, 96, seed=n) / 8) for n, name in enumerate("ab"))
    graph.output("y", (x @ a).relu().flip(1).cumsum(1) @ b)
    return graph


def assert_right(program, graph, shape):
    expected = graph.compile(device="reference")(x=normal(*shape))["y"]
    np.testing.assert_allclose(program(x=normal(*shape))["y"], expected, atol=1e-3)


@pytest.mark.parametrize(("ratio", "is_kept"), [(0.9, True), (1.1, False)])
def test_a_kernels_winner_stays_only_if_the_program_is_no_slower(
    cache, monkeypatch, ratio, is_kept
):
    script(monkeypatch, anything_but_the_first)
    whole_program(monkeypatch, ratio)
    graph, loads = linear("f32", rows=256), []
    honest = CpuEngine.load_weights
    monkeypatch.setattr(CpuEngine, "load_weights", lambda *x: loads.append(honest(*x)))
    program, kernel = graph.compile(budget=600), heaviest(graph)
    record = builder().records.get(kernel.record)
    assert (bool(record.choices), len(record.trials) > 8) == (is_kept, True)
    assert builder().is_current(program._engine)
    assert len(loads) == 1
    assert_right(program, graph, (256, 96))


def test_an_incumbent_that_is_wrong_goes_however_fast_it_is(cache, monkeypatch):
    graph, honest = linear("f32", rows=256), printer.source
    first = propose(heaviest(graph), builder().scheduler).schedule

    def source(nest, *others):
        fault = "y0[0] += 1;" * (nest.schedule.label == first.label)
        return honest(nest, *others).replace("return OK;", f"{fault} return OK;")

    monkeypatch.setattr(printer, "source", source)
    monkeypatch.setattr(heuristics, "PATIENCE", 1)
    whole_program(monkeypatch, 2)
    with pytest.warns(snell.MiscompileWarning, match="wrong"):
        program = graph.compile(budget=60)
    assert_right(program, graph, (256, 96))


@pytest.mark.parametrize(
    "device", [pytest.param(CUDA, marks=pytest.mark.cuda), on_webgpu("webgpu")]
)
def test_a_gpu_takes_its_winners_without_loading_its_weights_again(cache, monkeypatch, device):
    own, loads, honest = builder(device), [], GpuEngine._load_weights
    script(monkeypatch, lambda x: 1.0 + (x == propose(x.kernel, own.scheduler).schedule), 1)
    whole_program(monkeypatch, 0.9)
    monkeypatch.setattr(search_heuristics, "WORTH_SEARCHING", 0)
    monkeypatch.setattr(GpuEngine, "_load_weights", lambda *x: loads.append(honest(*x)))
    program = (graph := linear("f32", rows=64)).compile(device=device, budget=600)
    assert own.records.get(heaviest(graph, device).record).choices
    assert (len(loads), own.is_current(program._engine)) == (1, True)
    assert_right(program, graph, (64, 96))


def test_each_bucket_has_its_own_verdict(cache, monkeypatch):
    script(monkeypatch, anything_but_the_first)
    monkeypatch.setattr(turns, "in_turns", lambda _, x, __: [1, 2 if x["main"]["m"] > 16 else 0.5])
    graph = linear("f32", 512, 512)
    graph.compile(budget=600)
    large, small = (builder().records.get(heaviest(graph, bucket=n).record) for n in (0, 1))
    assert small.choices
    assert large.trials
    assert not large.choices


def test_the_turns_leave_no_trace_in_the_state(cache, monkeypatch):
    script(monkeypatch, anything_but_the_first)
    monkeypatch.setattr(turns, "MOST_TURNS", 3)
    graph = snell.Graph()
    total, x = graph.state("total", np.ones((128, 128), np.float32)), graph.input("x", (128, 128))
    graph.update(total, total + x @ x)
    assert (graph.compile(budget=600).state["total"] == 1).all()


@pytest.mark.parametrize(("ratio", "is_kept"), [(0.9, True), (1.1, False)])
def test_a_plan_that_wins_after_a_little_tuning_is_taken(cache, monkeypatch, ratio, is_kept):
    """Untuned, the two passes are a little slower than the one."""
    graph = snell.Graph()
    graph.output("y", graph.input("x", (64, 32000)).logsumexp(-1))
    (first,) = executable(graph).tunable

    def clock(schedule):
        if schedule.kernel == first:
            return 1.0
        is_heavy = any(x.shape[-1] == 32000 for x in schedule.kernel.reads)
        return is_heavy * {2.0: 1.05, 1.0: 0.2}[anything_but_the_first(schedule)] + 1e-6

    script(monkeypatch, clock)
    whole_program(monkeypatch, ratio)
    monkeypatch.setattr(heuristics, "PLAN_DOUBT", 10)
    program = graph.compile(budget=600)
    assert (first not in program._engine.executable.kernels) == is_kept
    assert (first not in executable(graph).kernels) == is_kept
    assert_right(program, graph, (64, 32000))


@pytest.mark.parametrize("device", ["cpu", on_webgpu("webgpu")])
@pytest.mark.parametrize("dim", [0, 1])
def test_a_plan_may_lay_its_values_out_along_any_dim(cache, dim, device):
    graph, own = two_layers(), builder(device)
    compilation = Compilation({"main": graph._function()}, own.scheduler, own.records)
    (plans,) = compilation.program.region_plans.values()
    names = [name for name in plans.first.space if name.startswith("layout of")]
    own.records.put(plans.key, Record(dict.fromkeys(names, f"dim {dim} last")))
    read = [x for kernel in calls(graph, device) for x in kernel.reads if len(x.shape) == 3]
    assert dim in [x.layout.digits[-1][0] for x in read]
    assert_right(graph.compile(device=device), graph, (3, 40, 96))


def test_another_cut_of_the_regions_is_raced_and_followed(cache, monkeypatch):
    script(monkeypatch, lambda _: 1.0, patience=0)
    whole_program(monkeypatch, 0.5)
    monkeypatch.setattr(heuristics, "PLAN_PATIENCE", 0)
    graph = snell.Graph()
    x, w = graph.input("x", (32, 64)), graph.weight("w", normal(64, 64) / 16)
    for _ in range(3):
        x = x + (x @ w).relu() @ w
    graph.output("y", x)
    before = len(graph.compile().explain().phases[0].regions)
    assert graph.compile(budget=600)._engine.executable.rivals == {REGION_CUTS: CUTS[1]}
    program = graph.compile()
    assert len(program._engine.executable.plans) == 2 <= before  # one region's, and the cuts'
    assert program._engine.executable.rivals == {REGION_CUTS: CUTS[1]}
    assert_right(program, graph, (32, 64))


def test_a_tiny_graph_is_not_searched(monkeypatch):
    monkeypatch.setattr(bench.Bench, "start", lambda _: pytest.fail("a worker was started"))
    assert snell.jit(lambda x: x + 1, budget=600)(np.ones(3, np.float32)).tolist() == [2, 2, 2]


@pytest.mark.slow
def test_searching_real_kernels_keeps_the_answer(cache):
    graph = cached_attention(context=600, kv_dtype=snell.f32)
    arrays = {
        name: normal(heads, 23, 32, seed=heads)
        for name, heads in zip("qkv", (6, 2, 2), strict=True)
    }
    got, expected = (
        graph.compile(**options)(positions=np.arange(23, dtype=np.int32), **arrays)["y"]
        for options in ({"budget": 20}, {"device": "reference"})
    )
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)
    assert any(builder().records.get(x.record).trials for x in executable(graph).tunable)
