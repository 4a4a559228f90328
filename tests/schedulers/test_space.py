"""The search may take any of its options together, so each mix is either right or illegal."""

import random

import numpy as np
import pytest
import torch
from support import compiling, tiny_llama
from support.compiling import normal
from support.devices import CUDA, on_webgpu
from support.random_graphs import random_candidate

import snell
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


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", tiny_llama.AWKWARD)
def test_any_options_give_a_schedule_of_a_language_models_kernels(family, device):
    settings = tiny_llama.SETTINGS | tiny_llama.AWKWARD[family] | {"model_type": family}
    scheduler, rng = compiling.builder(device).scheduler, random.Random(0)
    for kernel in compiling.calls(synthetic.graph(settings, "q8_0"), device):
        for _ in range(10):
            random_candidate(kernel, scheduler, rng).schedule.verify()
