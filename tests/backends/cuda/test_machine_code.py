"""What NVRTC makes of the kernels. None of this needs a GPU."""

import random
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import pytest
from support.cases.ops import CASES
from support.compiling import builder, calls, executable, heaviest
from support.gpu import attention, llama_3_8b, matmul
from support.random_graphs import random_candidate, random_graph

import snell
from snell.backends.cuda import nvrtc, printer
from snell.backends.cuda.engine import launches
from snell.backends.cuda.targets import EXAMPLES
from snell.compiler.pipeline import compile_functions
from snell.compiler.search.candidates import propose
from snell.ir import dtypes
from snell.schedulers.gpu.scheduler import GpuScheduler


def compiled(groups, architecture):
    texts = dict.fromkeys(printer.source(group) for group in groups)
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda text: nvrtc.compile_kernel(text, architecture), texts))


def scheduler(architecture):
    return GpuScheduler(EXAMPLES[architecture].hardware())


def first_part(kernel, architecture):
    return printer.part(propose(kernel, scheduler(architecture)).schedule)


def disassembly(kernel, architecture, folder):
    program = shutil.which("nvdisasm") or next(
        x.locate() for x in metadata.files("nvidia-cuda-nvdisasm") if x.stem == "nvdisasm"
    )
    (made,) = compiled([[first_part(kernel, architecture)]], architecture)
    assert made.spilled_bytes == 0
    assert "serialized" not in made.log  # as ptxas does to wgmma that it can't overlap
    (folder / "kernel.cubin").write_bytes(made.image)
    return subprocess.check_output([program, "-c", folder / "kernel.cubin"], text=True)


def llama(quant, layers, architecture):
    function = llama_3_8b(quant, layers)._function()
    program = compile_functions({"main": function}, scheduler(architecture), builder().records)
    return program, {kernel: first_part(kernel, architecture) for kernel in program.kernels}


@pytest.mark.parametrize("architecture", EXAMPLES)
@pytest.mark.parametrize(
    "graph", [matmul(4096, 4096, 4096), attention(32, 4096, 128)], ids=["matmul", "attention"]
)
def test_the_first_choice_runs_on_tensor_cores(graph, architecture, tmp_path):
    text = disassembly(heaviest(graph, f"cuda:emulated:{architecture}"), architecture, tmp_path)
    wanted = ["HGMMA", "UTMALDG"] if architecture == "sm_90a" else ["HMMA", "LDSM", "LDGSTS"]
    assert [word for word in wanted if word not in text] == []
    assert not re.search(r"\b(LDL|STL)", text)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", EXAMPLES)
@pytest.mark.parametrize("quant", ["q8_0", "q4_0", "bf16", "f32"])
def test_every_kernel_of_llama_3_8b_compiles_with_no_spills(quant, architecture):
    program, parts = llama(quant, 2, architecture)
    entries = [program.entries["main"], *(x.entry for x in program.preparations)]
    groups = (
        x for entry in entries for bucket in entry.assemblies for x in launches(bucket, parts)
    )
    made = compiled(([parts[call.kernel] for call in x] for x in groups), architecture)
    assert len(made) > 20
    decode = launches(program.entries["main"].assemblies[-1], parts)
    # Beside the layers: the page, the embedding, the head, two for the largest logit, two to draw.
    assert len(decode) <= 2 * 7 + 7
    assert [x.log for x in made if x.spilled_bytes or " 0 bytes stack frame" not in x.log] == []
    assert not any(x.scratch_bytes for x in parts.values())


@pytest.mark.slow
@pytest.mark.parametrize("architecture", EXAMPLES)
def test_llama_3_8b_decodes_in_seven_launches_a_layer_and_prefills_on_tensor_cores(
    architecture, tmp_path
):
    program, parts = llama("q8_0", 4, architecture)
    prefill, _, decode = program.entries["main"].assemblies
    kernels = [tuple(call.kernel for call in x) for x in launches(decode, parts)]
    starts = [n for n, x in enumerate(kernels) if x == kernels[len(kernels) // 2]]
    assert len(starts) >= 3
    assert starts[1] - starts[0] <= 7

    def text(kernels):
        return "".join(disassembly(x, architecture, tmp_path) for x in dict.fromkeys(kernels))

    streaming = text(x for group in kernels[starts[0] : starts[1]] for x in group)
    assert "IDP.4A" in streaming
    assert re.search("UBLKCP" if architecture == "sm_90a" else r"LDG\.E\.\S*128", streaming)
    layer = (x for group in kernels[starts[0] : starts[1]] for x in group)
    assert all(parts[x].blocks >= 32 for x in layer if x.reductions)
    heavy = text(x.kernel for wave in prefill.waves for x in wave if parts[x.kernel].uses_matrices)
    assert "IMMA" in heavy
    assert ("HGMMA" if architecture == "sm_90a" else "HMMA") in heavy


@pytest.mark.parametrize("share", [20, pytest.param(1, marks=pytest.mark.slow)])
def test_the_op_cases_compile(share):
    for name in list(CASES)[::share]:
        graph, case = snell.Graph(), CASES[name]
        inputs = (
            graph.input(f"x{n}", x.shape, dtypes.from_numpy(x.dtype))
            for n, x in enumerate(case.arguments)
        )
        results = case.function(snell, *inputs)
        for n, result in enumerate(results if isinstance(results, tuple | list) else [results]):
            for m, part in enumerate(result if isinstance(result, tuple | list) else [result]):
                graph.output(f"y{n}.{m}", part)
        kernels = executable(graph, "cuda:emulated").kernels
        assert all(
            x.image for x in compiled(([first_part(x, "sm_90a")] for x in kernels), "sm_90a")
        )


@pytest.mark.parametrize("examples", [2, pytest.param(100, marks=pytest.mark.slow)])
def test_random_candidates_compile(examples):
    for rng in map(random.Random, range(examples)):
        name = rng.choice(list(EXAMPLES))
        kernels = calls(random_graph(rng).graph, f"cuda:emulated:{name}")
        found = (random_candidate(x, scheduler(name), rng) for x in kernels)
        assert all(x.image for x in compiled(([printer.part(x.schedule)] for x in found), name))
