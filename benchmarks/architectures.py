"""A hybrid beside llama.cpp on the same file, and a traced Llama beside its family.

Each has default options, and no search.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median
from unittest import mock

import results
from cases import LANGUAGE_MODEL, PROMPT_TOKENS
from formats import RATES, measured, summary
from peers import made_up

import snell.llm
from snell.llm.benchmark import rates
from snell.models.families import FAMILIES

FORMATS = Path(__file__).with_name("formats.py")


def hybrid(path):
    """The shapes of Qwen3.5-0.8B: 18 layers of the gated delta rule, and 6 of attention."""
    layers, hidden, inner = 24, 1024, 3584
    keys = {"block_count": layers, "embedding_length": hidden, "feed_forward_length": inner}
    keys |= {"context_length": 262_144, "full_attention_interval": 4}
    keys |= {"attention.head_count": 8, "attention.head_count_kv": 2}
    keys |= {"attention.key_length": 256, "attention.value_length": 256}
    keys |= {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e7}
    keys |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    keys |= {"ssm.conv_kernel": 4, "ssm.inner_size": 2048, "ssm.state_size": 128}
    keys |= {"ssm.group_count": 16, "ssm.time_step_rank": 16}
    network = {"attn_norm": (hidden,), "post_attention_norm": (hidden,)}
    network |= {"ffn_gate": (inner, hidden), "ffn_up": (inner, hidden), "ffn_down": (hidden, inner)}
    attention = {"attn_q": (4096, hidden), "attn_k": (512, hidden), "attn_v": (512, hidden)}
    attention |= {"attn_output": (hidden, 2048), "attn_q_norm": (256,), "attn_k_norm": (256,)}
    delta = {"attn_qkv": (6144, hidden), "attn_gate": (2048, hidden), "ssm_out": (hidden, 2048)}
    delta |= {"ssm_beta": (16, hidden), "ssm_alpha": (16, hidden)}
    delta |= {"ssm_conv1d": (6144, 4), "ssm_norm": (128,)}
    shapes = {"token_embd.weight": (248_320, hidden), "output_norm.weight": (hidden,)}
    for n in range(layers):
        own = network | (attention if n % 4 == 3 else delta)
        shapes |= {f"blk.{n}.{name}.weight": shape for name, shape in own.items()}
        if n % 4 != 3:
            shapes |= {f"blk.{n}.ssm_dt.bias": (16,), f"blk.{n}.ssm_a": (16,)}
    return made_up.write(path, "qwen35", keys, shapes, "Q8_0")


def beside_llama_cpp(path, turns):
    """Each run is a process of its own, and the first turn is a warm-up."""
    sides = {"snell": ("-m", "snell", "bench", path, "--repeats", 1, "--json")}
    sides |= {f"llama.cpp {x}": (FORMATS, "--peer", path, x) for x in ("flash", "plain")}
    runs = {name: [] for name in sides}
    for name in [*sides] * (turns + 1):
        runs[name].append(measured(*sides[name]))
    ours, *others = found = [summary(x[1:]) for x in runs.values()]
    print("Qwen3.5-0.8B's shapes, Q8_0")
    for key in RATES:
        each = ", ".join(f"{name} {x[key]:.1f}" for name, x in zip(sides, found, strict=True))
        print(f"  {key}: {each}; {ours[key] / max(x[key] for x in others):.2f}x")
    print(f"  decoding reads the weights at {ours[RATES[1]] * path.stat().st_size / 1e9:.1f} GB/s")


def beside_its_family(quant, depth, turns):
    """The two are so close that only the ratio within a turn is steadier than the machine."""
    family = snell.llm.load(LANGUAGE_MODEL, quant=quant, draft="none")
    with mock.patch.dict(FAMILIES, clear=True):
        traced = snell.llm.load(LANGUAGE_MODEL, quant=quant, draft="none")
    sizes = family.vocabulary, PROMPT_TOKENS, 32, depth, 1
    runs = [[rates(x._engine.program, *sizes) for x in (traced, family)] for _ in range(turns)]
    print(f"{LANGUAGE_MODEL}, {quant}, at a depth of {depth}")
    for key in RATES:
        ours, theirs = (median(x[key] for x in side) for side in zip(*runs, strict=True))
        ratio = median(x[key] / y[key] for x, y in runs)
        print(f"  {key}: traced {ours:.1f}, family {theirs:.1f}; {ratio:.2f}x", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["hybrid", "traced"])
    parser.add_argument("--files", type=Path, help="a folder in which to keep the GGUF file")
    args = parser.parse_args()
    print(results.machine())
    with tempfile.TemporaryDirectory() as scratch:
        if "hybrid" in args.parts:
            path = (args.files or Path(scratch)) / "hybrid.gguf"
            beside_llama_cpp(path if path.exists() else hybrid(path), turns=3)
    if "traced" in args.parts:
        for quant, depth in (("auto", 0), ("q8_0", 0), ("q8_0", 2048)):
            beside_its_family(quant, depth, turns=11)


if __name__ == "__main__":
    main()
