"""Causal linear attention is cut into blocks, and takes time that is linear in its length."""

from discoveries import arguments, discover, normal

options = arguments(__doc__, size=4096)
discover(lambda q, k, v: (q @ k.mT).tril() @ v, normal(3, 8, options.size, 64), options.budget)
