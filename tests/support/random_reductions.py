"""Random chains of contractions and normalisations, which is where the algebra fires.

Values have named axes in any order, and are used more than once. All stay near one in size, so
PyTorch in f64 is a close oracle.
"""

import math
from dataclasses import dataclass

AXES = "abcd"


@dataclass(frozen=True)
class Value:
    axes: str
    tensor: object

    def along(self, axes):
        """Ready to broadcast against these axes."""
        order = [self.axes.index(x) for x in axes if x in self.axes]
        return self.tensor.permute(order)[
            tuple(slice(None) if x in self.axes else None for x in axes)
        ]


def _by_hand(x, dim):
    weights = ((x - x.amax(dim, keepdim=True)) * 0.7).exp()
    return weights / weights.sum(dim, keepdim=True)


NORMALISATIONS = (
    lambda x, dim: x.softmax(dim),
    _by_hand,
    lambda x, dim: x.log_softmax(dim),
    lambda x, dim: (x - x.logsumexp(dim, keepdim=True)).exp(),
    lambda x, dim: x * ((x * x).mean(dim, keepdim=True) + 0.1).rsqrt(),
    lambda x, dim: (y := x.abs() + 0.1) / y.abs().amax(dim, keepdim=True),
    lambda x, dim: x - x.mean(dim, keepdim=True),
)


class Chain:
    """The same generator gives the same function in either library."""

    def __init__(self, lib, rng, sizes, inputs):
        self.lib, self.rng, self.sizes = lib, rng, sizes
        self.values = [Value(axes, x) for axes, x in inputs]

    def pick(self):
        return self.values[-1] if self.rng.random() < 0.6 else self.rng.choice(self.values)

    def shuffled(self, axes):
        return "".join(self.rng.sample(sorted(axes), len(axes)))

    def contract(self, a=None, over=None):
        a = a or self.pick()
        over = over or self.rng.choice(a.axes)
        b = self.rng.choice([x for x in self.values if over in x.axes] or [a])
        axes = self.shuffled({*a.axes, *b.axes} - {over}) or over
        product = self.lib.einsum(f"{a.axes},{b.axes}->{axes}", a.tensor, b.tensor)
        return Value(axes, product)

    def score(self):
        found = self.contract()
        return Value(found.axes, (found.tensor / 8).tanh() * 3)

    def mask(self, x, over):
        """Every row keeps its first step."""
        other = self.rng.choice(x.axes)
        steps, rows = (
            Value(name, self.lib.arange(self.sizes[name])).along(x.axes) for name in (over, other)
        )
        near = (steps == 0) | ((steps - rows).abs() < 9)
        return self.lib.where(self.rng.choice([steps <= rows, near]), x.tensor, -math.inf)

    def attend(self):
        x = self.pick()
        over = self.rng.choice(x.axes)
        logits = self.mask(x, over) if self.rng.random() < 0.4 else x.tensor
        weights = self.rng.choice(NORMALISATIONS[:2])(logits, x.axes.index(over))
        return self.contract(Value(x.axes, weights), over)

    def normalise(self):
        x = self.pick()
        return Value(
            x.axes, self.rng.choice(NORMALISATIONS)(x.tensor, self.rng.randrange(len(x.axes)))
        )

    def reduce(self):
        x = self.pick()
        over, name = self.rng.choice(x.axes), self.rng.choice(["logsumexp", "amax", "mean"])
        if len(x.axes) == 1:
            return x
        return Value(x.axes.replace(over, ""), getattr(x.tensor, name)(x.axes.index(over)))

    def chain(self):
        found = self.contract(self.contract())
        return Value(found.axes, found.tensor / 200)

    def combine(self):
        a, b = self.pick(), self.rng.choice(self.values)
        axes = self.shuffled({*a.axes, *b.axes})
        x, y = a.along(axes), b.along(axes)
        return Value(axes, self.rng.choice([x + y, x - y * 0.5, x * y.tanh()]))

    def grow(self):
        """A few results."""
        steps = [self.score, self.attend] * 2 + [
            self.normalise,
            self.reduce,
            self.chain,
            self.combine,
        ]
        given = len(self.values)
        for _ in range(self.rng.randint(2, 6)):
            self.values.append(self.rng.choice(steps)())
        others = (x for x in self.values[given:-1] if self.rng.random() < 0.2)
        return [x.tensor for x in (*others, self.values[-1])]
