"""Compares snell with transformers on a small random checkpoint of every causal language model.

    python scripts/every_model/compare.py [--device reference] [--traced] [TYPE ...]

Each is compared after a prompt in two chunks, after single tokens, and in a batch that has a draft
of one text beside a token of another. It fails if any is wrong, or if under 85% agree.
"""

import argparse
import collections
import multiprocessing
import sys
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import small_configs
import torch
import transformers

import snell
from snell.llm import graphs, loading
from snell.llm.paging import pages_of
from snell.llm.sampling import GREEDY
from snell.models import families

TOKENS = np.random.default_rng(0).integers(3, 200, 90).tolist()
ENDS = 66, 84, 85, 86
MOST_PARAMETERS = 40_000_000
TOLERANCE = 1e-3  # of the spread of the logits


def write(kind, folder):
    """The checkpoint, and the logits that transformers gives once it has loaded that."""
    torch.manual_seed(0)
    config = small_configs.small(kind)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it has {size:,} parameters")
    model = transformers.AutoModelForCausalLM.from_config(config)
    for x in model.parameters():  # norms and biases too, which start as ones and zeros
        spread = x.shape[-1] ** -0.5 if x.ndim > 1 else 0.2
        x.data += torch.randn(x.shape) * spread if x.is_floating_point() else 0
    model.save_pretrained(folder)
    if type(model.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:  # it is the text's
        config.save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", use_kernels=False
    )
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([TOKENS])).logits[0].numpy()
    if not np.isfinite(logits.max(-1)).all() or logits.shape[0] != len(TOKENS):
        raise ValueError("its own logits aren't finite, or aren't one row for each token")
    np.save(folder / "logits.npy", logits)


def snells(folder, device):
    """The logits after some of the tokens, by their places."""
    source = loading.find(str(folder), context=128, device=device).shared(256, 2).with_drafts()
    program, pages = source.program(source.capacity.entries, 0, 1), pages_of(source.capacity)
    found, holds = [], [pages.hold([], None), pages.hold([], None)]
    for hold, end in [*((holds[0], end) for end in ENDS), (holds[1], 20)]:
        pages.extend(hold, end)
        graphs.feed(program, TOKENS[hold.filled : end], hold.filled, GREEDY, pages.tables(hold))
        pages.advance(hold, end - hold.filled, TOKENS)
        found.append((end - 1, graphs.last_logits(program)))
    rows = []
    for hold, count in zip(holds, (3, 1), strict=True):
        pages.extend(hold, hold.filled + count, is_draft=True)
        places = enumerate(range(hold.filled, hold.filled + count))
        rows += [graphs.Row(TOKENS[at], at, GREEDY, pages.tables(hold, n)) for n, at in places]
    return found + list(
        zip((x.position for x in rows), graphs.feed_each(program, rows)[1], strict=True)
    )


def outcome(kind, folder, device):
    try:
        if not (folder / "logits.npy").exists():
            write(kind, folder)
    except Exception as error:
        return "unbuilt", f"{type(error).__name__}: {error}"
    try:
        found = snells(folder, device)
    except snell.ModelError as error:
        return "refused", str(error)
    except Exception:
        return "wrong", traceback.format_exc(-3)
    wanted = np.load(folder / "logits.npy")
    is_live = wanted > -1e30
    spread = np.ptp(wanted[is_live])
    errors = [np.abs(ours - wanted[at])[is_live[at]].max() / spread for at, ours in found]
    return "agrees" if np.max(errors) <= TOLERANCE else "wrong", f"{np.max(errors):.1e}"


def timed(job):
    start = time.process_time()
    return job[0], *outcome(*job), time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--traced", action="store_true", help="even those that have a family")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the checkpoints")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if args.traced:
        families.FAMILIES.clear()
    names = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    counts = collections.Counter()
    with tempfile.TemporaryDirectory() as scratch:
        jobs = [(x, (args.keep or Path(scratch)) / x, args.device) for x in args.types or names]
        with multiprocessing.get_context("fork").Pool(args.jobs) as pool:
            for kind, verdict, detail, seconds in pool.imap(timed, jobs):
                counts[verdict] += 1
                print(
                    f"{kind:24} {verdict:8} {seconds:3.0f} s  {' '.join(detail.split()):.600}",
                    flush=True,
                )
    built = counts.total() - counts["unbuilt"]
    print(f"transformers {transformers.__version__}: {dict(counts)}, of {counts.total()}")
    sys.exit(counts["wrong"] > 0 or counts["agrees"] < 0.85 * built)


if __name__ == "__main__":
    main()
