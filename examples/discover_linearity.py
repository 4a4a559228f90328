"""A sum of two matrix products is taken in another order, which needs neither product."""

from discoveries import arguments, discover, normal

options = arguments(__doc__, size=1024)
x, (a, b) = normal(options.size, options.size), normal(2, options.size, options.size)
discover(lambda x, a, b: (x @ a + x @ b).sum(-1), [x, a, b], options.budget)
