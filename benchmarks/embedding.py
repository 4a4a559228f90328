"""Embeds 1,000 sentences of mixed lengths, beside sentence-transformers, in f32 and with no search.

python benchmarks/embedding.py [MODEL ...]

Each side has its defaults, and the time is from strings to vectors.
"""

import sys
from pathlib import Path

import numpy as np
import timing
import torch
from sentence_transformers import SentenceTransformer

from snell.driver import settings
from snell.tasks import Embedder

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
COUNT = 1000
FEWEST_WORDS, USUAL_WORDS, MOST_WORDS = 3, 18, 120


def sentences(count):
    """Runs of words from the manual. Most are short and a few are long, as in prose."""
    page = Path(__file__).parents[1] / "docs" / "architecture.md"
    words = [x for x in page.read_text(encoding="utf-8").split() if x.strip(".,").isalpha()]
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(USUAL_WORDS), 0.7, count).clip(FEWEST_WORDS, MOST_WORDS)
    starts = random.integers(len(words) - MOST_WORDS, size=count)
    return [" ".join(words[at : at + int(n)]) for at, n in zip(starts, lengths, strict=True)]


def measure(model):
    texts, ours, theirs = (
        sentences(COUNT),
        Embedder(model),
        SentenceTransformer(model, device="cpu"),
    )
    error = np.abs(ours.embed(texts) - theirs.encode(texts)).max()
    assert error < 1e-4, f"{model} is wrong by {error}"
    rivals = {
        "snell": lambda: ours.embed(texts),
        "sentence-transformers": lambda: theirs.encode(texts),
    }
    timing.show(model.rpartition("/")[2], timing.race(rivals, turns=5, calls=1))


if __name__ == "__main__":
    torch.set_num_threads(settings.resolve().threads)
    for model in sys.argv[1:] or [MODEL]:
        measure(model)
