"""Fine-tunes SmolLM2-135M on a text file with LoRA, and writes a folder for `snell generate`."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import progress
import safetensors.numpy
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

import snell
from snell import nn, optim

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW, RANK, SCALE = 128, 8, 2.0
ADAPTED = "q_proj", "v_proj", "down_proj"


def network(p, config, stored, tokens):
    """Llama. What was stored is frozen, and each adapted matrix gains a product of thin ones."""

    def frozen(name):
        return p.graph.weight(name, stored[f"{name}.weight"])

    def norm(name, x):
        return nn.RMSNorm(frozen(name), config["rms_norm_eps"])(x)

    def linear(name, x):
        y = nn.Linear(frozen(name))(x)
        if not name.endswith(ADAPTED):
            return y
        down = p.uniform(f"{name}.down", (RANK, x.shape[-1]), x.shape[-1])
        return y + x @ down.T @ p.full(f"{name}.up", (y.shape[-1], RANK), 0).T * SCALE

    features, places = config["hidden_size"] // config["num_attention_heads"], snell.arange(WINDOW)
    rotate = nn.Rotary(places, config["rope_theta"] ** (snell.arange(0, features, 2) / -features))
    table = frozen("model.embed_tokens")
    x = nn.Embedding(table)(tokens)
    for layer in (f"model.layers.{n}" for n in range(config["num_hidden_layers"])):
        h = norm(f"{layer}.input_layernorm", x)
        q, k, v = (
            linear(f"{layer}.self_attn.{part}_proj", h)
            .unflatten(-1, (-1, features))
            .transpose(0, 1)
            for part in "qkv"
        )
        mixed = nn.attention(rotate(q), rotate(k), v, places <= places[:, None])
        x = x + linear(f"{layer}.self_attn.o_proj", mixed.transpose(0, 1).flatten(1))
        h = norm(f"{layer}.post_attention_layernorm", x)
        h = linear(f"{layer}.mlp.gate_proj", h).silu() * linear(f"{layer}.mlp.up_proj", h)
        x = x + linear(f"{layer}.mlp.down_proj", h)
    return nn.Linear(table)(norm("model.norm", x))


def merged(stored, state):
    """In f32, since bf16 would round much of the change away."""
    for name in (x.removesuffix(".up") for x in state if x.endswith(".up")):
        change = state[f"{name}.up"] @ state[f"{name}.down"] * SCALE
        stored = stored | {f"{name}.weight": np.float32(stored[f"{name}.weight"]) + change}
    return stored


def main():
    parser = progress.options(__doc__, 100, "lora.png")
    parser.add_argument("file", type=Path, help="UTF-8 text")
    parser.add_argument("--out", type=Path, default="tuned", help="a new folder")
    args = parser.parse_args()
    text = progress.read_text(args.file)
    if args.out.exists():
        sys.exit(f"{args.out} exists already: give another --out")
    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    if len(tokens) <= WINDOW:
        sys.exit(f"{args.file} is too short: it needs more than {WINDOW} tokens")
    config = json.loads((folder / "config.json").read_bytes())
    stored = safetensors.numpy.load_file(folder / "model.safetensors")

    p = nn.Parameters(graph := snell.Graph(), seed=args.seed)
    window = graph.input("window", (WINDOW + 1,), snell.i32)
    loss = network(p, config, stored, window[:-1]).cross_entropy(window[1:])
    lr = optim.cosine(2e-3, args.steps, warmup=args.steps // 10)
    optim.AdamW(p, lr, weight_decay=0).minimise(loss, max_norm=1)
    graph.output("loss", loss)
    program, rng = graph.compile(budget=args.budget), np.random.default_rng(args.seed)
    args.out.mkdir(parents=True)

    def step(_):
        start = rng.integers(len(tokens) - WINDOW)
        return program(window=tokens[start : start + WINDOW + 1])["loss"]

    curve = progress.watch(range(args.steps), step, "loss")
    safetensors.numpy.save_file(merged(stored, program.state), args.out / "model.safetensors")
    for path in folder.glob("*.json"):
        shutil.copyfile(path, args.out / path.name)
    print(f"The loss went from {curve[0]:.3f} to {curve[args.steps - 1]:.3f}")
    print(f"To run it: snell generate {args.out} --raw --prompt ...")
    progress.plot(curve, "loss", args.plot)


if __name__ == "__main__":
    try:
        main()
    except (snell.SnellError, OSError) as error:
        sys.exit(str(error))
