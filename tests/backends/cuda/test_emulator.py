"""The emulator catches faults that are planted in real kernels, which a GPU might let by."""

import re
from dataclasses import replace

import pytest
from support.compiling import builder, problems
from support.gpu import matmul, quantised, schedule_of

import snell
from snell.backends.cuda import opening, printer, targets
from snell.schedulers.gpu.hardware import Fragment
from snell.store.cache import Cache

AMPERE, HOPPER = "cuda:emulated:sm_80", "cuda:emulated"
PRODUCT = 128, 64, 512


def fault(monkeypatch, device, pattern, replacement, graph=None, **choices):
    """What becomes of a kernel, by default a matmul, whose text is changed."""
    schedule, honest = schedule_of(graph or matmul(*PRODUCT), device, **choices), printer.source
    assert problems([schedule], device) == [None]

    def planted(parts):
        text, count = re.subn(pattern, replacement, honest(parts))
        assert count
        return text

    monkeypatch.setattr(printer, "source", planted)
    try:
        return problems([schedule], device)[0]
    except snell.DeviceError as error:
        return str(error)


@pytest.mark.parametrize(
    ("device", "pattern", "replacement", "choices", "cause"),
    [
        (AMPERE, r"barrier\(\);", "", {}, "misses a (barrier|wait)"),
        (AMPERE, r"barrier\(\);", "", {"slots": 0}, "misses a barrier"),
        (
            AMPERE,
            r"barrier\(\);",
            "if (thread < 32) barrier();",
            {"slots": 0},
            "misses a barrier|waits for ever",
        ),
        (AMPERE, r"await_copies<\d>\(\);", "", {}, "misses a wait: it reads"),
        (AMPERE, r"await_copies<2>", "await_copies<3>", {"slots": 4}, "misses a wait: it reads"),
        (HOPPER, r"await_counter\(.*;", "", {}, "misses a wait"),
        (HOPPER, r"await_products<1>", "await_products<2>", {}, "while a wgmma or a bulk store"),
        (HOPPER, r"await_products<0>\(\), ", "", {}, "ends while a wgmma"),
        (
            HOPPER,
            r"expect_bytes\((.*), \d+\)",
            r"expect_bytes(\1, 16)",
            {},
            "waits for ever at an mbarrier",
        ),
        (HOPPER, r"publish\(\), ", "", {"bulk": False}, "misses a fence"),
        (HOPPER, r"publish\(\), ", "", {"instruction": "mma_bf16"}, "fence: a bulk copy writes"),
        (HOPPER, r"publish\(\), ", "", {"stores": True}, "misses a fence: a bulk store reads"),
        (HOPPER, r"commit_stores\(\);", "", {"stores": True}, "ends while a wgmma or a bulk"),
        (HOPPER, r"await_products<1>", "await_products<2>", {"producers": 128}, "while a wgmma"),
        (HOPPER, r"release\(.*;", "", {"producers": 128}, "waits for ever at an mbarrier"),
        (HOPPER, r", begin_products\(\)", "", {}, "no wgmma.fence"),
        (AMPERE, r">\(y0 \+", ">(y0 + 4096 +", {}, "overruns: it writes"),
        (AMPERE, r", x0 \+", ", x0 + 64 +", {}, "overruns: it reads"),
        (AMPERE, r", x0 \+", ", x0 + 1 +", {}, "isn't aligned"),
        (
            AMPERE,
            r"shared_memory\(\) \+",
            "shared_memory() + 1024 +",
            {},
            "overruns: .* in shared memory",
        ),
        (AMPERE, r"load_matrices<4, 1>", "load_matrices<4, 0>", {}, "values are wrong"),
        (HOPPER, r", 1024, 128\)", ", 1024, 64)", {}, "values are wrong|misses"),
    ],
)
def test_a_planted_fault_is_caught(device, pattern, replacement, choices, cause, monkeypatch):
    assert re.search(cause, fault(monkeypatch, device, pattern, replacement, **choices))


@pytest.mark.parametrize(
    "wrong",
    [
        {"a": Fragment("k1 k2 m0 m1 m2", "k0 k3 m3")},
        {"b": Fragment("k1 k2 n1 n0 n2", "k0 k3")},
        {"c": Fragment("n1 n2 m0 m1 m2", "m3 n0")},
    ],
    ids=["a", "b", "c"],
)
def test_a_wrong_fragment_layout_in_the_table_is_caught(wrong, monkeypatch, cache):
    rows = tuple(replace(x, **wrong) if x.name == "mma_bf16" else x for x in targets._MMA)
    monkeypatch.setattr(targets, "_MMA", rows)
    (problem,) = problems([schedule_of(matmul(*PRODUCT, turned=(False, True)), AMPERE)], AMPERE)
    assert "values are wrong" in problem


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [(r"publish\(\), ", "misses a fence"), (r"await_counter\(.*;", "misses a wait")],
)
def test_a_fault_in_a_ring_of_weights_is_caught(pattern, cause, monkeypatch):
    graph = quantised("q8_0", 1, 512, 4480)
    assert cause in fault(monkeypatch, HOPPER, pattern, "", graph, prefetch=36 << 10)


@pytest.mark.parametrize(
    ("old", "new"), [("await_earlier();", ""), (" = load(", " = constant(")], ids=["wait", "load"]
)
def test_a_kernel_that_starts_early_must_wait_for_the_one_ahead(old, new, monkeypatch, cache):
    honest = printer.source
    monkeypatch.setattr(printer, "source", lambda x: honest(x).replace(old, new))
    graph = snell.Graph()
    x = graph.input("x", (64,))
    graph.output("y", x.cumsum(0).flip(0))
    with pytest.raises(snell.DeviceError, match="kernel ahead"):
        graph.compile(device=HOPPER)(x=[1.0] * 64)


def test_it_takes_the_text_that_a_gpu_would():
    own = builder(HOPPER)
    real = replace(own.device.target, model="NVIDIA H100 80GB HBM3").hardware()
    assert replace(real, name="", libraries=()) == replace(own.hardware, name="", libraries=())


def test_two_copies_of_it_can_take_turns_with_one_kernel(monkeypatch, tmp_path):
    """Each cache has a copy of its own, and architectures often share a kernel's text."""
    monkeypatch.setattr(opening, "_devices", {})
    for name in ("sm_80", "sm_89"):
        opening.open_device(f"cuda:emulated:{name}", Cache(tmp_path / name))
    graph = snell.Graph()
    graph.output("y", graph.input("x", (999,)).sum())
    first, second = (graph.compile(device=f"cuda:emulated:{x}") for x in ("sm_80", "sm_89"))
    assert [x(x=[1.0] * 999)["y"] for x in (first, second, first)] == [999] * 3
