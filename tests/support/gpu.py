"""Graphs for the GPU's tests, and ways to run one schedule of a kernel."""

import math

import snell
from snell import nn
from snell.compiler.search.candidates import propose
from snell.llm import synthetic
from support.compiling import builder, heaviest, normal


def matmul(m, n, k, dtypes=(snell.bf16, snell.bf16), turned=(False, False)):
    """A size that is a pair is symbolic, with those bounds."""
    graph = snell.Graph()
    m, n, k = (
        graph.dim(name, min=x[0], max=x[1]) if isinstance(x, tuple) else x
        for name, x in zip("mnk", (m, n, k), strict=True)
    )
    a, b = (
        graph.input(name, shape[::-1], dtype).T if turn else graph.input(name, shape, dtype)
        for name, shape, dtype, turn in zip("ab", ((m, k), (k, n)), dtypes, turned, strict=True)
    )
    if dtypes[0].is_float:
        graph.output("y", a.float() @ b.float())
    else:
        graph.output("y", (a.int()[:, :, None] * b.int()).sum(1, dtype=snell.i32))
    return graph


def attention(heads, length, features, dtype=snell.bf16):
    graph = snell.Graph()
    q, k, v = (graph.input(name, (heads, length, features), dtype) for name in "qkv")
    places = snell.arange(length)
    scores = snell.where(places <= places[:, None], q @ k.mT * features**-0.5, -math.inf)
    graph.output("y", scores.softmax(-1) @ v)
    return graph


def quantised(quant, rows, inputs=256, outputs=96):
    graph = snell.Graph()
    weight = nn.quantise(graph.weight("w", normal(outputs, inputs)), quant)
    graph.output("y", nn.Linear(weight)(graph.input("x", (rows, inputs))))
    return graph


def llama_3_8b(quant, layers):
    return synthetic.graph(synthetic.LLAMA_3_8B | {"num_hidden_layers": layers}, quant)


def schedule_of(graph, device, **options):
    """The heaviest kernel, with each decision that begins with one of these words so taken."""
    kernel, scheduler, taken = heaviest(graph, device), builder(device).scheduler, {}
    for _ in range(len(options) + 1):  # a decision may open others
        candidate = propose(kernel, scheduler, taken)
        taken = {x: str(options[x.split()[0]]) for x in candidate.space if x.split()[0] in options}
    return candidate.schedule


def instructions(schedule):
    rows = (
        x.product.row if x.product else x.instruction and x.instruction[0] for x in schedule.stages
    )
    return {row.name.partition("/")[0] for row in rows if row}
