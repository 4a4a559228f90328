"""The search on a GPU: what it may try, what it records, and what a bad candidate can harm."""

import math
from dataclasses import replace

import numpy as np
import pytest
from support.compiling import builder, calls, executable, normal, problems
from support.devices import CUDA, IS_EMULATED
from support.gpu import matmul, schedule_of

import snell
from snell.backends.cuda import printer
from snell.compiler.search.candidates import propose
from snell.compiler.search.records import Record
from snell.store.cache import Cache
from snell.tuning.bench import Bench
from snell.tuning.machine import Machine
from snell.tuning.records import Records

pytestmark = pytest.mark.cuda


def require_library():
    if not builder(CUDA).hardware.libraries:
        pytest.skip("cuBLASLt isn't installed")


@pytest.mark.slow
def test_a_search_keeps_the_answer_and_records_it_for_this_device_alone(cache):
    graph, a, b = matmul(256, 128, 256, (snell.f32,) * 2), normal(256, 256), normal(256, 128)
    program = graph.compile(device=CUDA, budget=20)
    np.testing.assert_allclose(program(a=a, b=b)["y"], a.astype(float) @ b, atol=1e-3)
    (kernel,), own = executable(graph, CUDA).tunable, builder(CUDA).records
    assert len(own.get(kernel.record).trials) > 2
    (folder,) = (cache / "records").iterdir()
    assert folder.name.startswith("emulated-" if IS_EMULATED else "cuda-")

    own.put(kernel.record, Record({"tile": "anything"}))
    kind, other = ("emulated", "cuda") if IS_EMULATED else ("cuda", "emulated")
    for name, borrows in [
        ("avx2", False),
        (f"{other}-sm90", False),
        (f"{kind}-sm1", True),
    ]:
        assert (
            bool(Records(Cache(cache), Machine(name, 227, 132), "").get(kernel.record).choices)
            == borrows
        )


def test_a_candidate_that_faults_is_reported_and_harms_nothing(cache, monkeypatch):
    graph, honest = matmul(64, 64, 64), printer.source
    program, good = graph.compile(device=CUDA), schedule_of(graph, CUDA)
    bad = schedule_of(graph, CUDA, instruction="patches")

    def planted(parts):
        wild = "store(y0 + (1LL << 40), 0);" * (parts[0].name == printer.part(bad).name)
        return honest(parts).replace("await_earlier();", f"await_earlier(); {wild}")

    monkeypatch.setattr(printer, "source", planted)
    reported = pytest.warns(snell.MiscompileWarning, match="CUDA_ERROR")
    with Bench(builder(CUDA), cold=False) as bench, reported:
        seconds = bench.measure([bad, good])
    assert seconds[0] == math.inf > seconds[1] > 0
    ones = np.ones((64, 64), snell.bf16.numpy)
    assert (program(a=ones, b=ones)["y"] == 64).all()


def test_a_candidate_that_spills_is_dropped_unrun(cache, monkeypatch):
    own, graph = builder(CUDA), matmul(64, 64, 64)
    honest = own.compile
    log = "8 bytes stack frame, 8 bytes spill stores, 8 bytes spill loads"
    monkeypatch.setattr(own, "compile", lambda text: replace(honest(text), log=log))
    monkeypatch.setattr(Bench, "start", lambda _: pytest.fail("it was run"))
    with Bench(own, cold=False) as bench:
        assert bench.measure([schedule_of(graph, CUDA, instruction="patches")]) == [math.inf]


@pytest.mark.parametrize(
    "turned", [(False, False), (False, True), (True, False), (True, True)], ids=str
)
@pytest.mark.parametrize("dtype", [snell.f32, snell.bf16], ids=str)
def test_the_library_computes_the_products_that_it_is_offered(dtype, turned):
    require_library()
    schedule = schedule_of(matmul(40, 24, 56, (dtype, dtype), turned), CUDA, library="cublaslt")
    assert schedule.library
    assert problems([schedule], CUDA) == [None]


def test_explain_says_when_the_library_won(cache, monkeypatch):
    require_library()
    graph, own = snell.Graph(), builder(CUDA)
    a, b = graph.input("a", (3, 40, 56), snell.f16), graph.input("b", (3, 56, 24), snell.f16)
    graph.output("y", a @ b)
    (kernel,) = calls(graph, CUDA)
    assert not propose(kernel, own.scheduler).schedule.library
    own.records.put(kernel.record, Record({"library": "cublaslt"}))
    program = graph.compile(device=CUDA)
    for seed in range(2):
        a, b = (
            np.round(normal(*x, seed=seed, dtype=np.float16)) for x in ((3, 40, 56), (3, 56, 24))
        )
        np.testing.assert_array_equal(program(a=a, b=b)["y"], a @ b)
    report = program.explain()
    assert report.kernels[0].library == "cublaslt"
    assert "cublaslt won" in report.text(source=True)
    assert "cublaslt" in report.html()
    monkeypatch.setenv("SNELL_LIBRARIES", "0")
    assert graph.compile(device=CUDA).explain().kernels[0].library is None


def test_the_library_is_not_offered_what_is_more_than_a_product():
    graph = snell.Graph()
    a, b = graph.input("a", (40, 56)), graph.input("b", (56, 24))
    graph.output("y", (a @ b).relu())
    for other in (graph, matmul((17, 40), 24, 56), matmul(40, 24, 56, (snell.f32, snell.bf16))):
        assert not schedule_of(other, CUDA, library="cublaslt").library
