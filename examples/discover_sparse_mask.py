"""Attention over packed documents takes one pass, and skips the blocks that its mask empties."""

import math

from discoveries import arguments, discover, normal

import snell


def attention(q, k, v, document):
    return snell.where(document[:, None] == document, q @ k.mT / 8, -math.inf).softmax(-1) @ v


options = arguments(__doc__, size=2048)
documents = (normal(options.size) > 2.5).cumsum()
discover(attention, [*normal(3, 8, options.size, 64), documents], options.budget)
