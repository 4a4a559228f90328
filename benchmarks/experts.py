"""A mixture of experts of 1 GB, with 2 of 16 active and with all 16. Its weights are made up."""

import argparse
import statistics

import results

from snell.llm import benchmark, synthetic

MODEL = {  # 95% of its weights are experts'
    "model_type": "qwen3_moe",
    "num_hidden_layers": 10,
    "hidden_size": 1024,
    "intermediate_size": 1024,
    "moe_intermediate_size": 1024,
    "num_experts": 16,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 12288,
    "tie_word_embeddings": True,
    "max_position_embeddings": 2048,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quant", nargs="+", default=["bf16", "q8_0"])
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--json", default=results.NUMBER_FORMATS)
    args = parser.parse_args()
    for quant in args.quant:
        graphs = {n: synthetic.graph(MODEL | {"num_experts_per_tok": n}, quant) for n in (2, 16)}
        programs, runs = {n: x.compile() for n, x in graphs.items()}, {2: [], 16: []}
        for n in [*programs] * args.turns:
            runs[n].append(benchmark.rates(programs[n], MODEL["vocab_size"], 256, 32, 0, 1))
        found = {
            n: {k: statistics.median(x[k] for x in own) for k in own[0]} for n, own in runs.items()
        }
        results.add(args.json, results.machine()["threads"], "experts", quant, found)
        print(quant, found, flush=True)


if __name__ == "__main__":
    main()
