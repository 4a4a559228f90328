"""`torch.compile` and `from_torch` on the reference device, which compiles nothing."""

import torch

import snell


def compiled(f, dynamic=None, **options):
    torch._dynamo.reset()
    options = {"fallback": False, "device": "reference"} | options
    return torch.compile(f, backend="snell", fullgraph=True, dynamic=dynamic, options=options)


class Calling(torch.nn.Module):
    def __init__(self, f):
        super().__init__()
        self.f = f

    def forward(self, x):
        return self.f(x)


def exported(f, example, **options):
    """A function of one tensor, as one that gives a list of tensors."""
    graph = snell.from_torch(Calling(f), (example,), **options)
    program = graph.compile(device="reference")
    return lambda x, **seed: [torch.from_numpy(y) for y in program(x=x, **seed).values()]


def stating(x):
    """It is here because pytest rewrites the `assert`s of a test's own file."""
    assert (x > 0).all(), "x must be positive"
    return x * 2
