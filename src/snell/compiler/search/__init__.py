"""The measured search over decisions: the tree, the cost model, and the oracle."""
