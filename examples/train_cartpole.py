"""PPO on CartPole. Thousands of carts, their resets and the policy are one compiled program."""

import math

import gymnasium
import numpy as np
import progress

import snell
from snell import nn, optim

CARTS, HORIZON, HIDDEN, LONGEST = 4096, 32, 32, 500
DISCOUNT, TRACE, CLIP, EPOCHS, PARTS = 0.99, 0.95, 0.2, 2, 8
GRAVITY, CART, POLE, HALF_LENGTH, FORCE, TICK = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02
TRACK, TILT = 2.4, math.radians(12)
RECORD = {"seen": (4, CARTS), "next": (4, CARTS)}
RECORD |= dict.fromkeys(("push", "odds", "fallen", "ended", "advantage", "target"), (CARTS,))


def physics(carts, right):
    """Barto, Sutton and Anderson's equations, by Euler's method. A row of `carts` is a quantity."""
    _, speed, angle, spin = carts.unbind()
    sin, cos, mass = angle.sin(), angle.cos(), CART + POLE
    shove = (snell.where(right, FORCE, -FORCE) + POLE * HALF_LENGTH * spin * spin * sin) / mass
    swing = (GRAVITY * sin - cos * shove) / (HALF_LENGTH * (4 / 3 - POLE / mass * cos * cos))
    surge = shove - POLE * HALF_LENGTH / mass * swing * cos
    moved = carts + snell.stack([speed, surge, spin, swing]) * TICK
    return moved, (moved[0].abs() > TRACK) | (moved[2].abs() > TILT)


def network(p, name):
    """From carts to one number each: the log-odds of a push to the right, or their value."""
    hidden, out = nn.Linear.new(p, f"{name}.0", 4, HIDDEN), nn.Linear.new(p, f"{name}.2", HIDDEN, 1)
    return lambda carts: out(hidden(carts.mT).relu())[..., 0]


def begin(seed):
    """A graph with the state that all share: the two networks, and the last steps' record."""
    p = nn.Parameters(graph := snell.Graph(), seed=seed)
    record = {x: graph.state(x, np.zeros((HORIZON, *y), np.float32)) for x, y in RECORD.items()}
    return graph, p, record


def acting(seed):
    """One step of every cart. One whose episode ends starts again."""
    graph, p, record = begin(seed)
    first = np.random.default_rng(seed).uniform(-0.05, 0.05, (4, CARTS))
    carts, age = graph.state("carts", np.float32(first)), graph.state("age", np.zeros(CARTS, "i4"))
    odds = network(p, "policy")(carts)
    right = snell.rand(CARTS, seed=p.seed()) < odds.sigmoid()
    moved, fallen = physics(carts, right)
    ended = fallen | (age + 1 == LONGEST)
    graph.update(carts, snell.where(ended, snell.rand(4, CARTS, seed=p.seed()) * 0.1 - 0.05, moved))
    graph.update(age, snell.where(ended, 0, age + 1))
    time, push = graph.state("time", np.int32(0)), snell.where(right, 1.0, -1.0)
    graph.update(time, (time + 1) % HORIZON)
    new = {"seen": carts, "next": moved, "push": push, "odds": odds, "fallen": fallen}
    for name, x in (new | {"ended": ended}).items():
        graph.update(record[name], record[name].index_copy(0, time[None], x.float()[None]))
    return graph


def judging(seed):
    """Generalised advantages: each step's surprise counts for the earlier steps of its episode."""
    graph, p, record = begin(seed)
    critic, times = network(p, "value"), snell.arange(HORIZON)
    value, ahead = critic(record["seen"]), critic(record["next"]) * (1 - record["fallen"])
    surprise = (1 - DISCOUNT) + DISCOUNT * ahead - value
    episode, later = record["ended"].cumsum(0) - record["ended"], times - times[:, None]
    weight = snell.where(later >= 0, (DISCOUNT * TRACE) ** later, 0)[..., None]
    advantage = snell.where(episode == episode[:, None], weight * surprise, 0).sum(1)
    graph.update(record["advantage"], (advantage - advantage.mean()) / (advantage.std() + 1e-8))
    graph.update(record["target"], advantage + value)
    graph.output("length", (1 / record["ended"].mean()).clamp_max(LONGEST))
    return graph


def learning(seed, lr):
    graph, p, record = begin(seed)
    times = graph.input("times", (HORIZON // PARTS,), snell.i64)
    part = {name: x[times] for name, x in record.items()}
    odds, value = (network(p, name)(part["seen"]) for name in ("policy", "value"))
    ratio = (odds * part["push"]).sigmoid() / (part["odds"] * part["push"]).sigmoid()
    gain = (ratio * part["advantage"]).minimum(ratio.clamp(1 - CLIP, 1 + CLIP) * part["advantage"])
    optim.AdamW(p, lr, weight_decay=0).minimise(value.mse_loss(part["target"]) - gain.mean())
    return graph


def choosing(seed):
    graph, p, _ = begin(seed)
    graph.output("right", network(p, "policy")(graph.input("cart", (4,))[:, None])[0] > 0)
    return graph


def score(program, episodes=100):
    """The mean reward in Gymnasium's own environment."""
    env, total = gymnasium.make("CartPole-v1"), 0
    for seed in range(episodes):
        cart, done = env.reset(seed=seed)[0], False
        while not done:
            cart, reward, *ends, _ = env.step(int(program["choose"](cart=cart)["right"]))
            total, done = total + reward, any(ends)
    return total / episodes


def main():
    args = progress.options(__doc__, 100, "cartpole.png").parse_args()
    lr = optim.linear(1e-2, args.steps * EPOCHS * PARTS)
    graphs = {"act": acting(args.seed), "judge": judging(args.seed), "choose": choosing(args.seed)}
    program = snell.compile(graphs | {"learn": learning(args.seed, lr)}, budget=args.budget)
    rng = np.random.default_rng(args.seed)

    def step(_):
        for _ in range(HORIZON):
            program["act"]()
        length = program["judge"]()["length"]
        for _ in range(EPOCHS):
            for times in rng.permutation(HORIZON).reshape(PARTS, -1):
                program["learn"](times=times)
        return length

    curve = progress.watch(range(args.steps), step, "steps for each episode")
    print(f"Mean reward over 100 episodes of CartPole-v1: {score(program):.1f}")
    progress.plot(curve, "steps for each episode", args.plot)


if __name__ == "__main__":
    main()
