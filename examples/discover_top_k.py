"""The ten nearest keys are found in the pass that scores them, and no scores are stored."""

from discoveries import arguments, discover, normal

options = arguments(__doc__, size=100_000)
arrays = normal(256, 128), normal(options.size, 128)
discover(lambda q, keys: (q @ keys.T).topk(10).values, arrays, options.budget)
