import numpy as np
import pytest
import torch
import train_gpt
import transformers
from peers import twins
from support.compiling import normal

import snell
from snell import nn, optim

TEXT = np.frombuffer(train_gpt.Path(train_gpt.__file__).read_bytes(), np.uint8)
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "options", "max_norm", "device"),
    [
        ("SGD", {}, None, "reference"),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}, 0.5, "reference"),
        ("SGD", {"momentum": 0.8, "nesterov": True}, None, "reference"),
        ("AdamW", {}, None, "reference"),
        ("AdamW", {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.3}, 0.5, "cpu"),
    ],
)
def test_steps_are_pytorchs(name, options, max_norm, device):
    torch.manual_seed(0)
    twin = torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))
    p = nn.Parameters(graph := snell.Graph(), values=twin.state_dict())
    hidden = nn.Linear.new(p, "0", 6, 5)(graph.input("x", (8, 6))).tanh()
    loss = (nn.Linear.new(p, "2", 5, 1)(hidden) - 1).square().mean()
    getattr(optim, name)(p, optim.step_decay(0.05, 3, 0.5), **options).minimise(
        loss, max_norm=max_norm
    )
    program = graph.compile(device=device)
    theirs = getattr(torch.optim, name)(twin.parameters(), 0.05, **options)
    schedule = torch.optim.lr_scheduler.StepLR(theirs, 3, 0.5)
    for x in normal(10, 8, 6):
        program(x=x)
        theirs.zero_grad()
        (twin(torch.tensor(x)) - 1).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), max_norm or np.inf)
        theirs.step()
        schedule.step()
    for key, x in twin.state_dict().items():
        np.testing.assert_allclose(program.state[key], x, atol=2e-6)


@pytest.mark.parametrize("name", ["linear", "cosine"])
def test_a_schedule_climbs_falls_as_transformers_does_and_stays(name):
    rates = snell.jit(getattr(optim, name)(2, 20, warmup=4), device="reference")(np.arange(30))
    unused = torch.optim.SGD([torch.zeros(1)])
    (theirs,) = transformers.get_scheduler(name, unused, 4, 20).lr_lambdas
    expected = [0.5, 1, 1.5, 2, *(2 * theirs(n) for n in range(4, 20)), *[0] * 10]
    np.testing.assert_allclose(rates, expected, atol=1e-12)


@SLOW
@pytest.mark.parametrize(
    ("size", "device"), [(train_gpt.Size(2, 16, 2, 8, 2), "reference"), (train_gpt.Size(), "cpu")]
)
def test_fifty_steps_of_the_gpt_track_pytorchs_loss(size, device):
    torch.manual_seed(0)
    twin = twins.Gpt(size)
    ours = train_gpt.training(size, 1e-3, values=twin.state_dict()).compile(device=device)
    theirs = twins.stepper(twin, 1e-3, max_norm=1)
    batches = (train_gpt.batch(TEXT, size, n) for n in range(50))
    losses = np.array([(ours(text=x)["loss"], theirs(text=x)) for x in batches])
    np.testing.assert_allclose(*losses.T, rtol=0, atol=1e-3)
    assert losses[-5:].mean() < losses[0, 0] - 0.5


def test_bad_arguments_are_named():
    p = nn.Parameters(graph := snell.Graph())
    with pytest.raises(snell.ArgumentError, match="no parameters"):
        optim.SGD(p)
    with pytest.raises(snell.GraphError, match=r"'x' must be .* Graph\.state"):
        optim.SGD({"x": graph.input("x", (2,))})
    p.full("w", [2], 1)
    with pytest.raises(snell.ArgumentError, match=r"lr must be at least 0.*not -1"):
        optim.AdamW(p, -1)
    with pytest.raises(snell.ArgumentError, match=r"beta must be .* less than 1"):
        optim.AdamW(p, betas=(0.9, 1))
    with pytest.raises(snell.ShapeError, match=r"'w' has shape \(2,\), and its gradient \(3,\)"):
        optim.AdamW(p).step({"w": snell.ones(3)})
    with pytest.raises(snell.ArgumentError, match="warmup of 5 steps"):
        optim.cosine(1, 5, warmup=5)
