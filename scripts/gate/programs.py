"""The gate's programs, in the public API. Between them they use each rule and rewrite."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

import snell
from snell import nn
from snell.autograd import grad
from snell.llm import synthetic

PROGRAMS: dict[str, Callable[[], snell.Graph]] = {}
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 8192,
    "max_position_embeddings": 2048,
}


def program(function):
    """Registers a function that takes a graph, and gives its one output."""

    def build():
        graph = snell.Graph()
        graph.output("y", function(graph))
        return graph

    PROGRAMS[function.__name__] = build
    return function


def weight(graph, name, *shape, dtype=np.float32):
    return graph.weight(name, np.ones(shape, dtype))


def linear(quant, rows):
    graph = snell.Graph()
    x, w = graph.input("x", (rows, 1024)), weight(graph, "w", 768, 1024)
    graph.output("y", nn.Linear(nn.quantise(w, quant))(x))
    return graph


PROGRAMS["q4_0 prefill"] = partial(linear, "q4_0", 128)
PROGRAMS["q4_0 decode"] = partial(linear, "q4_0", 1)
PROGRAMS["llama"] = partial(synthetic.graph, LLAMA, "q8_0")


@program
def matmul(graph):
    x = graph.input("x", (graph.dim("s", max=512), 576))
    return (x @ weight(graph, "w", 1536, 576).T).relu()


@program
def half_matmul(graph):
    return graph.input("a", (1024, 1024), snell.f16) @ graph.input("b", (1024, 1024), snell.f16)


@program
def transposed_matmul(graph):
    return graph.input("a", (2048, 1024)).T @ graph.input("b", (2048, 768))


@program
def thin_matmul(graph):
    return graph.input("a", (3, 2048)) @ graph.input("b", (2048, 2048))


@program
def matrix_vector(graph):
    return graph.input("a", (2048, 2048)) @ graph.input("b", (2048,))


@program
def matrix_chain(graph):
    a, b = graph.input("a", (512, 16)), graph.input("b", (16, 512))
    return a @ b @ graph.input("c", (512, 8))


@program
def contraction(graph):
    return snell.einsum("abk,kcb->ca", graph.input("a", (60, 7, 33)), graph.input("b", (33, 70, 7)))


@program
def convolutions(graph):
    x = graph.input("x", (1, 3, 56, 56)).conv2d(weight(graph, "stem", 32, 3, 3, 3), padding=1)
    x = x.relu().max_pool2d(2)
    y = x.conv2d(weight(graph, "depthwise", 32, 1, 3, 3), padding=1, groups=32).relu()
    y = y.conv2d(weight(graph, "full", 32, 32, 3, 3), padding=1)
    return (x + y).relu().mean((2, 3))


def attention(q, k, v, window=math.inf):
    behind = snell.arange(q.shape[-2])[:, None] - snell.arange(k.shape[-2])
    visible = behind >= 0 if window == math.inf else (behind >= 0) & (behind < window)
    return snell.where(visible, q @ k.mT / 8, -math.inf).softmax(-1) @ v


@program
def windowed_attention(graph):
    return attention(*(graph.input(name, (4, 1024, 64)) for name in "qkv"), window=200)


@program
def packed_documents(graph):
    q, k, v = (graph.input(name, (16, 2048, 64)) for name in "qkv")
    document = graph.input("document", (2048,), snell.i32)
    return snell.where(document[:, None] == document, q @ k.mT, -math.inf).softmax(-1) @ v


@program
def half_attention(graph):
    return attention(*(graph.input(name, (8, 1024, 64), snell.bf16) for name in "qkv"))


@program
def long_decode(graph):
    k, v = (graph.input(name, (16384, 64)) for name in "kv")
    return (graph.input("q", (1, 64)) @ k.T).softmax(-1) @ v


@program
def attention_gradient(graph):
    q, k, v = (graph.input(name, (1, 8192, 32)) for name in "qkv")
    return grad(attention(q, k, v).square().sum(), {"q": q})["q"]


@program
def encoder_block(graph):
    x = graph.input("x", (128, 256))
    hidden = (x.layer_norm((256,)) @ weight(graph, "up", 1024, 256).T).gelu()
    heads = (x + hidden @ weight(graph, "down", 256, 1024).T).reshape(128, 8, 32).transpose(0, 1)
    return (heads @ heads.mT).softmax(-1).sum(0)


@program
def cross_entropy(graph):
    return graph.input("x", (64, 32000)).cross_entropy(graph.input("labels", (64,), snell.i64))


@program
def scaled_norm(graph):
    x = graph.input("x", (64, 8192))
    largest = x.abs().amax(-1, keepdim=True)
    return (x / largest).square().sum(-1).sqrt() * largest[:, 0]


@program
def long_sum(graph):
    return graph.input("x", (40, 300, 500)).mean()


@program
def normalised_again(graph):
    x = graph.input("x", (96, 96))
    for step in range(6):
        x = x.softmax(step % 2)
    return x


@program
def moves(graph):
    x, index = graph.input("x", (300, 200)), graph.input("index", (300,), snell.i32)
    joined = snell.cat([x[index].T, x.cumsum(0).T], 0).reshape(300, 400)
    return joined.index_add(0, index, joined.sin())


@program
def running_state(graph):
    x, total = graph.input("x", (64, 512)), graph.state("total", np.zeros(512, np.float32))
    graph.update(total, total + x.sum(0))
    return x - total
