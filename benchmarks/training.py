"""Training steps beside PyTorch's, and rollouts beside Gymnasium's, for the examples' networks."""

import argparse
import copy
import re
import sys
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import results
import torch
from timing import race, show

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import train_cartpole
import train_digits
import train_gpt
from peers import twins

LR = 1e-3


def steps(model, training, batch, budget, max_norm=None, tolerance=1e-3):
    """Each side starts from the same weights, and its first losses are checked."""
    program = training(LR, values=model.state_dict()).compile(budget=budget)
    sides = {"snell": lambda **batch: program(**batch)["loss"]}
    sides["eager"] = twins.stepper(copy.deepcopy(model), LR, max_norm)
    sides["Inductor"] = twins.stepper(copy.deepcopy(model), LR, max_norm, torch.compile)
    sides = {name: partial(step, **batch) for name, step in sides.items()}
    ours, *theirs = ([step() for _ in range(5)] for step in sides.values())
    np.testing.assert_allclose([ours] * len(theirs), theirs, atol=tolerance)
    return sides


def gpt(budget):
    size = train_gpt.Size()
    batch = {"text": train_gpt.batch(np.frombuffer(Path(__file__).read_bytes(), np.uint8), size, 0)}
    return steps(twins.Gpt(size), partial(train_gpt.training, size), batch, budget, max_norm=1)


def cnn(budget):
    rng, count = np.random.default_rng(0), train_digits.BATCH
    batch = {"images": rng.random((count, 1, 8, 8), "f"), "labels": rng.integers(10, size=count)}
    # Each side draws its own masks for dropout.
    return steps(twins.Digits(), train_digits.training, batch, budget, tolerance=0.05)


def rollouts(budget):
    """Both sides keep what PPO needs of each step."""
    act, policy = train_cartpole.acting(0).compile(budget=budget), twins.policy()
    envs = gymnasium.make_vec("CartPole-v1", train_cartpole.CARTS, "vector_entry_point")
    record = [[envs.reset(seed=0)[0]]] * train_cartpole.HORIZON

    def ours():
        for _ in range(train_cartpole.HORIZON):
            act()

    @torch.inference_mode()
    def theirs():
        for time in range(train_cartpole.HORIZON):
            odds = policy(torch.from_numpy(record[time - 1][0]))[:, 0]
            right = (torch.rand_like(odds) < odds.sigmoid()).long().numpy()
            record[time] = [*envs.step(right), right, odds]

    return {"snell": ours, "Gymnasium": theirs}


CASES = {"GPT": gpt, "CNN": cnn, "Rollouts": rollouts}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of the cases to run")
    parser.add_argument("--budget", type=float, default=120, help="seconds of search for each")
    parser.add_argument("--json", default=results.TRAINING)
    args = parser.parse_args()
    torch.set_num_threads(threads := results.machine()["threads"])
    torch.manual_seed(0)
    for name in filter(re.compile(args.pattern).search, CASES):
        show(name, times := race(CASES[name](args.budget), turns=9, calls=5))
        results.add(args.json, threads, "training", name, {"ms": times, "budget": args.budget})


if __name__ == "__main__":
    main()
