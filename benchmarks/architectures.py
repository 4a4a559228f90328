"""A hybrid beside llama.cpp on the same file, and a traced Llama beside its family.

Each figure comes from a process of its own, with default options and no search.
"""

import argparse
import tempfile
from pathlib import Path

import results
from cases import LANGUAGE_MODEL
from formats import RATES, measured, summary
from peers import made_up

FORMATS = Path(__file__).with_name("formats.py")
BENCH = "bench", "--repeats", 1, "--json"
TRACED = "from snell.models import families; families.FAMILIES.clear(); import snell.__main__"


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


def compare(title, sides, turns):
    """The first side is held to the best of the others. They take turns, after a warm-up."""
    runs = {name: [] for name in sides}
    for name in [*sides] * (turns + 1):
        runs[name].append(measured(*sides[name]))
    ours, *others = rates = [summary(x[1:]) for x in runs.values()]
    print(title)
    for key in RATES:
        each = ", ".join(f"{name} {x[key]:.1f}" for name, x in zip(sides, rates, strict=True))
        print(f"  {key}: {each}; {ours[key] / max(x[key] for x in others):.2f}x", flush=True)
    return ours


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["hybrid", "traced"])
    parser.add_argument("--files", type=Path, help="a folder in which to keep the GGUF file")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    print(results.machine())
    with tempfile.TemporaryDirectory() as scratch:
        if "hybrid" in args.parts:
            path = (args.files or Path(scratch)) / "hybrid.gguf"
            path = path if path.exists() else hybrid(path)
            sides = {"snell": ("-m", "snell", *BENCH, path)}
            sides |= {f"llama.cpp {x}": (FORMATS, "--peer", path, x) for x in ("flash", "plain")}
            speed = compare("Qwen3.5-0.8B's shapes, Q8_0", sides, args.turns)[RATES[1]]
            print(f"  decoding reads the weights at {speed * path.stat().st_size / 1e9:.1f} GB/s")
    for quant, depth in (("auto", 0), ("q8_0", 0), ("q8_0", 2048)) * ("traced" in args.parts):
        words = *BENCH, LANGUAGE_MODEL, "--quant", quant, "--depth", depth
        sides = {"traced": ("-c", TRACED, *words), "family": ("-m", "snell", *words)}
        compare(f"{LANGUAGE_MODEL}, {quant}, at a depth of {depth}", sides, args.turns)


if __name__ == "__main__":
    main()
