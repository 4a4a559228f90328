"""The search may take any of its options together, so each mix is either right or illegal."""

import contextlib
import random

import numpy as np
import pytest
import torch
from support import compiling, tiny_llama
from support.compiling import normal
from support.devices import CUDA, on_webgpu
from support.random_graphs import is_sane, random_candidate

import snell
from snell import nn
from snell.compiler.decisions import IllegalError
from snell.compiler.search.candidates import propose
from snell.compiler.search.records import Record
from snell.llm import synthetic

DEVICES = ["cpu", pytest.param(CUDA, marks=pytest.mark.cuda), on_webgpu("webgpu")]
GATHERS = {
    "rows": ((48,), lambda x, table, index: x @ table[index]),
    "columns": ((40,), lambda x, table, index: x @ table[:48][:, index]),
    "pages": ((3,), lambda x, table, index: x @ table.reshape(4, 16, 64)[index].flatten(0, 1)),
    "elements": ((48, 40), lambda x, table, index: x @ table.flatten()[index]),
    "transposed": ((40, 48), lambda x, table, index: x @ table.flatten()[index].T),
    "index as a factor": ((48, 40), lambda x, table, index: x @ (table.flatten()[index] * index)),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", GATHERS)
def test_a_gathered_product_is_right_when_every_copy_is_chosen(cache, case, device):
    (shape, product), graph = GATHERS[case], snell.Graph()
    index = np.random.default_rng(0).integers(0, 4, shape, np.int32)
    inputs = {"x": normal(64, 48), "table": normal(64, 64, seed=1), "index": index}
    tensors = (
        graph.input(name, x.shape, snell.i32 if x is index else snell.f32)
        for name, x in inputs.items()
    )
    graph.output("y", product(*tensors))
    own = compiling.builder(device)
    for kernel in compiling.calls(graph, device):
        copies = {x: "True" for x in propose(kernel, own.scheduler).space if x.startswith("copy")}
        own.records.put(kernel.record, Record(propose(kernel, own.scheduler, copies).choices))
    expected = product(*map(torch.from_numpy, inputs.values()))
    found = graph.compile(device=device, budget=0)(**inputs)["y"]
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


SLOW_SHUFFLES = [
    pytest.param(seed, device, marks=[pytest.mark.slow, *marks])
    for device, marks in (("cpu", ()), (CUDA, [pytest.mark.cuda]), ("webgpu", [pytest.mark.webgpu]))
    for seed in (1, 2)
]


def _pooled(x):
    return x((3, 37, 4)).amax(1) + x((3, 21, 4)).sum(1)


FAMILIES = {
    "matmul": lambda x: x((45, 70)) @ x((70, 52)),
    "tiny matmuls": lambda x: x((900, 4, 4)) @ x((900, 4, 4)),
    "convolution": lambda x: x((1, 6, 19, 19)).conv2d(x((20, 6, 3, 3)), stride=2, padding=1).relu(),
    "norm": lambda x: x((130, 200)).softmax(-1),
    "transposed sum": lambda x: x((150, 90)).T + x((90, 150)),
    "pools": _pooled,
}


@pytest.mark.parametrize(("seed", "device"), [(0, "cpu"), *SLOW_SHUFFLES])
@pytest.mark.parametrize("family", FAMILIES)
def test_options_in_a_shuffled_order_give_right_kernels(family, seed, device):
    graph, names, schedules = snell.Graph(), iter("abcd"), []
    graph.output("y", FAMILIES[family](lambda shape: graph.input(next(names), shape)))
    kernel, own = compiling.heaviest(graph, device), compiling.builder(device)
    for number in range(100):
        with contextlib.suppress(IllegalError):
            schedule = propose(kernel, own.scheduler, shuffled=seed + number / 100).schedule
            is_quick = own.compile_seconds(schedule) < 0.1 and is_sane(schedule, own.scheduler)
            schedules += [schedule] * is_quick
        if len(schedules) == 4:
            break
    assert compiling.problems(schedules, device) == [None] * 4


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "nbytes"), [("Q3_K", 110), ("Q5_K", 176), ("IQ4_XS", 136)])
def test_any_options_unpack_a_block_type_rightly(kind, nbytes):
    graph, raw = snell.Graph(), np.random.default_rng(0).integers(0, 60, (40, nbytes), np.uint8)
    layer = nn.Linear(nn.from_gguf(graph.weight("w", raw), kind))
    graph.output("y", layer(graph.input("x", (graph.dim("rows", max=50), 256))))
    kernel, own, rng = compiling.heaviest(graph), compiling.builder(), random.Random(0)
    drawn = (random_candidate(kernel, own.scheduler, rng).schedule for _ in range(30))
    schedules = [x for x in drawn if own.compile_seconds(x) < 0.4 and is_sane(x, own.scheduler)]
    assert len(schedules) > 5 and not any(compiling.problems(schedules))


@pytest.mark.parametrize("device", DEVICES[:2])
def test_orders_places_and_the_axes_of_tasks_are_decisions(device):
    graph = snell.Graph()
    q, k = (graph.input(name, (3, 1024, 128)) for name in "qk")
    graph.output("y", (q @ k.mT).softmax(-1) @ k)
    kernel, scheduler = compiling.heaviest(graph, device), compiling.builder(device).scheduler
    first = propose(kernel, scheduler)
    for kind in ("loop 1 of tasks", "place of", "k in a task" if device == "cpu" else "axes of"):
        others = set()
        for name in (x for x in first.space if x.startswith(kind)):
            for option in first.space[name].ranked[1:]:
                with contextlib.suppress(IllegalError):
                    others.add(propose(kernel, scheduler, {name: option}).label)
        assert others - {first.label}, kind


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", tiny_llama.AWKWARD)
def test_any_options_give_a_schedule_of_a_language_models_kernels(family, device):
    settings = tiny_llama.SETTINGS | tiny_llama.AWKWARD[family] | {"model_type": family}
    scheduler, rng = compiling.builder(device).scheduler, random.Random(0)
    for kernel in compiling.calls(synthetic.graph(settings, "q8_0"), device):
        for _ in range(10):
            random_candidate(kernel, scheduler, rng).schedule.verify()
