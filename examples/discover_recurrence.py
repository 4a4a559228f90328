"""A recurrence that is written one step at a time becomes matrix products over blocks of steps."""

from discoveries import arguments, discover, normal

import snell


def step(state, token):
    q, k, v, gate = token
    state = gate.sigmoid()[:, None, None] * state + k[:, :, None] * v[:, None]
    return state, (q[:, :, None] * state).sum(1)


def retention(*tokens):
    return snell.scan(step, snell.zeros(8, 128, 128), tokens)[1]


options = arguments(__doc__, size=2048)
discover(retention, [*normal(3, options.size, 8, 128), normal(options.size, 8)], options.budget)
