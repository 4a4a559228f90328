"""A product and a sum become a packed, register-tiled, threaded matmul, one rewrite at a time."""

from discoveries import arguments
from steps import Lab

import snell

options = arguments(__doc__, size=512)
graph = snell.Graph()
a, b = (graph.input(name, (options.size, options.size)) for name in "ab")
graph.output("c", (a[:, :, None] * b).sum(1))

with Lab() as lab:
    (kernel,) = lab.kernels(graph, options.budget)
    print(kernel)
    lab.gains(kernel)
    print("\nThe winner, with the time after each rewrite. Many pay only together:")
    lab.replay(kernel, together=lambda step: step)
