"""Trains a small GPT on the bytes of a text file, and lets it write. A stopped run resumes."""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import progress

import snell
from snell import checkpoint, nn, optim

BYTES, SAVE_EVERY = 256, 100


class Size(NamedTuple):
    layers: int = 4
    width: int = 128
    heads: int = 4
    context: int = 128
    batch: int = 16
    dropout: float = 0.0


def network(p, size, tokens):
    x = nn.Embedding.new(p, "bytes", BYTES, size.width, std=0.02)(tokens)
    x = x + p.normal("places", (size.context, size.width), std=0.02)
    for n in range(size.layers):
        form = size.width, size.heads, 4 * size.width, size.dropout, "gelu"
        layer = nn.TransformerEncoderLayer.new(p, f"layers.{n}", *form, norm_first=True)
        x = layer(x, is_causal=True)
    return nn.Linear.new(p, "head", size.width, BYTES)(nn.LayerNorm.new(p, "norm", size.width)(x))


def training(size, lr, **first):
    """Each call is a whole step: the forward pass, the backward pass and the update."""
    p = nn.Parameters(graph := snell.Graph(), **first)
    text = graph.input("text", (size.batch, size.context + 1), snell.i64)
    loss = network(p, size, text[:, :-1]).flatten(0, 1).cross_entropy(text[:, 1:].flatten())
    optim.AdamW(p, lr).minimise(loss, max_norm=1)
    graph.output("loss", loss)
    return graph


def writing(size, **first):
    p = nn.Parameters(graph := snell.Graph(), training=False, **first)
    logits = network(p, size, graph.input("text", (size.context,), snell.i64))[-1]
    noise = snell.rand(BYTES, seed=graph.input("seed", (), snell.i64))
    graph.output("byte", (logits / 0.7 - (-noise.log()).log()).argmax())  # Gumbel's trick
    return graph


def batch(text, size, seed):
    starts = np.random.default_rng(seed).integers(len(text) - size.context, size=(size.batch, 1))
    return np.int64(text[starts + np.arange(size.context + 1)])


def main():
    parser = progress.options(__doc__, 1000, "gpt.png")
    parser.add_argument("file", type=Path, help="UTF-8 text")
    parser.add_argument("--checkpoint", type=Path, default="gpt.safetensors")
    parser.add_argument("--dropout", type=float, default=0.0)
    args = parser.parse_args()
    size = Size(dropout=args.dropout)
    text = np.frombuffer(progress.read_text(args.file).encode(), np.uint8)
    if len(text) <= size.context:
        sys.exit(f"{args.file} is too short: it needs more than {size.context} bytes")
    lr = optim.cosine(3e-3, args.steps, warmup=args.steps // 20)
    graphs = {"train": training(size, lr, seed=args.seed), "write": writing(size, seed=args.seed)}
    program = snell.compile(graphs, budget=args.budget)
    if args.checkpoint.exists():
        checkpoint.load(program, args.checkpoint)

    def step(n):
        loss = program["train"](text=batch(text, size, [args.seed, n]))["loss"]
        if (n + 1) % SAVE_EVERY == 0 or n + 1 == args.steps:
            checkpoint.save(program, args.checkpoint)
        return loss

    if steps := range(program.state["optimiser.step"], args.steps):
        progress.plot(progress.watch(steps, step, "loss"), "loss", args.plot)
    written = text[: size.context].tolist()
    for n in range(400):
        written.append(int(program["write"](text=written[-size.context :], seed=n)["byte"]))
    sys.stdout.reconfigure(errors="replace")
    print(bytes(written[size.context :]).decode(errors="replace"))


if __name__ == "__main__":
    try:
        main()
    except snell.SnellError as error:
        sys.exit(str(error))
