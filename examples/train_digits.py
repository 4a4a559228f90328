"""Trains a convolutional network on scikit-learn's 8 by 8 handwritten digits."""

import numpy as np
import progress
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import snell
from snell import nn, optim

BATCH, DROPOUT = 64, 0.25


def network(p, images):
    x = nn.Conv2d.new(p, "conv1", 1, 32, 3, padding=1)(images).relu()
    x = nn.Conv2d.new(p, "conv2", 32, 64, 3, padding=1)(x).relu()
    x = nn.Linear.new(p, "hidden", 64 * 4 * 4, 128)(nn.MaxPool2d(2)(x).flatten(1)).relu()
    return nn.Linear.new(p, "out", 128, 10)(nn.Dropout(p, DROPOUT)(x))


def training(lr, **first):
    """Each call is a whole step: the forward pass, the backward pass and the update."""
    p = nn.Parameters(graph := snell.Graph(), **first)
    logits = network(p, graph.input("images", (BATCH, 1, 8, 8)))
    loss = logits.cross_entropy(graph.input("labels", (BATCH,), snell.i64))
    optim.AdamW(p, lr).minimise(loss)
    graph.output("loss", loss)
    return graph


def guessing(count, **first):
    p = nn.Parameters(graph := snell.Graph(), training=False, **first)
    graph.output("labels", network(p, graph.input("images", (count, 1, 8, 8))).argmax(-1))
    return graph


def main():
    args = progress.options(__doc__, 600, "digits.png").parse_args()
    pixels, labels = load_digits(return_X_y=True)
    images = np.float32(pixels / 16).reshape(-1, 1, 8, 8)
    images, unseen, labels, answers = train_test_split(images, np.int64(labels), random_state=0)
    lr = optim.cosine(3e-3, args.steps, warmup=args.steps // 20)
    graphs = {"train": training(lr, seed=args.seed), "guess": guessing(len(unseen), seed=args.seed)}
    program, rng = snell.compile(graphs, budget=args.budget), np.random.default_rng(args.seed)

    def step(_):
        batch = rng.choice(len(images), BATCH, replace=False)
        return program["train"](images=images[batch], labels=labels[batch])["loss"]

    curve = progress.watch(range(args.steps), step, "loss")
    right = program["guess"](images=unseen)["labels"] == answers
    print(f"Accuracy on {len(right)} held-out images: {right.mean():.1%}")
    progress.plot(curve, "loss", args.plot)


if __name__ == "__main__":
    main()
