"""The entropy of a product's softmax takes one pass, by sums that follow a running maximum."""

from discoveries import arguments, discover, normal


def entropy(q, k):
    logarithms = (q @ k.T / 8).log_softmax(-1)
    return -(logarithms.exp() * logarithms).sum(-1)


options = arguments(__doc__, size=32_000)
discover(entropy, [normal(1024, 64), normal(options.size, 64)], options.budget)
